"""A listener that gives each step a range in every sink, while the gate is open."""

from __future__ import annotations

from collections.abc import Sequence

from autonvtx.agent.base.identity import Identity
from autonvtx.agent.base.journal import Journal
from autonvtx.agent.probes.sites import Gate
from autonvtx.agent.sinks.sink import Sink
from autonvtx.agent.steps.counter import Step


class StepRanges:
    def __init__(
        self, gate: Gate, sinks: Sequence[Sink], identity: Identity, journal: Journal
    ) -> None:
        self._gate, self._sinks, self._identity, self._journal = gate, sinks, identity, journal
        self.paused = False  # Someone else calls `begin` and `end`, as with `--discrete`.
        self._identified = False
        self._begun: list[Sink] = []
        self._count = 0

    def step_begins(self, step: Step) -> None:
        if self._gate.emitting and not self.paused:
            self.begin(step.number)

    def step_ends(self, step: Step, finished: bool, counts: bool) -> None:
        if self._begun:
            self.end(step.number, finished)

    def recount(self, guessed: int) -> None:
        """Tells readers how many of the ranges were no steps after all."""
        self._journal.event("recount", steps=guessed, step_ranges=self._count)

    def capture_begins(self) -> None:
        """Each report must say for itself which rank it is from."""
        self._identified = False

    def begin(self, number: int) -> None:
        identified, self._identified, self._begun = self._identified, True, []
        self._count += 1
        if not identified:
            self._identity.refresh()
        for sink in self._sinks:
            try:
                if not identified:
                    sink.identify(self._identity.rank, self._identity.role)
                sink.begin_step(number)
                self._begun.append(sink)
            except Exception as error:
                self._journal.error("beginning a step's range", error)

    def end(self, number: int, finished: bool) -> None:
        while self._begun:
            try:
                self._begun.pop().end_step(number, finished)
            except Exception as error:
                self._journal.error("ending a step's range", error)
