"""Follows the main module's top level just long enough to patch each definition as it appears."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

MAIN_MODULES = ("__main__", "__mp_main__")
_STORES = ("STORE_NAME", "STORE_GLOBAL")
_FREE_MONITORING_IDS = (4, 3)


class Definitions:
    """The wanted names that a module's code stores, each due once its statement is behind us."""

    def __init__(
        self,
        code: CodeType,
        wanted: Callable[[str], bool],
        defined: Callable[[dict[str, Any], list[str]], None],
    ) -> None:
        self.code = code
        self._defined = defined
        self.pending = sorted((store for store in _stores(code) if wanted(store[1])), reverse=True)

    def reached(self, frame: FrameType, line: float) -> bool:
        """Reports what is due, and returns whether anything is left to wait for."""
        if frame.f_globals.get("__name__") not in MAIN_MODULES:
            return False
        due = []
        while self.pending and self.pending[-1][0] < line:
            due.append(self.pending.pop()[1])
        if due:
            self._defined(frame.f_globals, due)
        return bool(self.pending)


def _stores(code: CodeType) -> Iterable[tuple[int, str]]:
    """Each stored name, with the last line that runs before the store."""
    line_starts = dict(dis.findlinestarts(code))
    line = last_line = 0
    for instruction in dis.get_instructions(code):
        line = line_starts.get(instruction.offset) or line
        last_line = max(last_line, line)
        if instruction.opname in _STORES:
            yield last_line, instruction.argval
        if instruction.opname in (*_STORES, "POP_TOP"):
            last_line = 0


def follow(definitions: Definitions, running: FrameType | None = None) -> bool:
    """Starts following. False if another tracer leaves us only an approximate view, or none."""
    if not definitions.pending or _monitor(definitions):
        return True
    tracer = sys.gettrace()
    if tracer is None or isinstance(getattr(tracer, "__self__", None), _Tracer):
        _Tracer(definitions, tracer).start(running)
        return True
    if sys.getprofile() is None:
        _profile(definitions, running)
    return False


_monitored: dict[int, Definitions] = {}


def _monitor(definitions: Definitions) -> bool:
    """From Python 3.12: events for this code object alone, beside any debugger."""
    monitoring: Any = getattr(sys, "monitoring", None)
    ids = _FREE_MONITORING_IDS if monitoring else ()
    tool = next((tool for tool in ids if monitoring.get_tool(tool) in (None, "autonvtx")), None)
    if tool is None:
        return False

    def on_line(code: CodeType, line: float) -> None:
        frame = sys._getframe(1 if line < float("inf") else 2)
        if id(code) in _monitored and not _monitored[id(code)].reached(frame, line):
            del _monitored[id(code)]
            monitoring.set_local_events(tool, code, 0)

    events = monitoring.events
    if monitoring.get_tool(tool) is None:
        monitoring.use_tool_id(tool, "autonvtx")
    monitoring.register_callback(tool, events.LINE, on_line)
    monitoring.register_callback(tool, events.PY_RETURN, lambda c, *_: on_line(c, float("inf")))
    _monitored[id(definitions.code)] = definitions
    monitoring.set_local_events(tool, definitions.code, events.LINE | events.PY_RETURN)
    return True


class _Tracer:
    def __init__(self, definitions: Definitions, previous: Any) -> None:
        self._definitions = definitions
        self._previous = previous

    def start(self, running: FrameType | None) -> None:
        if running:
            running.f_trace = self._on_event
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_event if frame.f_code is self._definitions.code else None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        line = float("inf") if event == "return" else frame.f_lineno or 0
        if self._definitions.reached(frame, line):
            return self._on_event
        frame.f_trace = None
        if sys.gettrace() == self._on_call:
            sys.settrace(self._previous)
        return None


def _profile(definitions: Definitions, main: FrameType | None) -> None:
    """Without line events, look whenever the main module calls something."""

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        nonlocal main
        if frame.f_code is definitions.code:
            main = frame
        if main is not None and (frame is main or frame.f_back is main):
            ended = frame is main and event == "return"
            if not definitions.reached(main, float("inf") if ended else main.f_lineno or 0):
                sys.setprofile(None)

    sys.setprofile(on_event)
