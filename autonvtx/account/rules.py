"""A user's rules that never matched or never fired."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autonvtx.account import wording
from autonvtx.account.processes import Finding, Process, at_most
from autonvtx.plan import Plan


def rule_findings(plan: Plan, processes: Sequence[Process]) -> Iterator[Finding]:
    def seen(kind: str) -> dict[object, object]:
        events = (event for process in processes for event in process.log.all(kind))
        return {event.get("selector"): event.get("reason") for event in events}

    matched, unmatched, called, fired = map(seen, ("matched", "unmatched", "called", "fired"))
    skipped = seen("skipped")
    counted = any(process.counts_steps for process in processes)
    findings = []
    for number, selector in enumerate(plan.selectors()):
        is_rule = number < len(plan.rules)
        if selector.pack or number in fired or (is_rule and not plan.rules[number].enabled):
            continue
        name = f"{'rule' if is_rule else 'step rule'} {selector.target}"
        if selector.origin:
            name += f" ({wording.path(selector.origin)})"
        if number in skipped and number not in matched:
            findings.append(Finding(f"{name} was skipped: it requires {selector.requires}"))
        elif number not in matched:
            is_main = selector.target.startswith(("__main__:", "__main__."))
            absent = "no script defined it" if is_main else "no process imported its module"
            reason = unmatched.get(number) or absent
            findings.append(Finding(f"{name} never matched: {reason}", failure=True))
        elif is_rule and number in called:
            where = "never inside a window on a selected rank"
            if plan.settings.windows is None:
                where = "never where it could emit a range"
            findings.append(Finding(f"{name} never fired: it was called, but {where}"))
        elif is_rule or not (counted or number in called):
            findings.append(Finding(f"{name} never fired: it matched, but was never called"))
    yield from at_most(list(dict.fromkeys(findings)), "rules that never matched or never fired")
