"""GPU time, credited to the range, phase and step that launched the work."""

from __future__ import annotations

import numpy as np

from autonvtx.report.intervals import (
    NONE,
    add_up,
    add_up_cells,
    covered,
    innermost,
    pieces,
    positions_by_key,
)
from autonvtx.report.model import COMMUNICATION, COMPUTE, GPU_KINDS, Activity, Array
from autonvtx.report.phases import ENCLOSING_PHASES, PhaseMap
from autonvtx.report.steps import Steps

BUSY, IDLE, ALL_COMPUTE, ALL_COMMUNICATION, EXPOSED = GPU_MEASURES = (
    "gpu_busy",  # by the phase that launched it; work that overlaps counts once
    "gpu_idle",  # by the phase that the host was in meanwhile
    "gpu_compute",  # kernels other than collectives
    "gpu_communication",
    "gpu_exposed_communication",  # with no compute kernel running beside it
)


def time_by_range(activity: Activity, phases: PhaseMap) -> tuple[Array, Array]:
    """For each range, the summed length of the work launched in it: in all, and its own."""
    ranges, gpu = activity.ranges, activity.gpu
    total, own = np.zeros(len(ranges)), np.zeros(len(ranges))
    launch, length = gpu["launch"], gpu["end"] - gpu["start"]
    work = activity.is_work()
    positions = np.flatnonzero(work)
    by_thread = {t: positions[at] for t, at in positions_by_key(ranges["thread"][work]).items()}

    def owners(chosen: Array, launches: Array) -> Array:
        found = innermost(ranges["start"][chosen], ranges["end"][chosen], launch[launches])
        return np.append(chosen, NONE)[found]

    def add_totals(chosen: Array, launches: Array) -> None:
        launches = launches[np.argsort(launch[launches])]
        so_far = np.append(0, np.cumsum(length[launches]))
        first, last = (
            np.searchsorted(launch[launches], ranges[e][chosen]) for e in ("start", "end")
        )
        total[chosen] += so_far[last] - so_far[first]

    owner = np.full(len(gpu), NONE)
    for thread, launches in positions_by_key(gpu["thread"]).items():
        if thread in by_thread:
            owner[launches] = owners(by_thread[thread], launches)
            add_totals(by_thread[thread], launches)

    # Backward's kernels come from autograd's thread, while the main thread waits in its range.
    if phases.main_thread in by_thread:
        main = by_thread[phases.main_thread]
        in_backward = phases.is_one_of(phases.at(launch), "backward", "communication")
        elsewhere = phases.is_one_of(phases.of_launches(launch, gpu["thread"]), *ENCLOSING_PHASES)
        for_main = gpu["autograd"] | (owner == NONE) | (in_backward & ~elsewhere)
        borrowed = np.flatnonzero(for_main & (gpu["thread"] != phases.main_thread))
        add_totals(main, borrowed)
        unowned = borrowed[owner[borrowed] == NONE]
        owner[unowned] = owners(main, unowned)

    add_totals(np.flatnonzero(~work), np.arange(len(gpu)))
    own += add_up(owner, length, len(ranges))
    return total, own


def time_by_phase(activity: Activity, phases: PhaseMap, steps: Steps) -> dict[str, Array]:
    """A table of steps by phases for each of GPU_MEASURES, summed over the process's devices."""
    shape = (len(steps.start), len(phases.names))
    tables = {measure: np.zeros(shape) for measure in GPU_MEASURES}
    for positions in positions_by_key(activity.gpu["device"]).values():
        for measure, cells in _one_device(activity.gpu[positions], phases, steps).items():
            tables[measure] += add_up_cells(*cells, shape)
    for table in tables.values():
        table[np.isin(steps.number, activity.host_only_steps)] = np.nan
    return tables


def _one_device(
    gpu: Array, phases: PhaseMap, steps: Steps
) -> dict[str, tuple[Array, Array, Array]]:
    """For each measure, stretches of time: their steps, their phases and their lengths."""
    step = steps.at(gpu["launch"]) if steps.real else np.zeros(len(gpu), int)
    phase = phases.of_launches(gpu["launch"], gpu["thread"])
    collective = (gpu["kind"] == COMMUNICATION) & ~phases.is_one_of(phase, *ENCLOSING_PHASES)
    phase[collective] = phases.index("communication")

    # On the GPU a step lasts until its last work is done, and the next cannot begin before.
    span_end = steps.end.copy()
    np.maximum.at(span_end, step[step != NONE], gpu["end"][step != NONE])
    span_end = np.maximum.accumulate(span_end)
    span_start = np.maximum(steps.start, np.append(0, span_end[:-1]))

    times, lengths = pieces(
        gpu["start"], gpu["end"], span_start, span_end, phases.start, phases.end
    )
    running = {}
    for kind in GPU_KINDS:
        chosen = np.flatnonzero(gpu["kind"] == kind)
        found = innermost(gpu["start"][chosen], gpu["end"][chosen], times)
        running[kind] = np.append(chosen, NONE)[found]
    owner = np.select([found != NONE for found in running.values()], list(running.values()), NONE)

    def credited(operation: Array) -> tuple[Array, Array, Array]:
        return np.where(operation == NONE, NONE, step[operation]), phase[operation], lengths

    idle = ~covered(gpu["start"], gpu["end"], times)
    idle_step = np.where(idle, innermost(span_start, span_end, times), NONE)
    return {
        BUSY: credited(owner),
        IDLE: (idle_step, phases.at(times), lengths),
        ALL_COMPUTE: credited(running[COMPUTE]),
        ALL_COMMUNICATION: credited(running[COMMUNICATION]),
        EXPOSED: credited(np.where(running[COMPUTE] == NONE, running[COMMUNICATION], NONE)),
    }
