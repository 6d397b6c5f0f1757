"""Records that a process has used CUDA, so that reports do not take its host time for work."""

from __future__ import annotations

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.profilers import cuda
from autonvtx.agent.steps.counter import Step


class CudaUse:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._next_look: float = 1

    def step_ends(self, step: Step, finished: bool, counts: bool) -> None:
        """Not only at the exit, as the job may be killed; and ever more rarely, as a look costs."""
        if step.ordinal >= self._next_look:
            self._next_look = 2 * step.ordinal
            self.look()

    def look(self) -> None:
        try:
            if cuda.is_in_use():
                self._next_look = float("inf")
                self._journal.event_once("cuda", quiet=True)
        except Exception as error:
            self._journal.error("asking whether CUDA is in use", error)
