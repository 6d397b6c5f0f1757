"""The median and the slowest step, range by range."""

from __future__ import annotations

from typing import Any

import numpy as np

from autonvtx.common.messages import printable
from autonvtx.report.breakdown import BETWEEN, HOST
from autonvtx.report.formats.page.ranks import Ranks
from autonvtx.report.intervals import positions_by_key
from autonvtx.report.model import Activity, Array
from autonvtx.report.summary import Group
from autonvtx.report.wording import counted, duration, shortened

# For each process. What does not fit goes into a strip of this many slices.
_MOST_RANGES, _MOST_LANES, _SLICES = 1000, 12, 240


def timelines(group: Group, ranks: Ranks, colours: dict[str, str]) -> list[dict[str, Any]]:
    steps = np.flatnonzero(group.counted)
    if not group.has_steps or not len(steps):
        return []
    times = group.step_times[steps]
    median, slowest = steps[times.argsort(kind="stable")[len(steps) // 2]], steps[times.argmax()]
    kinds = {"Median step": median, "Slowest step": slowest} if len(steps) > 1 else {"Step": median}
    views = []
    for kind, column in kinds.items():
        rows = ranks.for_timeline(column, with_oddest=kind == "Slowest step")
        tracks = [_track(group, row, column, ranks.name(row), colours) for row in rows]
        title = f"{kind}: step {group.numbers[column]}, {duration(group.step_times[column])}"
        views.append({"title": title, "tracks": [track for track in tracks if track]})
    return views


def _track(
    group: Group, row: int, column: int, name: str, colours: dict[str, str]
) -> dict[str, Any] | None:
    """One process's step, with times from its start. The gap before it has negative times."""
    activity = group.processes[row].load()
    begin = group.origin + int(group.starts[row, column])
    length = float(group.tables[HOST][row, column].sum())
    gap = float(np.nan_to_num(group.tables[BETWEEN][row, column].sum())) if group.has_gaps else 0

    ranges = activity.ranges[activity.is_work()]
    ranges = ranges[(ranges["end"] > begin - gap) & (ranges["start"] < begin + length)]
    start, end = (np.clip(ranges[edge] - begin, -gap, length) for edge in ("start", "end"))
    lanes, lane = _lay_out(start, end, ranges["thread"])
    drawn = lane >= 0
    used, label = np.unique(ranges["label"][drawn], return_inverse=True)

    edges = np.linspace(-gap, length, _SLICES + 1)
    strips = _gpu_strips(activity, begin, edges)
    note = None
    if not drawn.all():
        covered = _covered(start[~drawn], end[~drawn], edges)
        strips.insert(0, _strip("left out", covered, edges))
        note = (
            f"{name}: {counted(int((~drawn).sum()), 'range')} of {len(drawn):,} left out, the "
            f"shortest or most deeply nested. They cover {duration(covered.sum())}."
        )
    return {
        "name": name,
        "step": int(group.numbers[column]),
        "from": -gap,
        "to": length,
        "note": note,
        "lanes": lanes,
        "strips": strips,
        "labels": [
            {
                "name": shortened(each.name, 120),
                "detail": printable(", ".join(filter(None, (each.domain, each.category))))[:120],
                "colour": colours.get(each.category or ""),
            }
            for each in (activity.labels[index] for index in used)
        ],
        "ranges": {
            "label": label.tolist(),
            "lane": lane[drawn].tolist(),
            "start": start[drawn].astype(np.int64).tolist(),
            "length": (end - start)[drawn].astype(np.int64).tolist(),
            "whole": (ranges["end"] - ranges["start"])[drawn].tolist(),
        },
    }


def _lay_out(start: Array, end: Array, thread: Array) -> tuple[list[int], Array]:
    """Each lane's thread, and each range's lane or -1. A range is never longer than the one around
    it, so whatever is kept keeps its parents."""
    kept = np.sort(np.argsort(start - end, kind="stable")[:_MOST_RANGES])
    lanes: list[tuple[int, list[int]]] = []
    for number, positions in positions_by_key(thread[kept]).items():
        own: list[list[int]] = []
        for index in kept[positions].tolist():
            free = next((each for each in own if end[each[-1]] <= start[index]), None)
            if free is None:
                own.append(free := [])
            free.append(index)
        lanes += [(number, each) for each in own]

    busy = np.array([(end[members] - start[members]).sum() for _, members in lanes])
    shown = sorted(np.argsort(-busy, kind="stable")[:_MOST_LANES].tolist())
    of_thread = {lanes[index][0]: busy[index] for index in reversed(shown)}
    shown.sort(key=lambda index: -of_thread[lanes[index][0]])
    lane = np.full(len(start), -1)
    for place, index in enumerate(shown):
        lane[lanes[index][1]] = place
    return [lanes[index][0] for index in shown], lane


def _gpu_strips(activity: Activity, begin: int, edges: Array) -> list[dict[str, Any]]:
    strips = []
    for device, positions in positions_by_key(activity.gpu["device"]).items():
        work = activity.gpu[positions]
        work = work[np.argsort(work["start"])]
        covered = _covered(work["start"] - begin, work["end"] - begin, edges)
        strips.append(_strip(f"GPU {device} busy", covered, edges))
    return strips


def _covered(start: Array, end: Array, edges: Array) -> Array:
    """Between neighbouring edges, the time in which any interval is open."""
    reach = np.maximum.accumulate(end)
    start = np.maximum(start, np.append(start[0], reach[:-1]))
    total = np.cumsum(reach - start)
    times = np.column_stack([start, reach]).ravel()
    totals = np.column_stack([total - (reach - start), total]).ravel()
    return np.diff(np.interp(edges, times, totals))


def _strip(name: str, covered: Array, edges: Array) -> dict[str, Any]:
    return {"name": name, "shares": (covered / np.maximum(np.diff(edges), 1)).round(2).tolist()}
