"""The sink of `--tool torch`: ranges go to a running torch.profiler, ours or the job's."""

from __future__ import annotations

import sys
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.sinks.messages import MessageSink, message
from autonvtx.agent.sinks.sink import Label

_JSON_SAFE = str.maketrans({'"': "'", **dict.fromkeys(map(chr, range(32)), " ")})


class TorchProfilerSink(MessageSink):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: dict[object, Any] = {}
        self._last_step: int | None = None

    def begin(self, label: Label) -> Any:
        if not getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
            return None
        autograd, token = sys.modules["torch"].autograd, object()
        name = message(label).translate(_JSON_SAFE)  # torch writes names as they are.
        try:
            # `record_function` is an operator, which a job's dispatch modes would see.
            self._open[token] = autograd._record_function_with_args_enter(name)
        except Exception as error:
            self._journal.error("annotating for torch.profiler", error)
        return token

    def end(self, token: Any) -> None:
        if (handle := self._open.pop(token, None)) is not None:
            sys.modules["torch"].autograd._record_function_with_args_exit(handle)

    def end_step(self, number: int, finished: bool) -> None:
        super().end_step(number, finished)
        if finished:
            self._last_step = number

    def trace_begins(self) -> None:
        self._last_step = None

    def trace_ends(self) -> int | None:
        """Ends the open ranges, whose memory torch is about to free. Gives the last whole step."""
        for token in reversed(list(self._open)):
            self.end(token)
        return self._last_step
