"""What the GPU's own figures show: where it is idle, and where it only communicates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autonvtx.report.findings import remedies
from autonvtx.report.findings.evidence import (
    FEWEST_STEPS,
    MS,
    Comparable,
    Finding,
    in_every_step,
    of_role,
    place,
    recurring,
)
from autonvtx.report.findings.ledger import Ledger
from autonvtx.report.findings.where import locate
from autonvtx.report.gpu import BUSY, EXPOSED, IDLE
from autonvtx.report.model import Array
from autonvtx.report.wording import duration, percent

IDLE_SHARE, COMMUNICATION_SHARE = 0.3, 0.2
LEAST_TOTAL = 4 * MS


def gpu_bottlenecks(ledger: Ledger) -> Iterator[Finding]:
    group, cells = ledger.group, ledger.cells
    if not group.has_gpu:
        return
    # Leave out the steps that nsys lost on a rank that uses a GPU.
    unknown = np.isnan(cells.take(group.tables[BUSY][:, :, 0]))
    is_known = ~unknown[~unknown.all(axis=1)].any(axis=0)
    cells = Comparable(cells.rows, cells.columns[is_known])
    if len(cells.columns) < FEWEST_STEPS:
        return
    busy, idle, exposed = (cells.take(group.tables[measure]) for measure in (BUSY, IDLE, EXPOSED))
    whole = (busy + idle).sum(axis=2)
    amount, words = _on_every_rank(idle.sum(axis=2), whole, IDLE_SHARE)
    if amount:
        by_phase = np.array([recurring(time).mean() for time in idle.mean(axis=0).T])
        phase = group.phases[by_phase.argmax()]
        spot = locate(ledger, phase, np.arange(len(cells.rows)))
        text = (
            f"the GPU{of_role(group)} is idle for {words}, {duration(by_phase.max())} of it "
            f"while the host is {place(phase)}{spot.words}"
        )
        yield Finding(
            *("gpu_idle", text, group.role, phase, amount),
            where=spot.where,
            remedy=remedies.DATA if phase == "data" else remedies.GPU_IDLE,
            total_ns=in_every_step(group, amount),
        )
    amount, words = _on_every_rank(exposed.sum(axis=2), whole, COMMUNICATION_SHARE)
    if amount:
        text = f"communication{of_role(group)} that no compute overlaps takes {words} in GPU time"
        phase = group.phases[exposed.sum(axis=(0, 1)).argmax()]
        yield Finding(
            *("exposed_communication", text, group.role, "communication", amount),
            where=locate(ledger, phase, np.arange(len(cells.rows))).where,
            remedy=remedies.COMMUNICATION,
            total_ns=in_every_step(group, amount),
        )


def _on_every_rank(part: Array, whole: Array, least_share: float) -> tuple[float, str]:
    """The mean time of the rank that loses least, and words for it. Below the limits, 0."""
    row = int(part.sum(axis=1).argmin())
    time, step = float(recurring(part[row]).mean()), float(whole[row].mean())
    if not time >= max(LEAST_TOTAL / part.shape[1], least_share * step):
        return 0, ""
    return time, f"{duration(time)} of a {duration(step)} step ({percent(time, step)})"


def less_catching_up(ledger: Ledger, steps: Array, lost: float) -> float:
    """The host time lost in these steps, less any wait for queued work, as on printing a loss."""
    group = ledger.group
    if not group.has_gpu:
        return lost
    time = (group.by_step(BUSY) + group.by_step(IDLE)).sum(axis=1)[ledger.cells.columns]
    these, others = (each[~np.isnan(each)] for each in (time[steps], np.delete(time, steps)))
    if not len(these) or not len(others):
        return lost
    return min(lost, float(np.median(these) - np.median(others)) * len(steps))
