"""A rank that holds up the others, step after step.

Its delay shows twice: where it is slow, and where the others wait for it. Nothing marks most
waiting as such, so the two are told apart by the phase and by who leaves that phase last.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autonvtx.report.breakdown import LEFT
from autonvtx.report.findings import remedies
from autonvtx.report.findings.evidence import (
    FEWEST_STEPS,
    MS,
    WAITING_PLACES,
    Comparable,
    Finding,
    in_every_step,
    place,
    ranks_of,
    usually,
    who,
    with_gaps,
)
from autonvtx.report.gpu import ALL_COMPUTE
from autonvtx.report.model import Array
from autonvtx.report.phases import OTHER
from autonvtx.report.summary import Group
from autonvtx.report.wording import duration

LEAST_SHARE = 0.1
LEAST_HOST_DELAY, LEAST_GPU_DELAY = 20 * MS, 2 * MS
# A few steps can agree by chance, so they must show more.
FEW_STEPS, FEW_STEPS_FACTOR = 5, 3

_UNCONFIRMED, _NEVER = 10, 99


def stragglers(group: Group) -> Iterator[Finding]:
    ranks = {process.rank for process in group.processes}
    cells = Comparable.of(group)
    if None in ranks or len(ranks) < 2 or len(cells.rows) < 2 or len(cells.columns) < FEWEST_STEPS:
        return
    host = cells.take(with_gaps(group))
    least = LEAST_SHARE * float(np.median(host.sum(axis=2)))
    factor = FEW_STEPS_FACTOR if len(cells.columns) < FEW_STEPS else 1
    # A slow GPU makes its host wait just anywhere, so the GPU's own figures come first.
    finding = _on_gpu(group, cells, max(least, factor * LEAST_GPU_DELAY)) or _on_host(
        group, cells, host, max(least, factor * LEAST_HOST_DELAY)
    )
    if finding:
        yield finding


def _excess(time: Array) -> Array:
    """Each rank's usual time above that of a fast rank."""
    return usually(time - usually(time), axis=1)


def _on_host(group: Group, cells: Comparable, time: Array, least: float) -> Finding | None:
    excess = _excess(time)
    left = cells.take(group.tables[LEFT]) + cells.take(group.starts)[:, :, None]
    lateness = np.median(left - usually(left), axis=1)
    doubt = np.full(excess.shape, _NEVER)
    for row, phase in np.argwhere(excess >= least):
        leaves_last = lateness[row, phase] > 0.2 * excess[row, phase]
        others_communicate = "communication" in group.phases and (
            (waits := excess[:, group.phases.index("communication")]).max() - waits[row]
            > 0.5 * excess[row, phase]
        )
        doubt[row, phase] = _doubt(group.phases[phase], leaves_last or others_communicate)
    suspects = doubt < _NEVER
    if not suspects.any():
        return None
    suspects &= excess >= 0.5 * excess[suspects].max()
    suspects &= doubt == doubt[suspects].min()
    phase = np.where(suspects, excess, 0).max(axis=0).argmax()

    slow = suspects[:, phase]
    theirs, others = (np.median(time[rows], axis=(0, 1)) for rows in (slow, ~slow))
    amount = theirs[phase] - others[phase]
    if amount < least:
        return None
    waits = np.where(np.array(group.phases) == "data", 0, others - theirs).clip(0)
    wait = waits.argmax()
    rows = cells.rows[slow]
    text = (
        f"{who(group, rows)} {'spends' if len(rows) == 1 else 'spend'} {duration(amount)} more "
        f"{place(group.phases[phase])} than the others"
    )
    if waits.sum() > 0.5 * amount:
        text += f", which wait for {'it' if len(rows) == 1 else 'them'} {place(group.phases[wait])}"
    text += (
        f" (host time: {duration(theirs[phase])} against {duration(others[phase])} a step, "
        f"median of {len(cells.columns):,} steps)"
    )
    return Finding(
        *("straggler", text, group.role, group.phases[phase], amount, ranks_of(group, rows)),
        remedy=remedies.STRAGGLER,
        total_ns=in_every_step(group, amount),
    )


def _doubt(phase: str, confirmed: bool) -> int:
    """How well waiting could explain a rank's extra time in this phase. 0: not at all."""
    if phase == "data":
        return 0
    if phase == "communication" or (phase == "backward" and not confirmed):
        return _NEVER
    if phase == OTHER:  # It has no end to compare, so it comes between the two kinds.
        return _UNCONFIRMED
    likelihood = 2 + WAITING_PLACES.index(phase) if phase in WAITING_PLACES else 1
    return likelihood if confirmed else _UNCONFIRMED + likelihood


def _on_gpu(group: Group, cells: Comparable, least: float) -> Finding | None:
    if not group.has_gpu:
        return None
    time = cells.take(group.tables[ALL_COMPUTE]).sum(axis=2)
    slow = _excess(time) >= least
    if not slow.any() or slow.all():
        return None
    theirs, others = float(np.median(time[slow])), float(np.median(time[~slow]))
    rows = cells.rows[slow]
    text = (
        f"{who(group, rows)} {'computes' if len(rows) == 1 else 'compute'} for "
        f"{duration(theirs - others)} longer than the others (GPU time: {duration(theirs)} "
        f"against {duration(others)} a step, median of {len(cells.columns):,} steps)"
    )
    return Finding(
        *("gpu_straggler", text, group.role, None, theirs - others, ranks_of(group, rows)),
        remedy=remedies.GPU_STRAGGLER,
        total_ns=in_every_step(group, theirs - others),
    )
