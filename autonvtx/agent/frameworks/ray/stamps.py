"""How a call tells its worker which step it belongs to.

Ray sends arguments as a flat list of names and values. A stamp takes the place of the first name
and is unpickled as that name, with the stamp attached if the worker has an agent. So the call
gains no argument, and needs nothing on the worker.
"""

from __future__ import annotations

import importlib
import json
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from autonvtx.plan import Window

# The attribute of `sys` through which a stamp finds the worker's agent.
RECEIVER = "_autonvtx_stamped"


class Stamp(NamedTuple):
    job: str
    leader: str  # the process that counts the steps
    serial: int  # grows with every step that it begins
    number: int
    ordinal: int
    source: str
    priority: int
    windows: tuple[Window, ...]
    forwarded: bool = False  # by a worker, to those that it calls in turn

    def to_text(self) -> str:
        return json.dumps([*self[:-2], [astuple(each) for each in self.windows], self.forwarded])

    @classmethod
    def from_text(cls, text: str) -> Stamp:
        *fields, windows, forwarded = json.loads(text)
        return cls._make([*fields, tuple(Window(*each) for each in windows), forwarded])


class Ending(NamedTuple):
    """The last step that a leader has ended."""

    serial: int
    number: int
    finished: bool
    still_open: list[str]  # the windows that go on after it


@dataclass(frozen=True)
class _Result:
    """Is unpickled as the result of a call."""

    function: Any
    args: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.function, self.args

    def __call__(self) -> None:
        raise TypeError("only callable once unpickled")


# `{}.get(stamp, name)` stands in for the receiver where there is none.
_RECEIVE = _Result(getattr, (_Result(importlib.import_module, ("sys",)), RECEIVER, {}.get))


def stamped(name: object, stamp: str) -> object:
    return _Result(_RECEIVE, (stamp, name))


class _Keyword(str):
    stamp: str


class _Positional(bytes):
    stamp: str


def receive(stamp: str, name: object) -> object:
    """Gives the name's equal, so that no call depends on `take` being asked."""
    if not isinstance(name, str | bytes):
        return name
    marked = _Keyword(name) if isinstance(name, str) else _Positional(name)
    marked.stamp = stamp
    return marked


def take(flat: list[Any]) -> str | None:
    """Removes the stamp from a call's arguments."""
    if not (flat and type(first := flat[0]) in (_Keyword, _Positional)):
        return None
    flat[0] = first[:]
    return str(first.stamp)
