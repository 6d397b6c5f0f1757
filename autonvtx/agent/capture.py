"""Turns steps into windows: opens the gate, and starts and stops the tool."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic_ns
from typing import Any

from autonvtx.agent.coast import Coast, Lock
from autonvtx.agent.identity import Identity
from autonvtx.agent.journal import Journal
from autonvtx.agent.requests import Requests
from autonvtx.agent.schedule import Change, Schedule, Step
from autonvtx.agent.sites import Site, Switchboard
from autonvtx.agent.tools.base import Stretch, Tool
from autonvtx.plan import Settings
from autonvtx.run_folder.layout import NO_STEP, PROGRESS, Progress
from autonvtx.run_folder.requests import POLL_SECONDS

_LOOK_EVERY_NS = int(POLL_SECONDS * 1e9)
# A coast looks only for requests, so a rank that only names things is noticed this much later.
LONGEST_COAST_NS = 4 * 10**9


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
        self.drives_profiler = drives_profiler
        self.schedule = None if settings.windows is None else Schedule(settings.windows)
        # See `layout.Progress`.
        self._finished, self._first, self._last, self._current, self._current_start, _ = Progress()
        self._capturing = False  # A window is open, and this process is selected.
        self._identified = False
        self._in_step_range = False
        self._finished_inside = 0
        self._requests = Requests(journal, manual=settings.windows == ())
        self._next_look = 0
        self._windows: tuple[str, ...] = ()
        self._enrolled = self._running = self._has_run = self._ending = False
        # For a worker to set. With `--discrete` the tool then runs for each outermost call.
        self.discrete = False
        self.waits_for_peers = True
        self.takes_requests = True
        self._discrete_asked = settings.discrete
        self._open_calls = 0
        self._lock = threading.RLock()

    def step_begins(self, step: Step) -> None:
        now = monotonic_ns()
        if looks := now >= self._next_look:
            self._next_look = now + _LOOK_EVERY_NS
        if looks or self._identity.decides_selection:
            self._identity.refresh()
        if self.schedule is None:
            self._board.set_emitting(self._identity.selected)
        else:
            if self.drives_profiler and (
                self._has_run or self._enrolled != self._identity.selected
            ):
                self._prepare(self._identity.selected)
            if looks and self.takes_requests:
                for window in self._requests.news(step):
                    self.schedule.add(window)
            if changes := self.schedule.step_begins(step):
                self._identity.refresh()
                self._apply(changes, step.number)
            if step.ordinal == 1 and self._running and self._tool.awaits_device():
                self._board.watch(self._await_device)
        if self._board.emitting and not (self._capturing and self._by_call):
            self._begin_step_range(step.number)
        self._current, self._current_start = step.number, monotonic_ns()
        self._publish()
        if looks and self.takes_requests:
            self._requests.show_progress()

    def step_ends(self, step: Step, finished: bool, counts: bool = True) -> None:
        """A step that does not count, such as one begun under a wrong number, closes no window."""
        if self._board.watchers:
            self._board.unwatch(self._await_device)
        if self._in_step_range:
            self._end_step_range(step.number, finished)
        if finished:
            self._first = self._first if self._finished else step.number
            self._last = step.number
            self._finished += 1
            self._finished_inside += 1
        self._current, self._current_start = NO_STEP, 0
        if self.schedule and self.schedule.captured and counts:
            self._apply(self.schedule.step_ends(step), step.number)
        self._publish()

    def coast_from(self, step: Step, lock: Lock) -> Coast | None:
        """Up to the next window, or a request for one."""
        steps = self.schedule.steady_steps(step) if self.schedule else sys.maxsize
        may_change = self._identity.may_change_selection or self._board.watchers or self.discrete
        if steps <= 0 or may_change or not (fields := self._journal.progress_fields()):
            return None
        between = self._between_steps if self._board.emitting or self._has_run else None
        limits = step.number, steps, self._next_look, self._renew_coast
        return Coast(*limits, fields, lock, between, self._steps_passed)

    def call_begins(self, name: str) -> None:
        """A worker's call. Calls that overlap, on any threads, share the first one's capture."""
        with self._lock:
            self._open_calls += 1
            if self._capturing and self._by_call and not self._running:
                self._start(self._current, name)
                self._begin_step_range(self._current)

    def call_ends(self) -> None:
        with self._lock:
            self._open_calls -= 1
            if self._by_call and self._running and not self._open_calls:
                self._end_step_range(self._current, finished=True)
                self._stop()

    def job_ends(self) -> None:
        self._ending = not threading.main_thread().is_alive()
        self.step_aside()

    def step_aside(self) -> None:
        """Closes any open window. No peer counts on this process until its next step."""
        if self.schedule and self.schedule.is_open:
            self._apply(self.schedule.job_ends(), NO_STEP)
            self._publish()
        if self._enrolled:
            self._enrolled = False
            self._ask(self._tool.retire)

    @property
    def _by_call(self) -> bool:
        return self.discrete and self._discrete_asked and self._tool.has_reports

    def _renew_coast(self, now: int) -> int:
        is_asked = self.schedule and self.takes_requests and self._requests.have_changed()
        return 0 if is_asked or now >= self._next_look + LONGEST_COAST_NS else now + _LOOK_EVERY_NS

    def _between_steps(self, number: int) -> None:
        """With `_steps_passed`, what `step_ends` and `step_begins` do on a coast."""
        self._end_step_range(number, finished=True)
        if self._has_run and self.drives_profiler:
            self._poll()
        if self._board.emitting:
            self._begin_step_range(number + 1)

    def _steps_passed(self, count: int, last_ended_ns: int) -> None:
        self._finished += count
        self._finished_inside += count
        self._current, self._current_start = self._current + count, last_ended_ns
        self._last = self._current - 1

    def _prepare(self, selected: bool) -> None:
        """Tells the tool's peers of this process, and gives the tool its turn."""
        if selected != self._enrolled:
            self._enrolled = selected
            if selected:
                self._ask(self._tool.enrol, self._identity.rank, ())
            else:
                self._ask(self._tool.retire)
        if self._has_run:
            self._poll()

    def _poll(self) -> None:
        with self._lock:
            self._ask(self._tool.poll)

    def _await_device(self, site: Site) -> None:
        if not self._tool.awaits_device():
            self._board.unwatch(self._await_device)
            self._ask(self._tool.poll)

    def _begin_step_range(self, number: int) -> None:
        if not self._identified:
            self._identified = True
            self._identity.refresh()
            self._ask(self._tool.identify, self._identity.rank, self._identity.role)
        self._in_step_range = self._ask(self._tool.begin_step, number)

    def _end_step_range(self, number: int, finished: bool) -> None:
        if self._in_step_range:
            self._in_step_range = False
            self._ask(self._tool.end_step, number, finished)

    def _apply(self, changes: list[Change], number: int) -> None:
        for change in changes:
            if change.state == "past":
                self._log(change, step=number)
                if self._enrolled:
                    self._ask(self._tool.enrol, self._identity.rank, _specs(change))
            elif change.state == "opened" and self._identity.selected:
                self._open(change, number)
            elif change.state == "closed" and self._capturing:
                self._close(change)

    def _open(self, change: Change, number: int) -> None:
        self._capturing, self._identified, self._finished_inside = True, False, 0
        self._windows = _specs(change)
        self._log(change, step=number)
        if not self._by_call:
            self._start(number)
        self._board.set_emitting(True)

    def _close(self, change: Change) -> None:
        self._capturing = False
        self._board.set_emitting(False)
        last = self._last if self._finished_inside else None
        self._log(change, step=last, finished=self._finished_inside)
        self._windows = _specs(change)
        self._stop()
        if self._by_call and self._enrolled:
            self._ask(self._tool.enrol, self._identity.rank, self._windows)

    def _start(self, number: int, title: str | None = None) -> None:
        with self._lock:
            if self.drives_profiler:
                self._running, self._has_run, self._identified = True, True, False
                self._tool.stretch = Stretch(self._windows, number, title, self.waits_for_peers)
                self._ask(self._tool.drain)
                self._ask(self._tool.start)

    def _stop(self) -> None:
        with self._lock:
            if self._running:
                self._running = False
                stretch = replace(self._tool.stretch, windows=self._windows, is_final=self._ending)
                self._tool.stretch = stretch
                # After a crash the device may be stuck in a collective whose peer has died.
                if not (self._ending and hasattr(sys, "last_value")):
                    self._ask(self._tool.drain)
                self._ask(self._tool.stop)

    def _log(self, change: Change, **fields: Any) -> None:
        self._journal.event("window", state=change.state, windows=_specs(change), **fields)

    def _publish(self) -> None:
        steps = self._finished, self._first, self._last, self._current, self._current_start
        self._journal.progress(PROGRESS.pack(*steps, self._board.emitting))

    def _ask(self, action: Callable[..., None], *values: Any) -> bool:
        try:
            action(*values)
        except Exception as error:
            self._journal.error(f"driving the profiler ({action.__name__})", error)
            return False
        return True


def _specs(change: Change) -> tuple[str, ...]:
    return tuple(str(window) for window in change.windows)
