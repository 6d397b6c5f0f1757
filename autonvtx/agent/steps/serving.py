"""An inference engine's batches: steps in a job of its own, and a trainer's rollout inside one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from autonvtx.agent.base.identity import Identity
from autonvtx.agent.probes.sites import Gate
from autonvtx.agent.sinks.sink import BeginEnd, Label, Sink, prepare_all
from autonvtx.agent.steps.counter import StepCounter
from autonvtx.agent.steps.following import Follower
from autonvtx.agent.steps.phase_calls import PhaseCalls
from autonvtx.plan import Rule, StepSource


class Serving:
    def __init__(
        self,
        counter: StepCounter,
        follower: Follower,
        sinks: dict[bool, Sequence[Sink]],
        rules: Sequence[Rule],
        gate: Gate,
        identity: Identity,
    ) -> None:
        """`sinks` are those that get ranges while the gate is open, and while it is closed."""
        self._counter, self._follower, self._sinks = counter, follower, sinks
        self._gate, self._identity = gate, identity
        self._between_batches = PhaseCalls(gate, rules, "weight_sync")
        self._source: StepSource | None = None  # the highest that has been called
        self._gave_role = False
        self._prepared: dict[bool, BeginEnd] = {}
        self._end_batch: Callable[[], object] | None = None

    def takes(self, source: StepSource, action: str) -> bool:
        """Whether the engine has yielded, so that the mark's action is done here."""
        if self._source is None or source.priority > self._source.priority:
            self._first_call(source)
        elif source.priority < self._source.priority:
            return True
        elif action != "end" and self._identity.serves:
            self._look_for_trainer(source)
        if not self._counter.is_outranked(source):
            return False
        if action in ("end", "next", "fail") and self._end_batch:
            end, self._end_batch = self._end_batch, None
            end()
        if action in ("begin", "next") and not self._end_batch:
            self._begin_batch(source)
        return True

    def is_in_step(self, pack: str | None) -> bool:
        """For `in_step`. An engine idles through much of a trainer's step, and so goes by batch."""
        source = self._source
        if source and source.marks[0].selector.pack == pack and self._counter.is_outranked(source):
            return self._end_batch is not None
        return self._counter.step is not None or self._follower.is_in_step

    def is_at_work(self) -> bool:
        """False only in an engine's process, between batches."""
        return not self._identity.serves or bool(self._counter.step or self._end_batch)

    def source_changes(self) -> None:
        """A process in which a trainer has taken charge is no engine's, though it holds one."""
        source, identity = self._counter.source, self._identity
        if identity.serves and source and not source.serves_as:
            identity.serves = False
            if self._gave_role:
                identity.role, self._gave_role = None, False
            identity.refresh()

    def _first_call(self, source: StepSource) -> None:
        self._source, identity = source, self._identity
        in_charge = self._counter.source
        if in_charge is None or in_charge.serves_as or not self._counter.is_outranked(source):
            identity.serves = True
            if self._gave_role or identity.role is None:
                identity.role, self._gave_role = source.serves_as, True
            identity.refresh()
            self._look_for_trainer(source)

    def _look_for_trainer(self, source: StepSource) -> None:
        if not self._counter.is_outranked(source):
            leader = self._follower.ancestors.leader(for_engine=True)
            if leader is None or leader.priority <= source.priority:
                return
            self._counter.yield_to(leader.priority)
        self._follow()

    def _follow(self) -> None:
        if self._identity.serves:
            self._follower.look()
            self._between_batches.before_next(self._follow)

    def _begin_batch(self, source: StepSource) -> None:
        emitting, self._end_batch = self._gate.emitting, bool
        if self._sinks[emitting] and (emitting or self._gate.keeps_history):
            if emitting not in self._prepared:
                domain = source.marks[0].selector.pack or str(source.serves_as)
                label = Label(domain, "rollout", "batch", overlaps=True)
                self._prepared[emitting] = prepare_all(self._sinks[emitting], label)
            begin, end = self._prepared[emitting]
            self._end_batch = functools.partial(end, begin())
