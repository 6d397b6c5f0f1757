"""Ranges through `torch.cuda.nvtx`, for a job without a usable nvtx package."""

from __future__ import annotations

import sys
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.sinks.messages import MessageSink, message
from autonvtx.agent.sinks.sink import Label


class TorchNvtxSink(MessageSink):
    def __init__(self, journal: Journal, cause: str) -> None:
        self._journal, self._cause = journal, cause
        self._announced = self._broken = False

    def begin(self, label: Label) -> Any:
        if self._broken:
            return None
        nvtx = sys.modules.get("torch.cuda.nvtx")
        if nvtx is None:  # It may yet be imported.
            self._lose("the job had not imported torch")
            return None
        try:
            if label.overlaps:
                token: Any = nvtx.range_end, nvtx.range_start(message(label))
            else:
                nvtx.range_push(message(label))
                token = (nvtx.range_pop,)
        except Exception:
            self._broken = True
            self._lose("this build of torch has no NVTX")
            return None
        if not self._announced:
            self._announced = True
            text = "so ranges went through torch.cuda.nvtx, with the domain in the name"
            self._journal.note("nvtx", f"{self._cause}, {text}")
        return token

    def end(self, token: Any) -> None:
        if token:
            token[0](*token[1:])

    def _lose(self, why: str) -> None:
        self._journal.note("nvtx", f"ranges were lost: {self._cause}, and {why}", failure=True)
