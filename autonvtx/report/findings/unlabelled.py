"""Much of the step is in no phase."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autonvtx.report.findings import remedies
from autonvtx.report.findings.evidence import MS, Finding, in_every_step, of_role, recurring, total
from autonvtx.report.findings.ledger import Ledger
from autonvtx.report.findings.where import LEAST_SAMPLED, locate, spelled
from autonvtx.report.lines import Line
from autonvtx.report.phases import OTHER
from autonvtx.report.wording import duration, percent

LEAST_SHARE = 0.25
# The loop's own statements and our wrappers take up to this, however small the model.
LEAST_IN_A_STEP = 0.4 * MS
_MOST_LINES, _LEAST_LINE_SHARE = 3, 0.1


def unlabelled(ledger: Ledger) -> Iterator[Finding]:
    group = ledger.group
    # With a GPU's own figures, `gpu_idle` tells whether the host's time cost anything.
    if not ledger.leads or group.has_gpu:
        return
    time = recurring(ledger.path[OTHER])
    mean, step = total(time) / len(time), ledger.run / len(time)
    # A busy machine stretches a few of many short steps, which is not the loop's doing.
    if np.percentile(time, 90) < LEAST_IN_A_STEP or not ledger.matters(total(time), LEAST_SHARE):
        return
    spot = locate(ledger, OTHER, np.arange(len(ledger.cells.rows)))
    where, remedy = spot.where, remedies.UNLABELLED_RANGE if spot.where else remedies.UNLABELLED
    text = (
        f"{'another ' if ledger.explained_other.any() else ''}{duration(mean)} of a "
        f"{duration(step)} step{of_role(group)} ({percent(mean, step)}) is host time outside "
        "every phase"
    )
    lines = _lines(ledger)
    sampled = sum(line.ns for line in lines)
    if sampled >= LEAST_SAMPLED:
        large = [line for line in lines[1:_MOST_LINES] if line.ns >= _LEAST_LINE_SHARE * sampled]
        text += ": " + ", ".join(
            f"{duration(mean * line.ns / sampled)} at {spelled(line.frame)}"
            for line in (lines[0], *large)
        )
        remedy = remedies.UNLABELLED_LINES
        where = where if group.uses_cuda else str(lines[0].frame)
    elif where:
        text += f", most of all in range {where}"
    yield Finding(
        *("unlabelled", text, group.role, OTHER, mean),
        where=where,
        remedy=remedy,
        total_ns=in_every_step(group, mean),
    )


def _lines(ledger: Ledger) -> list[Line]:
    """Those of the steps whose unlabelled time no other finding has explained."""
    profile = ledger.group.profile
    if not profile:
        return []
    numbers = ledger.numbers[~ledger.explained_other]
    return profile.lines(OTHER, numbers[np.isin(numbers, profile.steps)].tolist())
