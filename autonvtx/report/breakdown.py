"""One process's ranges, reduced to tables by step, phase and label."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autonvtx.report import gpu, no_grad
from autonvtx.report.intervals import (
    NONE,
    add_up,
    add_up_cells,
    pieces,
    positions_by_key,
)
from autonvtx.report.model import Activity, Array, Label, Process
from autonvtx.report.own_times import Cells, own_stretches
from autonvtx.report.phases import PhaseMap
from autonvtx.report.steps import Steps, steps_of

HOST = "host"
BETWEEN = "between"  # host time since the step before; NaN where that was not recorded
LEFT = "left"  # when the process last left the phase, from the step's start

# The columns of `Breakdown.totals`.
CALLS, TOTAL, OWN, GPU_TOTAL, GPU_OWN = range(5)


@dataclass(frozen=True)
class Breakdown:
    process: Process
    steps: Steps
    phases: list[str]
    tables: dict[str, Array]  # for each measure, steps by phases
    labels: list[Label]
    totals: Array  # a row for each label
    steady: Array  # likewise, after the warm-up
    own_by_step: dict[int, Cells]  # for each label


def warm_up_end(process: Process, steps: Steps) -> int:
    """0 if the warm-up was not recorded, or is the only finished step."""
    is_left_out = steps.real and steps.number[0] <= process.first_step and steps.finished[1:].any()
    return int(steps.end[0]) if is_left_out else 0


def break_down(process: Process, activity: Activity, leaders: list[Breakdown]) -> Breakdown:
    """A process without steps shares the warm-up of the first leader that was still running."""
    steps, phases = steps_of(activity), PhaseMap(activity)
    tables = _host_tables(steps, phases) | no_grad.time_by_step(steps, phases)
    running = [each for each in leaders if each.steps.end[-1] > steps.start[0] and not steps.real]
    leader = min(running, key=lambda each: each.steps.start[0], default=None)
    warm = warm_up_end(leader.process, leader.steps) if leader else warm_up_end(process, steps)

    work = activity.is_work()
    ranges = activity.ranges.compress(work)
    start, end, label = ranges["start"], ranges["end"], ranges["label"].astype(np.intp)
    size = len(activity.labels)
    totals, steady = np.zeros((2, size, GPU_OWN + 1))
    by_call = {CALLS: np.ones(len(ranges))}
    if len(activity.gpu):
        tables |= gpu.time_by_phase(activity, phases, steps)
        total, own = gpu.time_by_range(activity, phases)
        by_call |= {GPU_TOTAL: total[work], GPU_OWN: own[work]}
    for column, amounts in by_call.items():
        totals[:, column] = add_up(label, amounts, size)
        steady[:, column] = add_up(label, amounts * (start >= warm), size)
    totals[:, TOTAL] = add_up(label, end - start, size)
    steady[:, TOTAL] = add_up(label, end.clip(warm) - start.clip(warm), size)

    cells, amounts_by_cell = [np.empty(0, int)], [np.empty(0, int)]
    for _, times, lengths, owner in own_stretches(ranges, steps.start, steps.end, np.array([warm])):
        totals[:, OWN] += add_up(label[owner], lengths, size)
        steady[:, OWN] += add_up(label[owner], lengths * (times >= warm), size)
        # Time between two steps counts for the later one, which it usually prepares.
        step = np.maximum(steps.at(times), steps.next_after(times))
        cells.append((step * size + label[owner])[step != NONE])
        amounts_by_cell.append(lengths[step != NONE])
    distinct, which = np.unique(np.concatenate(cells), return_inverse=True)
    time = add_up(which, np.concatenate(amounts_by_cell), len(distinct)).astype(np.float32)
    step, of_label = np.divmod(distinct, size)
    by_step = {
        index: (step[at].astype(np.int32), time[at])
        for index, at in positions_by_key(of_label).items()
    }
    return Breakdown(process, steps, phases.names, tables, activity.labels, totals, steady, by_step)


def _host_tables(steps: Steps, phases: PhaseMap) -> dict[str, Array]:
    shape = (len(steps.start), len(phases.names))
    times, lengths = pieces(phases.start, phases.end, steps.start, steps.end)
    times, lengths = times[lengths > 0], lengths[lengths > 0]
    step, phase = steps.at(times), phases.at(times)
    inside = step != NONE

    host = add_up_cells(step, phase, lengths, shape)
    # Where steps overlap, the earlier one still lasts as long as it did.
    host[:, phases.other] += steps.end - steps.start - host.sum(axis=1)

    outside = ~inside
    between = add_up_cells(
        steps.next_after(times[outside]), phase[outside], lengths[outside], shape
    )
    between[~steps.follows_on] = np.nan

    left = np.zeros(shape[0] * shape[1])
    step, ends = step[inside], (times + lengths)[inside]
    np.maximum.at(left, step * shape[1] + phase[inside], (ends - steps.start[step]).astype(float))
    return {HOST: host, BETWEEN: between, LEFT: left.reshape(shape)}
