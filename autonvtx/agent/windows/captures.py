"""When the profilers run: for a whole window, or with `--discrete` for each worker's call in it."""

from __future__ import annotations

import threading

from autonvtx.agent.profilers.control import ProfilerControl
from autonvtx.agent.steps.counter import Step
from autonvtx.agent.steps.ranges import StepRanges


class Captures:
    def __init__(self, control: ProfilerControl, step_ranges: StepRanges, discrete: bool) -> None:
        self._control, self._step_ranges = control, step_ranges
        self._discrete = discrete and bool(control.profilers)
        self._by_call = False
        self._windows: tuple[str, ...] = ()  # those that are open
        self._open_calls = self._calls_captured = 0
        self._lock = threading.RLock()

    def serve_calls(self, serves: bool) -> None:
        """Whether this process is told of calls. Only then does `--discrete` apply to it."""
        self._by_call = serves and self._discrete
        self._set_windows(self._windows)

    @property
    def is_running(self) -> bool:
        return self._control.is_running

    @property
    def calls_captured(self) -> int | None:
        """In the latest window. None if that is captured as a whole."""
        return self._calls_captured if self._by_call else None

    def window_opens(self, windows: tuple[str, ...], number: int) -> None:
        self._set_windows(windows)
        self._calls_captured = 0
        if not self._by_call:
            self._start(number)

    def window_closes(self, windows: tuple[str, ...]) -> None:
        with self._lock:
            self._set_windows(())
            self._control.stop(windows)
        if self._by_call:
            self.skip(windows)

    def skip(self, windows: tuple[str, ...]) -> None:
        self._control.skip(windows)

    def step_begins(self, step: Step) -> None:
        if step.ordinal == 1:
            self._control.await_device()

    def step_ends(self) -> None:
        self._control.stop_awaiting_device()

    def call_begins(self, name: str, number: int) -> None:
        """Calls that overlap, on any threads, share the first one's capture."""
        with self._lock:
            self._open_calls += 1
            if self._by_call and self._windows and not self._control.is_running:
                self._start(number, name)
                if self._control.is_running:  # Each report shows the step that it is part of.
                    self._step_ranges.begin(number)

    def call_ends(self, number: int) -> None:
        with self._lock:
            self._open_calls -= 1
            if self._by_call and self._control.is_running and not self._open_calls:
                self._step_ranges.end(number, finished=True)
                self._calls_captured += 1
                self._control.stop(self._windows)

    def _start(self, number: int, title: str | None = None) -> None:
        self._step_ranges.capture_begins()
        self._control.start(self._windows, number, title)

    def _set_windows(self, windows: tuple[str, ...]) -> None:
        self._windows = windows
        self._step_ranges.paused = self._by_call and bool(windows)
