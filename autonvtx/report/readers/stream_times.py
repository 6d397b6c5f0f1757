"""What `--gpu-time` stored: a process's steps and phases, as the GPU went through them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from autonvtx.report.intervals import positions_by_key
from autonvtx.report.model import RANGE, STEP, Activity, Array, Label, Process, outermost_first
from autonvtx.report.readers.logs import LARGEST, typed
from autonvtx.report.readers.recorder import clock_offset
from autonvtx.report.sources import InMemory
from autonvtx.report.steps import steps_of
from autonvtx.run_folder.layout import STREAM_SUFFIX
from autonvtx.run_folder.reader import ProcessLog

_STRETCH_NS = 60 * 10**9  # in which the GPU's clock is taken not to drift from the host's
_MOST_DRIFT = 5e-4  # NTP changes the rate of the host's clock by no more than this.


def on_stream(process: Process) -> Process | None:
    """The same process with its ranges in stream time. None if none of its steps was timed."""
    if process.log is None or not process.log.latest("stream file"):
        return None
    labels, ranges = _stored(process.log)
    if process.training:
        began = ranges["payload"] + clock_offset(process.log)
        ranges = ranges[(began >= process.training.start_ns) & (began < process.training.end_ns)]
    ranges = _on_hosts_clock(ranges, clock_offset(process.log))
    is_step, on_host = Activity(labels, ranges).is_step(), steps_of(process.source)
    wanted = ~is_step | np.isin(ranges["step"], on_host.number)
    ranges["payload"] = ranges["step"]
    steps = outermost_first(ranges[is_step & wanted])
    if not len(steps):
        return None
    # Neither a step that was left out nor a profiler's start is a gap between steps.
    follows_on = np.diff(steps["step"], prepend=steps["step"][0]) == 1
    follows_on &= np.isin(steps["step"], on_host.number[on_host.follows_on])
    first_of_a_row = steps["start"][~follows_on]
    ranges = outermost_first(np.concatenate([ranges[wanted], *_collections(process, labels)]))
    activity = Activity(labels, ranges, window_starts=tuple(first_of_a_row.tolist()))
    # A sampled line is where the host was, which says nothing of the stream.
    return replace(process, source=InMemory(activity), uses_cuda=False, samples=None)


def _stored(log: ProcessLog) -> tuple[list[Label], Array]:
    """`payload` is when the host began the range."""
    try:
        content = log.events_path.with_suffix(STREAM_SUFFIX).read_bytes()
    except OSError:
        content = b""
    rows = np.frombuffer(content, RANGE, len(content) // RANGE.itemsize)
    since = typed(log.latest("recount"), "clock_ns", int) or 0  # Before that, all was set-up.
    is_sound = (rows["start"] > 0) & (rows["start"] <= rows["end"]) & (rows["end"] < LARGEST)
    rows = rows[is_sound & (since <= rows["payload"]) & (rows["payload"] < LARGEST)]
    known = {
        typed(event, "id", int): Label(
            *(typed(event, "domain", str) or "", typed(event, "category", str)),
            typed(event, "name", str) or "",
        )
        for event in log.all("stream label")
    }
    places = np.full(len(rows), -1)
    for place, number in enumerate(known):
        places[rows["label"] == number] = place
    rows, labels = rows[places >= 0], [*known.values()]
    rows["label"] = places[places >= 0]
    if len(content) == log.latest("stream file").get("bytes"):  # The ring has lost its beginning.
        first_end = rows["end"][Activity(labels, rows).having(STEP.__eq__)].min(initial=LARGEST)
        rows = rows[rows["start"] >= first_end]
    return labels, rows


def _on_hosts_clock(ranges: Array, offset: int) -> Array:
    """The GPU passes an event after the host has recorded it, and at once if it has nothing to do.

    So the clocks differ by the most that the host ever seemed to be behind. In a stretch where the
    GPU always had work that is too little, so the other stretches set a floor.
    """
    behind = ranges["payload"] - ranges["start"]
    stretches = positions_by_key(ranges["start"] // _STRETCH_NS)
    middles = (np.array(list(stretches)) + 0.5) * _STRETCH_NS
    seen = np.array([behind[positions].max() for positions in stretches.values()])
    drift = _MOST_DRIFT * middles
    by_earlier = np.maximum.accumulate(seen + drift) - drift
    by_later = np.maximum.accumulate((seen - drift)[::-1])[::-1] + drift
    differences = np.maximum(by_earlier, by_later)
    for edge in ("start", "end") if stretches else ():
        ranges[edge] += offset + np.interp(ranges[edge], middles, differences).astype(np.int64)
    return ranges


def _collections(process: Process, labels: list[Label]) -> list[Array]:
    """They get no events, so the host's own times serve. Adds their labels."""
    parts = []
    for block in process.source.blocks() if "gc" in process.source.outline.categories else ():
        rows = block.ranges[block.having(lambda label: label.category == "gc")]
        used, which = np.unique(rows["label"], return_inverse=True)
        own = [block.labels[index] for index in used.tolist()]
        labels += (label for label in own if label not in labels)
        rows["label"] = np.array(list(map(labels.index, own)), int)[which]
        parts.append(rows)
    return parts
