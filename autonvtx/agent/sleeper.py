"""Gives a function that was wrapped in place its own bytecode back, while its site has no probe."""

from __future__ import annotations

from types import FunctionType

from autonvtx.agent import wrappers


class Sleeper:
    __slots__ = ("_asleep", "_awake", "_function")

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._awake, self._asleep = function.__code__, wrappers.sleeping_code(function)

    def set_awake(self, awake: bool) -> None:
        old, new = (self._asleep, self._awake) if awake else (self._awake, self._asleep)
        if self._function.__code__ is old:  # It may have been unwrapped, or given the job's code.
            self._function.__code__ = new
