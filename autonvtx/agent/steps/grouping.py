"""`every: N`. Marks then drive a counter of their own, and N of its steps are one of ours."""

from __future__ import annotations

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.steps.counter import Step, StepCounter


class Grouping:
    def __init__(self, steps: StepCounter, every: int, journal: Journal) -> None:
        self._steps, self._every = steps, every
        self.parts = parts = StepCounter(journal, steps.priority)
        parts.on_claim = (self._is_in_charge,)
        parts.on_begin, parts.on_end = (self._part_begins,), (self._part_ends,)

    def _is_in_charge(self) -> bool:
        source = self.parts.source
        return source is not None and self._steps.claim(source)

    def _part_begins(self, part: Step) -> None:
        if self._is_in_charge():
            self._steps.begin()

    def _part_ends(self, part: Step, finished: bool, counts: bool) -> None:
        if not self._is_in_charge():
            return
        if counts and part.ordinal % self._every == 0:
            self._steps.end(finished=finished)
        elif not counts and (part.ordinal - 1) % self._every == 0:
            self._steps.abandon()
