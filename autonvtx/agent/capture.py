"""Turns steps into windows: opens the gate, and starts and stops the tool."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from autonvtx.agent.identity import Identity
from autonvtx.agent.journal import Journal
from autonvtx.agent.schedule import Change, Schedule, Step
from autonvtx.agent.sites import Switchboard
from autonvtx.agent.tools.base import Tool
from autonvtx.plan import Settings
from autonvtx.run_folder.layout import NO_STEP, Progress


class Capture:
    def __init__(
        self,
        settings: Settings,
        board: Switchboard,
        tool: Tool,
        identity: Identity,
        journal: Journal,
        drives_profiler: bool,
    ) -> None:
        self._board, self._tool, self._identity, self._journal = board, tool, identity, journal
        self._drives_profiler = drives_profiler
        self.schedule = None if settings.windows is None else Schedule(settings.windows)
        self.progress = Progress()
        self._capturing = False  # A window is open, and this process is selected.
        self._identified = False
        self._in_step_range = False
        self._finished_inside = 0

    def step_begins(self, step: Step) -> None:
        selected = self._identity.refresh()
        if self.schedule is None:
            self._board.set_emitting(selected)
        else:
            self._apply(self.schedule.step_begins(step), step.number)
        if self._board.emitting:
            if not self._identified:
                self._identified = True
                self._ask(self._tool.identify, self._identity.rank, self._identity.role)
            self._in_step_range = self._ask(self._tool.begin_step, step.number)
        self._publish(self.progress._replace(current=step.number, current_start_ns=monotonic_ns()))

    def step_ends(self, step: Step, finished: bool, counts: bool = True) -> None:
        """A step that does not count, such as one begun under a wrong number, closes no window."""
        if self._in_step_range:
            self._in_step_range = False
            self._ask(self._tool.end_step, step.number, finished)
        count, first, last, *_ = self.progress
        if finished:
            count, first, last = count + 1, first if count else step.number, step.number
            self._finished_inside += 1
        self.progress = Progress(count, first, last, NO_STEP)
        if self.schedule and counts:
            self._apply(self.schedule.step_ends(step), step.number)
        self._publish(self.progress)

    def job_ends(self) -> None:
        if self.schedule and self.schedule.is_open:
            self._apply(self.schedule.job_ends(), NO_STEP)
            self._publish(self.progress)

    def _apply(self, changes: list[Change], number: int) -> None:
        for change in changes:
            if change.state == "past":
                self._log(change, step=number)
            elif change.state == "opened" and self._identity.selected:
                self._open(change, number)
            elif change.state == "closed" and self._capturing:
                self._close(change)

    def _open(self, change: Change, number: int) -> None:
        self._capturing, self._identified, self._finished_inside = True, False, 0
        self._log(change, step=number)
        if self._drives_profiler:
            self._ask(self._tool.drain)
            self._ask(self._tool.start)
        self._board.set_emitting(True)

    def _close(self, change: Change) -> None:
        self._capturing = False
        self._board.set_emitting(False)
        last = self.progress.last if self._finished_inside else None
        self._log(change, step=last, finished=self._finished_inside)
        if self._drives_profiler:
            self._ask(self._tool.drain)
            self._ask(self._tool.stop)

    def _log(self, change: Change, **fields: Any) -> None:
        windows = [str(window) for window in change.windows]
        self._journal.event("window", state=change.state, windows=windows, **fields)

    def _publish(self, progress: Progress) -> None:
        self.progress = progress._replace(emitting=self._board.emitting)
        self._journal.progress(self.progress)

    def _ask(self, action: Callable[..., None], *values: Any) -> bool:
        try:
            action(*values)
        except Exception as error:
            self._journal.error(f"driving the profiler ({action.__name__})", error)
            return False
        return True
