"""Steps far slower than the rest, and where the slowest of them lost its time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autonvtx.report.findings import remedies
from autonvtx.report.findings.evidence import (
    MS,
    WAITING_PLACES,
    Comparable,
    Finding,
    of_role,
    place,
    ranks_of,
    who,
    with_gaps,
)
from autonvtx.report.model import Array
from autonvtx.report.summary import Group
from autonvtx.report.wording import duration, number_list

FEWEST_STEPS = 3
LEAST_DELAY, LEAST_SHARE, LEAST_DEVIATIONS = 250 * MS, 0.5, 8

# Jobs do these every so often on purpose.
_PLANNED = ("checkpoint", "evaluation")
LEAST_PLANNED = 1 * MS


def slow_steps(group: Group) -> Iterator[Finding]:
    cells = Comparable.of(group)
    if len(cells.columns) < FEWEST_STEPS:
        return
    time = cells.take(with_gaps(group))
    total = time.sum(axis=2)
    median = float(np.median(total))
    least = max(LEAST_DELAY, LEAST_SHARE * median)
    least = max(least, LEAST_DEVIATIONS * float(np.median(abs(total - median))))

    time -= np.median(time, axis=1, keepdims=True)
    planned = np.isin(group.phases, _PLANNED)
    # The other ranks wait for one that saves, so its time is excused on all of them.
    saving = time[:, :, planned].sum(axis=2).clip(0)
    # So is the unlabelled work around it, such as gathering a state dict.
    excused = (saving + np.where(saving > LEAST_PLANNED, time[:, :, -1].clip(0), 0)).max(axis=0)
    excess = total - np.median(total, axis=1, keepdims=True) - excused
    delay = (excess - _head_start(group, cells)).max(axis=0)
    if cells.columns[0] == 0:  # a profiler that has just started slows this one
        delay[0] = 0
    slow = np.flatnonzero(delay >= least)
    if not len(slow):
        return

    worst = slow[delay[slow].argmax()]
    rows, phase = _cause(group, np.where(planned, 0, time[:, worst]))
    numbers = group.numbers[cells.columns]
    everyone = len(rows) == len(cells.rows)
    text = (
        f"step {numbers[worst]}{of_role(group)} took {'up to ' if len(cells.rows) > 1 else ''}"
        f"{duration(total[:, worst].max())} of host time against a median of {duration(median)}: "
        f"{duration(time[rows, worst, phase].max())} more {place(group.phases[phase])}"
        f"{'' if everyone else f' on {who(group, cells.rows[rows])}'}"
    )
    if len(slow) > 1:
        text += f"; also slow: {number_list('step', numbers[slow[slow != worst]])}"
    yield Finding(
        *("slow_step", text, group.role, group.phases[phase], float(delay[worst])),
        ranks=ranks_of(group, cells.rows[rows]),
        steps=tuple(numbers[slow].tolist()),
        remedy=remedies.SLOW_STEP,
        total_ns=float(delay[slow].sum()),
    )


def _head_start(group: Group, cells: Comparable) -> Array:
    """How much earlier than the last rank each one began a step, through the step before.

    It will wait that long, which is the earlier step's doing.
    """
    starts = group.starts[cells.rows]
    starts = np.nan_to_num(starts - starts[0])
    starts -= np.median(starts[:, cells.columns], axis=1, keepdims=True)  # hosts' clocks differ
    lead = starts.max(axis=0) - starts
    lead[:, group.warm_up] = 0
    gained: Array = np.diff(lead, axis=1, prepend=0).clip(0)
    return gained[:, cells.columns]


def _cause(group: Group, excess: Array) -> tuple[Array, int]:
    """The ranks and the phase whose extra time is least likely to be a wait for another rank."""
    large = excess >= 0.5 * excess.max()
    doubt = [WAITING_PLACES.index(name) if name in WAITING_PLACES else -1 for name in group.phases]
    phases = np.flatnonzero(large.any(axis=0)).tolist()
    phase = min(phases, key=lambda index: (doubt[index], -excess[:, index].max()))
    return np.flatnonzero(large[:, phase]), phase
