"""A process's steps, and the stretch after its last update that only looks like one."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from autonvtx.report.intervals import NONE, innermost
from autonvtx.report.model import STEP, UNFINISHED, Activity, Array
from autonvtx.report.phases import PhaseMap
from autonvtx.run_folder.layout import NO_STEP

_TRAINING = ("forward", "backward", "rollout")


@dataclass(frozen=True)
class Steps:
    """In order of their start. A process with no steps has one stand-in, numbered NO_STEP."""

    number: Array
    start: Array
    end: Array
    finished: Array
    follows_on: Array  # the time since the step before it was recorded too

    @property
    def real(self) -> bool:
        return bool(self.number[0] != NO_STEP)

    def at(self, times: Array) -> Array:
        return innermost(self.start, self.end, times)

    def next_after(self, times: Array) -> Array:
        """For times between two steps of one window, the later step. Otherwise NONE."""
        following = np.searchsorted(self.start, times, "right")
        between = np.append(self.follows_on, False)[following] & (self.at(times) == NONE)
        return np.where(between, following, NONE)


def steps_of(activity: Activity) -> Steps:
    is_step = activity.is_step()
    steps = activity.ranges[is_step]
    if not len(steps):
        work = activity.ranges[activity.is_work()]
        edges = np.concatenate([a[edge] for a in (work, activity.gpu) for edge in ("start", "end")])
        whole = (NO_STEP, edges.min(), edges.max(), True, False)
        return Steps(*(np.array([value]) for value in whole))
    window = np.searchsorted(np.sort(activity.window_starts), steps["start"], "right")
    finished = activity.having(lambda label: label == STEP)[is_step]
    follows_on = np.append(False, np.diff(window) == 0)
    return Steps(steps["payload"], steps["start"], steps["end"], finished, follows_on)


def find_epilogue(activity: Activity) -> int | None:
    """The position of a last, unfinished step that holds no training.

    A source that begins a step as soon as one ends leaves such a step behind in every job.
    """
    positions = np.flatnonzero(activity.is_step())
    if not len(positions):
        return None
    last = activity.ranges[positions[-1]]
    # Without such ranges anywhere, their absence from the last step says nothing.
    telling = activity.having(lambda label: label.category in (*_TRAINING, "optimizer"))
    if activity.labels[last["label"]] != UNFINISHED or not telling.any():
        return None
    phases = PhaseMap(replace(activity, ranges=activity.ranges[positions[-1] :]))
    trained = phases.is_one_of(phases.at(phases.start), *_TRAINING).any()
    return None if trained else int(positions[-1])


def without_epilogue(activity: Activity) -> Activity:
    position = find_epilogue(activity)
    if position is None:
        return activity
    epilogue, ranges = activity.ranges[position], np.delete(activity.ranges, position)
    inside = (ranges["step"] == epilogue["payload"]) & (ranges["start"] >= epilogue["start"])
    ranges["step"][inside] = NO_STEP
    return replace(activity, ranges=ranges)
