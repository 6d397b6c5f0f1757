"""Keeps the steps around slowdowns and spikes, and asks for the windows of `--steps auto`."""

from __future__ import annotations

import math
from time import monotonic_ns, time_ns
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.sinks.recorder import ring
from autonvtx.agent.sinks.recorder.history import History
from autonvtx.agent.watch.detectors import Level, Rhythm, Slowdown, Spikes
from autonvtx.agent.watch.pace import Lap, Pace
from autonvtx.plan import BASELINE, Window
from autonvtx.run_folder import incidents, requests

MOST_CAPTURES = 5
_LEAST_STEPS_BETWEEN = 100  # It doubles with each capture.
_STEPS_AROUND = 20
_LARGE_SPIKE_NS = 250_000_000
# A window is long enough for about a hundred samples, within these bounds.
_WINDOW_NS, _FEWEST_STEPS, _MOST_STEPS = 10**9, 3, 50


class Slowdowns:
    def __init__(self, pace: Pace, history: History, journal: Journal) -> None:
        self._pace, self._history, self._journal = pace, history, journal
        self._level, self._spikes = Level(), Spikes()
        self._asks = journal.plan.settings.is_auto
        self._attempt_began_ns, self._number = time_ns(), 0

    def see(self, laps: list[Lap], decides: bool) -> None:
        """`decides`: the steps are this process's own. Raises OSError."""
        for lap in laps:
            if lap.number < self._number:
                self._attempt_began_ns = time_ns()
            self._number = lap.number
            if lap.is_profiled or lap.ordinal < BASELINE.first:
                continue
            rhythm = None
            if extra_ns := self._level.spike_in(lap):
                rhythm = self._spikes.add(lap, extra_ns)
                if extra_ns > _LARGE_SPIKE_NS:
                    self._hold(ring.SPIKE, lap)
            if slowdown := self._level.add(lap):
                self._hold(ring.INCIDENT, slowdown.since)
            if self._asks and decides and slowdown:
                self._capture_slowdown(slowdown, lap)
            elif self._asks and decides and rhythm:
                self._capture_spike(rhythm)

    def _hold(self, reason: str, lap: Lap) -> None:
        around = _STEPS_AROUND * self._pace.usual_ns
        self._history.hold(reason, lap.end_ns - lap.ns - around, monotonic_ns() + around)

    def _capture_slowdown(self, slowdown: Slowdown, lap: Lap) -> None:
        since, before_ns, after_ns = slowdown

        def is_same(facts: incidents.Facts) -> bool:
            is_slowdown = facts["cause"] == "slowdown" and self._is_of_this_attempt(facts)
            return bool(is_slowdown and facts["seen"] >= since.number)

        count = min(max(round(_WINDOW_NS / after_ns), _FEWEST_STEPS), _MOST_STEPS)
        if claim := incidents.claim(self._journal.folder, "auto", MOST_CAPTURES, is_same):
            times = {"before_ns": round(before_ns), "after_ns": round(after_ns)}
            facts = {"cause": "slowdown", "since": since.number, "seen": lap.number, **times}
            self._ask(claim, self._earliest(claim), count, facts)

    def _capture_spike(self, rhythm: Rhythm) -> None:
        def is_same(facts: incidents.Facts) -> bool:
            return facts.get("period") == rhythm.period

        if claim := incidents.claim(self._journal.folder, "auto", MOST_CAPTURES, is_same):
            # A step before and after, as the pause may lie between two, and not on all ranks alike.
            stride, seen = self._pace.stride, rhythm.latest.number
            period, before = rhythm.period * stride, 2 * stride
            spike = seen + math.ceil((self._earliest(claim) + before - seen) / period) * period
            times = {"extra_ns": round(rhythm.extra_ns), "spike": spike}
            facts = {"cause": "periodic", "period": rhythm.period, "seen": seen, **times}
            self._ask(claim, spike - before, 4, facts)

    def _earliest(self, claim: incidents.Claim) -> int:
        """The first step that every rank will hear of in time, and that keeps captures apart."""
        pace = self._pace
        assert pace.latest
        steps = 2 + math.ceil(requests.NOTICE_SECONDS * 1e9 / max(pace.usual_ns, 1))
        apart = _LEAST_STEPS_BETWEEN * 2 ** len(claim.earlier) // 2
        others = filter(self._is_of_this_attempt, claim.earlier)
        after_others = (facts["last"] + apart * pace.stride for facts in others)
        return int(max([pace.latest.number + steps * pace.stride, *after_others]))

    def _is_of_this_attempt(self, facts: incidents.Facts) -> bool:
        """An earlier one's step numbers mean nothing here."""
        return bool(facts["found_ns"] > self._attempt_began_ns)

    def _ask(self, claim: incidents.Claim, first: int, count: int, facts: dict[str, Any]) -> None:
        window = Window(first, first + (count - 1) * self._pace.stride, sample=True)
        facts = {**facts, "window": str(window), "first": first, "last": window.last}
        claim.settle({**facts, "found_ns": time_ns()})
        requests.add(self._journal.folder, window)
        self._journal.event("auto", False, **facts)
