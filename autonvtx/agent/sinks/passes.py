"""The rule key `each_pass`: a loop names the model calls that it makes inline, such as `decode`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.probes import Probe
from autonvtx.agent.sinks.sink import BeginEnd, Label, Prepare
from autonvtx.plan import Rule

_NEXT_PASS: ContextVar[Label | None] = ContextVar("autonvtx_next_pass", default=None)


def naming_passes(loop: Probe, rule: Rule) -> Probe:
    """`loop`, which for the length of its call says what `in_named_pass` is to emit."""
    is_repeat = rule.each_pass == rule.name
    label = None if is_repeat else Label(rule.domain, "forward", str(rule.each_pass))

    def enter(*call: Any) -> tuple[Label | None, Any]:
        outer = _NEXT_PASS.get()
        _NEXT_PASS.set(label)
        return outer, loop.enter(*call)

    def leave(tokens: tuple[Label | None, Any]) -> None:
        loop.leave(tokens[1])
        _NEXT_PASS.set(tokens[0])

    return Probe(enter, leave, reads_arguments=loop.reads_arguments)


def in_named_pass(forward: Probe, prepare: Prepare, journal: Journal) -> Probe:
    """`forward`, and around it the range that an enclosing loop asks for."""
    prepared: dict[Label, BeginEnd] = {}
    next_pass, begin, end = _NEXT_PASS.get, forward.enter, forward.leave

    def enter(*call: Any) -> tuple[Any, ...]:
        if (label := next_pass()) is None:
            return (begin(*call),)
        try:
            begin_pass, end_pass = prepared.get(label) or prepared.setdefault(label, prepare(label))
        except Exception as error:
            journal.error("preparing a range", error)
            return (begin(*call),)
        _NEXT_PASS.set(None)  # Another such rule may hold further in, and it is the same pass.
        return label, end_pass, begin_pass(), begin(*call)

    def leave(tokens: tuple[Any, ...]) -> None:
        end(tokens[-1])
        if len(tokens) > 1:
            label, end_pass, token, _ = tokens
            end_pass(token)
            _NEXT_PASS.set(label)

    return Probe(enter, leave, reads_arguments=forward.reads_arguments)
