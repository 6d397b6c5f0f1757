"""The figures and sentences about a role's steps that several formats share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autonvtx.report.breakdown import BETWEEN, HOST, STREAM
from autonvtx.report.gpu import ALL_COMMUNICATION, ALL_COMPUTE, BUSY, EXPOSED, IDLE
from autonvtx.report.gpu_idle import IN_WORDS
from autonvtx.report.model import Array
from autonvtx.report.no_grad import NO_GRAD, NO_GRAD_BETWEEN
from autonvtx.report.summary import Group
from autonvtx.report.wording import counted, duration, number_list, percent


@dataclass(frozen=True)
class StepTime:
    """Over a role's counted steps, each the mean over its ranks."""

    count: int
    median_ns: float
    p10_ns: float
    p90_ns: float
    slowest_ns: float
    slowest_step: int


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    mean_ns: float
    whole_ns: float  # what it is a share of
    by_rank_ns: Array


def step_time(group: Group) -> StepTime | None:
    if not group.has_steps or not group.counted.any():
        return None
    times, numbers = group.step_times[group.counted], group.numbers[group.counted]
    median, low, high = np.percentile(times, [50, 10, 90]).tolist()
    return StepTime(len(times), median, low, high, float(times.max()), int(numbers[times.argmax()]))


def extent(group: Group) -> str:
    """What the role's means are taken over."""
    ranked = all(process.rank is not None for process in group.processes)
    who = counted(len(group.processes), "rank" if ranked else "process")
    if not group.has_steps:
        return f"{who}, no steps"
    if not group.counted.any():
        return f"{who}, no finished step"
    return f"{who}, {number_list('step', group.numbers[group.counted], most=3)}"


def left_out(group: Group) -> list[str]:
    """The steps that no median includes."""
    parts = []
    for why, steps in (
        ("warm-up", group.finished & ~group.counted & group.warm_up),
        ("with the job's end", group.finished & ~group.counted & ~group.warm_up),
        ("unfinished", ~group.finished),
    ):
        if steps.any():
            time = f", {duration(group.step_times[steps][0])}" if steps.sum() == 1 else ""
            parts.append(f"{number_list('step', group.numbers[steps])} ({why}{time})")
    return parts


def between_steps(group: Group) -> str | None:
    if not group.has_gaps:
        return None
    times = group.mean(BETWEEN)
    largest = [index for index in np.argsort(-times)[:3] if times[index] >= 0.05 * times.sum()]
    parts = ", ".join(f"{group.phases[index]} {duration(times[index])}" for index in largest)
    return f"Between steps: {duration(times.sum())} of host time a step ({parts})"


def without_gradients(group: Group) -> str | None:
    """How much of `forward` that was, the time between steps included."""
    if NO_GRAD not in group.tables:
        return None
    time = (group.mean(NO_GRAD) + group.mean(NO_GRAD_BETWEEN)).sum()
    if not time:  # It was all in the warm-up.
        return None
    whole = (group.mean(HOST) + group.mean(BETWEEN))[group.phases.index("forward")]
    amount = f"{duration(time)} of host time{' a step' if group.has_steps else ''}"
    return f"Without gradients: {percent(time, whole)} of forward, {amount}"


def host_rows(group: Group) -> list[Row]:
    """The phases that took host time. They add up to the step."""
    return _phase_rows(group, HOST, float(group.mean(HOST).sum()))


def stream_rows(group: Group) -> list[Row]:
    """With `--gpu-time`. They add up to the step and the gap before it."""
    return _phase_rows(group, STREAM, float(group.mean(STREAM).sum())) if group.stream else []


def rows_by_clock(group: Group) -> dict[str, list[Row]]:
    tables = {"Host": host_rows(group), "Stream": stream_rows(group), "GPU": gpu_rows(group)}
    return {clock: rows for clock, rows in tables.items() if rows}


def gpu_rows(group: Group) -> list[Row]:
    """Phases and idle time, which add up to the step as the GPU saw it; then sums by kind."""
    if not group.has_gpu:
        return []
    whole = float((group.mean(BUSY) + group.mean(IDLE)).sum())
    sums = [
        Row(name, float(group.mean(measure).sum()), whole, group.by_rank(measure).sum(axis=1))
        for name, measure in (
            ("idle", IDLE),
            *(
                (f"  {words}", reason)
                for reason, words in IN_WORDS.items()
                if group.mean(reason).sum() >= 0.005 * whole
            ),
            ("(all compute kernels)", ALL_COMPUTE),
            ("(all communication)", ALL_COMMUNICATION),
            ("(communication not overlapped)", EXPOSED),
        )
    ]
    return _phase_rows(group, BUSY, whole) + (
        sums if group.mean(ALL_COMMUNICATION).any() else sums[:-2]
    )


def _phase_rows(group: Group, measure: str, whole: float) -> list[Row]:
    times = zip(group.phases, group.mean(measure).tolist(), group.by_rank(measure).T, strict=True)
    return [Row(name, mean, whole, by_rank) for name, mean, by_rank in times if mean > 0]
