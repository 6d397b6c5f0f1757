"""How a call tells its worker which step it belongs to, as a trace context does in tracing.

Ray sends arguments as a flat list of names and values. The context takes the place of the first
name and is unpickled as that name, with the context attached if the worker has an agent. So the
call gains no argument, and needs nothing on the worker.
"""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import Any, NamedTuple

from autonvtx.common.pickling import CallOnLoad, attribute_of_sys
from autonvtx.plan import Window

# The attribute of `sys` through which a context finds the worker's agent.
RECEIVER = "_autonvtx_stamped"


class StepContext(NamedTuple):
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
    def from_text(cls, text: str) -> StepContext:
        *fields, windows, forwarded = json.loads(text)
        return cls._make([*fields, tuple(Window(*each) for each in windows), forwarded])


class Ending(NamedTuple):
    """The last step that a leader has ended."""

    serial: int
    number: int
    finished: bool
    still_open: list[str]  # the windows that go on after it


def attached(name: object, context: str) -> object:
    """What is sent in place of `name`. Unpickling it calls `receive(context, name)`."""
    # Where there is no receiver, `{}.get(context, name)` gives the bare name.
    return CallOnLoad(attribute_of_sys(RECEIVER, {}.get), context, name)


class _Keyword(str):
    context: str


class _Positional(bytes):
    context: str


def receive(context: str, name: object) -> object:
    """Gives a value that equals `name`, so the call works even if `take` is never asked."""
    if not isinstance(name, str | bytes):
        return name
    marked = _Keyword(name) if isinstance(name, str) else _Positional(name)
    marked.context = context
    return marked


def take(flat: list[Any]) -> str | None:
    """Removes the context from a call's arguments."""
    if not (flat and type(first := flat[0]) in (_Keyword, _Positional)):
        return None
    flat[0] = first[:]
    return str(first.context)
