"""The action `arm`: the first step begins not at once, but with the first call that is training.

An optimizer is made long before the loop starts, and what lies between is set-up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autonvtx.agent.probes.sites import Gate, Site
from autonvtx.agent.steps.calls import OpenCalls
from autonvtx.agent.steps.counter import Reading, StepCounter
from autonvtx.plan import Rule

_PHASES_THAT_BEGIN_A_STEP = ("data", "forward", "sampling")
# The packs' data ranges that set-up has too.
_ALSO_IN_SET_UP = ("data.start", "data.stop", "tokenize")


class Arming:
    def __init__(
        self, counter: StepCounter, gate: Gate, rules: Sequence[Rule], pauses: OpenCalls
    ) -> None:
        self._counter, self._gate, self._rules, self._pauses = counter, gate, rules, pauses

    def arm(self, read: Callable[[], Reading]) -> None:
        """`read` gives the framework's counter when the step begins."""
        self._counter.armed = read
        self._gate.watch(self._before_call)

    def _before_call(self, site: Site) -> None:
        read = self._counter.armed
        if read is None:  # The step has begun, or another source has taken charge.
            self._gate.unwatch(self._before_call)
        elif self._pauses.enclose_this_thread():
            pass
        elif any(self._begins_a_step(index) for index, _ in site.selected()):
            self._counter.begin(read())

    def _begins_a_step(self, index: int) -> bool:
        if index >= len(self._rules):  # a step mark
            return False
        rule = self._rules[index]
        is_training = (
            rule.category in _PHASES_THAT_BEGIN_A_STEP and rule.name not in _ALSO_IN_SET_UP
        )
        return not rule.selector.pack or is_training
