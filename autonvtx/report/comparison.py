"""What changed between two runs, and whether the noise between steps could explain it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from autonvtx.report.breakdown import BETWEEN, HOST
from autonvtx.report.gpu import BUSY, EXPOSED, GPU_MEASURES, IDLE
from autonvtx.report.model import Array
from autonvtx.report.phases import in_order
from autonvtx.report.summary import Group, Summary

STEP_TIME = "step"
WITH_GAP = "step and the gap before it"
GPU_STEP_TIME = "step on the GPU"


@dataclass(frozen=True)
class Change:
    name: str
    before_ns: float
    after_ns: float
    noise_ns: float  # NaN where a run has one step, or none

    @property
    def amount_ns(self) -> float:
        return self.after_ns - self.before_ns

    @property
    def percent(self) -> float:
        return 100 * self.amount_ns / self.before_ns if self.before_ns else math.inf

    @property
    def beyond_noise(self) -> bool:
        return abs(self.amount_ns) > self.noise_ns


@dataclass(frozen=True)
class Comparison:
    """Of one role."""

    before: Group
    after: Group
    steps: list[Change]
    phases: list[Change]
    gpu: list[Change]
    ranges: list[Change]  # by own host time; the largest change first

    @property
    def step_times(self) -> list[Change]:
        """A host that runs ahead can hide a slower GPU, so the GPU's step is among them."""
        return self.steps + [change for change in self.gpu if change.name == GPU_STEP_TIME]


def pair_roles(before: Summary, after: Summary) -> list[tuple[Group, Group]]:
    if len(before.groups) == len(after.groups) == 1:
        pairs = [(before.groups[0], after.groups[0])]
    else:
        pairs = [
            (old, new) for old in before.groups for new in after.groups if old.role == new.role
        ]
    return [
        (old, new)
        for old, new in pairs
        if old.has_steps == new.has_steps and old.counted.any() and new.counted.any()
    ]


def compare(before: Group, after: Group) -> Comparison:
    def changes(old: dict[str, Array], new: dict[str, Array], names: list[str]) -> list[Change]:
        absent = [np.zeros(group.counted.sum()) for group in (before, after)]
        found = (
            _change(name, old.get(name, absent[0]), new.get(name, absent[1])) for name in names
        )
        return [change for change in found if change.before_ns or change.after_ns]

    phases = in_order([*before.phases, *after.phases])
    gaps = before.has_gaps or after.has_gaps
    old, new = (dict(_step_samples(group, gaps)) for group in (before, after))
    steps = changes(old, new, [name for name in old if name in new])
    host = changes(_by_phase(before, HOST), _by_phase(after, HOST), phases)
    gpu = []
    if before.has_gpu and after.has_gpu:
        old, new = _gpu_samples(before), _gpu_samples(after)
        gpu = changes(old, new, list(dict.fromkeys([GPU_STEP_TIME, *phases, *old])))
    old, new = _range_samples(before), _range_samples(after)
    ranges = sorted(changes(old, new, list(old | new)), key=lambda change: -abs(change.amount_ns))
    return Comparison(before, after, steps, host, gpu, ranges)


def _step_samples(group: Group, gaps: bool) -> Iterator[tuple[str, Array]]:
    yield STEP_TIME, group.step_times[group.counted]
    with_gap = (group.step_times + group.by_step(BETWEEN).sum(axis=1))[group.counted]
    if gaps and not np.isnan(with_gap).all():
        yield WITH_GAP, with_gap[~np.isnan(with_gap)]


def _by_phase(group: Group, measure: str) -> dict[str, Array]:
    samples = group.by_step(measure)[group.counted]
    if measure in GPU_MEASURES:  # Of a step that nsys lost, these are unknown and not zero.
        samples = samples[~np.isnan(samples[:, 0])]
    samples = np.nan_to_num(samples)
    return dict(zip(group.phases, samples.T, strict=True))


def _gpu_samples(group: Group) -> dict[str, Array]:
    busy, idle, exposed = (
        np.sum(list(_by_phase(group, measure).values()), axis=0)
        for measure in (BUSY, IDLE, EXPOSED)
    )
    sums = {GPU_STEP_TIME: busy + idle, "(idle)": idle, "(communication not overlapped)": exposed}
    return _by_phase(group, BUSY) | sums


def _range_samples(group: Group) -> dict[str, Array]:
    samples: dict[str, Array] = {}
    for label, own in group.own_by_step.items():
        samples[str(label)] = samples.get(str(label), 0) + own[group.counted].astype(float)
    return samples


def _change(name: str, before: Array, after: Array) -> Change:
    """Ranks move together, so a step is one sample, however many ranks took it."""
    # The median of something occasional, such as a checkpoint, would be 0.
    occasional = any(samples.any() and not np.median(samples) for samples in (before, after))
    middle = np.mean if occasional else np.median
    noise = math.nan
    if min(len(before), len(after)) > 1:
        errors = (_standard_error(samples, occasional) for samples in (before, after))
        freedom = len(before) + len(after) - 2
        student_95 = 1.96 + 2.4 / freedom + 4.5 / freedom**2  # within 2% of Student's t
        noise = student_95 * math.hypot(*errors)
    return Change(name, float(middle(before)), float(middle(after)), noise)


def _standard_error(samples: Array, of_mean: bool) -> float:
    if of_mean or len(samples) == 2:
        return float(samples.std(ddof=1)) / math.sqrt(len(samples))
    # From the quartiles, so that one stall cannot hide a regression. The constants are the normal
    # distribution's: its interquartile range, and how much more a median varies than a mean.
    low, high = np.percentile(samples, [25, 75]).tolist()
    few_samples = 1 + 2 / len(samples)
    return float(1.253 * few_samples * (high - low) / 1.349 / math.sqrt(len(samples)))
