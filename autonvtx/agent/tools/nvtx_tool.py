"""The tools `nvtx` and `nsys`: ranges go to NVTX, and a window gives both of nsys's triggers."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

from autonvtx.agent.journal import Journal
from autonvtx.agent.tools import cuda, rivals
from autonvtx.agent.tools.base import Label, Pair, Tool
from autonvtx.agent.tools.nvtx_ranges import DomainRanges, open_capture_in_child, why_no_domains
from autonvtx.agent.tools.session_state import SESSION_VARIABLE, SessionState
from autonvtx.agent.tools.shapes import Shapes
from autonvtx.agent.tools.shared_triggers import SharedTriggers
from autonvtx.agent.tools.torch_nvtx import TorchNvtxRanges
from autonvtx.agent.tools.triggers import Trigger, Triggers
from autonvtx.plan import CAPTURE_RANGE, OWN_DOMAIN


class NvtxTool(Tool):
    has_reports = True

    def __init__(self, journal: Journal, shapes: bool, profiled: bool) -> None:
        self._journal = journal
        self._shapes = Shapes(journal) if shapes else None
        self._capture: Any = None
        self._profiled = profiled

    @functools.cached_property
    def _ranges(self) -> Tool:
        cause = why_no_domains()
        return TorchNvtxRanges(self._journal, cause) if cause else DomainRanges()

    @functools.cached_property
    def _triggers(self) -> Triggers:
        triggers = [
            Trigger("cudaProfilerApi", cuda.is_in_use, cuda.start_profiler, cuda.stop_profiler)
        ]
        # A process without domains must not hold, for the others, a trigger that nsys cannot hear.
        triggers.append(
            Trigger(
                "nvtx",
                self._has_domains,
                self._open_range,
                self._close_range,
                open_capture_in_child,
            )
        )
        if session := os.environ.get(SESSION_VARIABLE):
            try:
                return SharedTriggers(triggers, self._journal, SessionState(session))
            except OSError as error:
                text = f"ranks under one nsys may cut each other's windows short: {error}"
                self._journal.note("peers", text)
        return Triggers(triggers, self._journal)

    def pair(self, label: Label) -> Pair:
        return self._ranges.pair(label)

    def begin_step(self, number: int) -> None:
        self._ranges.begin_step(number)
        self._look_for_rival()

    def end_step(self, number: int, finished: bool) -> None:
        self._ranges.end_step(number, finished)
        self._look_for_rival()

    def identify(self, rank: int | None, role: str | None) -> None:
        self._ranges.identify(rank, role)

    def enrol(self, rank: int | None, done: Sequence[str]) -> None:
        self._triggers.enrol(rank, done)

    def start(self) -> None:
        self._triggers.enter(self.stretch)
        if not self._has_domains():
            self._open_range()
        if self._shapes:
            self._shapes.start()

    def awaits_device(self) -> bool:
        return not cuda.is_in_use() and cuda.may_come()

    def poll(self) -> None:
        self._triggers.poll()
        if self._shapes:
            self._shapes.poll()

    def drain(self) -> None:
        cuda.synchronize()

    def stop(self) -> None:
        try:
            if self._shapes:
                self._shapes.stop()
            if not self._has_domains():
                self._close_range()
        finally:
            self._triggers.leave(self.stretch)

    def retire(self) -> None:
        self._triggers.retire()

    def abandon(self) -> None:
        if self._shapes:
            self._shapes.abandon()

    def _has_domains(self) -> bool:
        return isinstance(self._ranges, DomainRanges)

    def _open_range(self) -> None:
        begin, end = self.pair(Label(OWN_DOMAIN, None, CAPTURE_RANGE, overlaps=True))
        self._capture = functools.partial(end, begin())

    def _close_range(self) -> None:
        self._capture()

    def _look_for_rival(self) -> None:
        if self._profiled and rivals.is_recording():
            self._journal.note("rival", rivals.COMPETING)
