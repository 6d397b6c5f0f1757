"""Counts steps. Of the sources that get called, the one with the highest priority is in charge."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from autonvtx.agent.coast import Coast, Lock
from autonvtx.agent.schedule import Step
from autonvtx.plan import StepSource


class Reading(NamedTuple):
    """What a framework's counter says. Any part may be unknown."""

    finished: int | None = None  # steps finished so far
    number: int | None = None  # the current step's own number
    stride: int | None = None  # how far one step moves `finished`
    owner: int | None = None  # the id of the object that keeps the counter


UNKNOWN = Reading()


class StepListener(Protocol):
    def step_begins(self, step: Step) -> None: ...
    def step_ends(self, step: Step, finished: bool, counts: bool = True) -> None: ...

    def coast_from(self, step: Step, lock: Lock) -> Coast | None:
        """Offers not to be told of each of the next steps."""
        return None


class _Stride:
    """How far the next step will move the counter: a step must be named as it begins."""

    def __init__(self, hint: int | None = None) -> None:
        self.hint = hint
        self.expected = hint or 1
        self._last_move: int | None = None

    def moved(self, distance: int) -> None:
        # One odd move, as when a script sets the counter, must not open the next window early.
        if self._last_move in (None, distance):
            self.expected = distance
        self._last_move = distance


class StepCounter:
    def __init__(self, source: StepSource | None, listeners: list[StepListener]) -> None:
        self.source = source
        self.listeners = listeners
        self.step: Step | None = None  # the one under way
        self.executed = 0
        self.retired = False
        # Set by `arm`: reads the counter when the step's first range comes.
        self.armed: Callable[[], Reading] | None = None
        # The source in charge, if nothing has happened since it began a step that no counter named.
        self.counting: StepSource | None = None
        self.coast: Coast | None = None  # only while one is `counting`
        self._last = 0
        self._stride = _Stride()
        self._at_begin = UNKNOWN
        self._lock = threading.RLock()

    def claim(self, source: StepSource) -> bool:
        """Returns whether `source` is in charge now."""
        if self.retired or (source is not self.source and self.is_outranked(source)):
            return False
        if self.coast:
            self.catch_up()
        if source is not self.source:
            self.source, self.armed = source, None
            self._stride, self._at_begin = _Stride(), UNKNOWN
        self.counting = None
        return True

    def is_outranked(self, source: StepSource) -> bool:
        return self.source is not None and self.source.priority > source.priority

    def retire(self) -> None:
        """Takes no lock: in a forked child, a thread that is gone may hold it."""
        self.retired, self.counting, self.coast = True, None, None

    def go_on_from(self, finished: int) -> None:
        """For a resumed job whose later calls show no counter."""
        self._last = finished

    def begin(self, reading: Reading = UNKNOWN, ordinal: int | None = None) -> None:
        """Begins a step, unless that step is under way."""
        with self._lock:
            if self.coast:
                self.catch_up()
            self.armed = None
            if reading.number is not None:
                number = reading.number
            elif reading.finished is not None:
                if reading.stride and reading.stride != self._stride.hint:
                    self._stride = _Stride(reading.stride)
                number = reading.finished + self._stride.expected
            else:
                number = self.step.number if self.step else self._last + 1
            self._at_begin = reading
            if self.step and self.step.number != number:
                self.abandon()  # The counter moved without an end, as when a checkpoint is loaded.
            self.counting = self.source if reading is UNKNOWN and not self.retired else None
            if not self.step:
                self.step = step = Step(number, ordinal or self.executed + 1)
                for listener in self.listeners:
                    listener.step_begins(step)

    def end(self, reading: Reading = UNKNOWN, finished: bool = True) -> bool:
        """Ends the step under way, unless the counter says that it goes on."""
        with self._lock:
            if self.coast:
                self.catch_up()
            if (step := self.step) is None:
                return False
            before = self._at_begin.finished
            if reading.finished is not None:
                if before is not None and reading.finished > before:
                    self._stride.moved(reading.finished - before)
                # Of two engines in one job, such as an actor and a critic, the one ahead counts.
                elif reading.finished == before or (
                    before is not None and reading.owner != self._at_begin.owner
                ):
                    return False
                step = step._replace(number=reading.finished)
            elif reading.number is not None:
                step = step._replace(number=reading.number)
            self.step, self.counting, self._last = None, None, step.number
            self.executed += 1
            for listener in reversed(self.listeners):
                listener.step_ends(step, finished)
            return True

    def end_and_begin(self, reading: Reading, following: Reading) -> None:
        """At once, or another thread's call would find no step to end, and count for nothing."""
        with self._lock:
            if self.end(reading):
                self.begin(following)

    def advance(self, source: StepSource) -> bool:
        """Ends a step and begins the next, if `source` is `counting`. Returns whether it is."""
        if self.retired:  # See `retire`.
            return False
        with self._lock:
            if source is not self.counting:
                return False
            self.end()
            self.begin()
            if self.step and self.counting and len(self.listeners) == 1:
                self.coast = self.listeners[0].coast_from(self.step, self._lock)
            return True

    def catch_up(self) -> None:
        """Stops any coast. Until then, `step` and `executed` are as they were when it began."""
        with self._lock:
            coast, self.coast = self.coast, None
            if coast and self.step and (turns := coast.stop()):
                self.executed += turns
                self.step = Step(self.step.number + turns, self.executed + 1)
                self._last = self.step.number - 1

    def abandon(self) -> None:
        with self._lock:
            self.catch_up()
            step, self.step, self.counting = self.step, None, None
            for listener in reversed(self.listeners) if step else ():
                assert step is not None
                listener.step_ends(step, finished=False, counts=False)
