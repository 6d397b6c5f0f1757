"""One process's ranges, reduced to tables by step, phase and label."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autonvtx.report import gpu
from autonvtx.report.intervals import (
    NONE,
    add_up,
    add_up_cells,
    innermost,
    pieces,
    positions_by_key,
)
from autonvtx.report.model import Activity, Array, Label, Process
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
    # Steps, labels, and the label's own host time in that step. Kept only for a comparison.
    own_by_step: tuple[Array, Array, Array] | None


def break_down(process: Process, activity: Activity, by_step: bool) -> Breakdown:
    steps, phases = steps_of(activity), PhaseMap(activity)
    tables = _host_tables(steps, phases)
    work = activity.is_work()
    ranges = activity.ranges.compress(work)
    label = ranges["label"].astype(np.intp)
    own = own_time(ranges)
    columns = [np.ones(len(ranges)), ranges["end"] - ranges["start"], own]
    if len(activity.gpu):
        tables |= gpu.time_by_phase(activity, phases, steps)
        columns += [time[work] for time in gpu.time_by_range(activity, phases)]
    totals = np.zeros((len(activity.labels), GPU_OWN + 1))
    for index, column in enumerate(columns):
        totals[:, index] = add_up(label, column, len(totals))
    own_by_step = _by_step(steps, ranges, own, len(totals)) if by_step else None
    return Breakdown(process, steps, phases.names, tables, activity.labels, totals, own_by_step)


def own_time(ranges: Array) -> Array:
    """Each range's time during which no later range was open on its thread."""
    own = np.zeros(len(ranges))
    for positions in positions_by_key(ranges["thread"]).values():
        start, end = ranges["start"][positions], ranges["end"][positions]
        times, lengths = pieces(start, end)
        own[positions] = add_up(innermost(start, end, times), lengths, len(positions))
    return own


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


def _by_step(steps: Steps, ranges: Array, own: Array, labels: int) -> tuple[Array, Array, Array]:
    """A range between two steps counts for the later one, which it usually prepares."""
    step = np.maximum(steps.at(ranges["start"]), steps.next_after(ranges["start"]))
    keep = step != NONE
    cells, which = np.unique(step[keep] * labels + ranges["label"][keep], return_inverse=True)
    step, label = np.divmod(cells, max(labels, 1))
    return step.astype(np.int32), label.astype(np.int32), add_up(which, own[keep], len(cells))
