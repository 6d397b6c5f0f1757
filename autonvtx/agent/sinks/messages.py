"""A base for sinks whose library knows only a message, which then names domain and category too."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import Any

from autonvtx.agent.sinks.sink import BeginEnd, Label, Sink
from autonvtx.plan import OWN_DOMAIN, STEP_RANGE, UNFINISHED_STEP


class MessageSink(Sink):
    _step: Any = None

    @abstractmethod
    def begin(self, label: Label) -> Any:
        """Begins a range and returns its token. Like `end`, it must not raise."""

    @abstractmethod
    def end(self, token: Any) -> None: ...

    def mark(self, name: str) -> None:
        self.end(self.begin(Label(OWN_DOMAIN, None, name)))

    def prepare(self, label: Label) -> BeginEnd:
        if label.payload:
            return lambda payload: self.begin(label), self.end
        return functools.partial(self.begin, label), self.end

    def begin_step(self, number: int) -> None:
        self._step = self.begin(Label(OWN_DOMAIN, None, f"{STEP_RANGE} {number}", overlaps=True))

    def end_step(self, number: int, finished: bool) -> None:
        if not finished:
            self.mark(f"{UNFINISHED_STEP} {number}")
        self.end(self._step)

    def identify(self, rank: int | None, role: str | None) -> None:
        if rank is not None:
            self.mark(f"rank {rank}")
        if role is not None:
            self.mark(f"role {role}")


def message(label: Label) -> str:
    category = f"/{label.category}" if label.category else ""
    return f"{label.domain}{category}: {label.name}"
