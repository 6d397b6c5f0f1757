"""What is wrong with a report that should hold exactly one window of the job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autonvtx.launch.gpu_check.cases import GRAPH_STEP, SPINS_FOR_EACH_STEP, Case
from autonvtx.launch.gpu_check.timelines import Range, Timeline


def faults_in(timeline: Timeline, steps: list[int], case: Case, on_gpu: bool = True) -> list[str]:
    faults = list(_in_ranges(timeline, steps, case))
    if on_gpu:
        faults += _in_kernels(timeline, steps, case)
    return list(dict.fromkeys(faults))


def _in_ranges(timeline: Timeline, steps: list[int], case: Case) -> Iterator[str]:
    by_process = timeline.steps()
    if len(by_process) != case.ranks:
        yield f"the report of steps {steps} has {len(by_process)} ranks' steps, not {case.ranks}"
    for found in by_process.values():
        if found != steps:
            yield f"the report has steps {found}, not {steps}"
    phases = Counter(
        (each.process, _step(timeline.around(each.process, each.start)), each.category)
        for each in timeline.ranges
        if each.category in SPINS_FOR_EACH_STEP
    )
    for process, found in by_process.items():
        for step in found:
            for phase in SPINS_FOR_EACH_STEP:
                if (count := phases[process, step, phase]) != 1:
                    yield f"step {step} has {count} ranges for {phase}, not 1"


def _in_kernels(timeline: Timeline, steps: list[int], case: Case) -> Iterator[str]:
    if not timeline.kernels:
        yield "the report has no kernels; a profiler that is older than the driver may see none"
        return
    spins: Counter[tuple[int, int, str]] = Counter()
    with_shapes = 0
    for process, name, launch, _ in timeline.kernels:
        # By time, not by thread: backward's kernels are launched from autograd's.
        around = [] if launch is None else timeline.around(process, launch)
        phase = next((r.category for r in around if r.category in SPINS_FOR_EACH_STEP), None)
        with_shapes += any(each.has_shapes for each in around)
        if (step := _step(around)) is None:
            # Ranks share one capture, so it rightly holds what one does while another is inside.
            if case.ranks == 1:
                yield f"{name[:60]} was launched outside every step"
        elif "spin_kernel" in name:
            if phase is None:
                yield f"{name[:60]} was launched outside every phase"
            else:
                spins[process, step, phase] += 1
    for process in timeline.steps():
        for step in steps:
            for phase, each in SPINS_FOR_EACH_STEP.items():
                is_only_captured = case.graph and (step, phase) == (GRAPH_STEP, "optimizer")
                expected = 0 if is_only_captured else step * each
                if (count := spins[process, step, phase]) != expected:
                    yield f"{phase} of step {step} has {count} slow kernels, not {expected}"
    if bool(with_shapes) != case.shapes:
        yield f"{with_shapes} kernels lie in ranges with shapes"


def _step(around: list[Range]) -> int | None:
    return next((each.step for each in around if each.step is not None), None)
