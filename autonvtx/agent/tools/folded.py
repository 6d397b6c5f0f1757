"""Ranges for libraries that have no domains, categories or payloads: all goes into the message."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import Any

from autonvtx.agent.tools.base import Label, Pair, Tool
from autonvtx.plan import OWN_DOMAIN, STEP_RANGE, UNFINISHED_STEP


class FoldedTool(Tool):
    _step: Any = None

    @abstractmethod
    def begin(self, label: Label) -> Any:
        """Begins a range and returns its token. Like `end`, it must not raise."""

    @abstractmethod
    def end(self, token: Any) -> None: ...

    def mark(self, name: str) -> None:
        self.end(self.begin(Label(OWN_DOMAIN, None, name)))

    def pair(self, label: Label) -> Pair:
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
