"""Fills the gaps in nsys's report of a process with the recorder's ranges, each once."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from autonvtx.plan import CAPTURE_RANGE, OWN_DOMAIN
from autonvtx.report.intervals import covered
from autonvtx.report.model import STEP, Activity, Array, Label, outermost_first


def merged(profiled: Activity, recorded: Activity, warm_up: int) -> Activity:
    """If nsys lacks a step, all but the steps that it does have comes from the recorder."""
    theirs, ours = _finished_steps(profiled), _finished_steps(recorded)
    if len(theirs) >= len(ours):
        return profiled
    # The two clocks differ by more than a short step lasts, so a step in both lines them up.
    _, in_ours, in_theirs = np.intersect1d(ours["payload"], theirs["payload"], return_indices=True)
    ranges = recorded.ranges.copy()
    shift = int(theirs["start"][in_theirs[-1]] - ours["start"][in_ours[-1]]) if len(in_ours) else 0
    both = ours[np.isin(ours["payload"], theirs["payload"])]
    # What was still open when the process died has been given the time of its last event.
    was_open = profiled.is_work() & (
        profiled.ranges["end"] == profiled.ranges["end"].max(initial=0)
    )
    is_capture = profiled.having(lambda label: label == Label(OWN_DOMAIN, None, CAPTURE_RANGE))
    from_nsys = _inside(theirs, profiled.ranges) & ~was_open | is_capture
    added = ranges[~_inside(both, ranges)]
    added["start"] += shift
    added["end"] += shift
    labels = list(dict.fromkeys([*profiled.labels, *recorded.labels]))
    kept = profiled.ranges[from_nsys]
    places = {label: at for at, label in enumerate(labels)}
    for part, source in ((kept, profiled), (added, recorded)):
        part["label"] = np.array([places[label] for label in source.labels], int)[part["label"]]
    return replace(
        profiled,
        labels=labels,
        # With no whole step to show for it, GPU time would read as zero.
        gpu=profiled.gpu if (theirs["payload"] != warm_up).any() else profiled.gpu[:0],
        ranges=outermost_first(np.concatenate([kept, added])),
        window_starts=tuple(start + shift for start in recorded.window_starts),
        host_only_steps=tuple(set(ours["payload"].tolist()) - set(theirs["payload"].tolist())),
    )


def _finished_steps(activity: Activity) -> Array:
    return activity.ranges[activity.having(lambda label: label == STEP)]


def _inside(steps: Array, ranges: Array) -> Array:
    """Which ranges end inside these steps. A range is stored when it ends, or else is lost."""
    return covered(steps["start"], steps["end"], ranges["end"] - 1)
