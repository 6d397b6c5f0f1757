"""The built-in recorder's ranges, also of a job that is still running or was killed."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path

import numpy as np

from autonvtx.report.model import (
    RANGE,
    UNFINISHED,
    Activity,
    Array,
    Label,
    Process,
    outermost_first,
)
from autonvtx.report.readers.logs import LARGEST, address, process_of, typed
from autonvtx.report.steps import find_epilogue, without_epilogue
from autonvtx.run_folder.layout import NO_STEP
from autonvtx.run_folder.reader import ProcessLog, Run

# Further apart than this, two processes' clocks are not the same clock, whatever the host's name.
_SAME_CLOCK_NS = 1_000_000_000


def recorded_logs(run: Run) -> list[ProcessLog]:
    return [log for log in run.processes if _record_count(log) and log.latest("label")]


def _record_count(log: ProcessLog) -> int:
    """An upper bound: a file may end in unused records."""
    try:
        return log.ranges_path.stat().st_size // RANGE.itemsize
    except OSError:
        return 0


def has_record(log: ProcessLog, position: int) -> bool:
    try:
        record = np.fromfile(log.ranges_path, RANGE, 1, offset=position * RANGE.itemsize)
    except (OSError, ValueError):
        return False
    return bool(record["label"].any())


def read_processes(run: Run, warnings: list[str], limit: int | None = None) -> dict[Path, Process]:
    """By the path of their events. With `limit`, only each process's first records are read."""
    logs = recorded_logs(run)
    by_address = {address(log): log for log in logs}
    host_offsets = {address(log)[0]: clock_offset(log) for log in reversed(logs)}

    def read(log: ProcessLog) -> Activity:
        # One offset for a whole host keeps its processes exactly in line.
        shared, own = host_offsets[address(log)[0]], clock_offset(log)
        try:
            return _read(log, shared if abs(shared - own) < _SAME_CLOCK_NS else own, limit)
        except OSError as error:
            warnings.append(f"cannot read {log.ranges_path}: {error.strerror}")
            return Activity([], np.empty(0, RANGE))

    @cache
    def epilogue_number(leader: tuple[str, int]) -> int:
        log = by_address.get(leader)
        if log is None or not log.latest("exit"):
            return NO_STEP
        position = find_epilogue(activity := read(log))
        return NO_STEP if position is None else int(activity.ranges["payload"][position])

    def load(log: ProcessLog) -> Activity:
        activity = read(log)
        if leader := typed(log.latest("identity"), "follows", int):
            step = activity.ranges["step"]
            step[step == epilogue_number((address(log)[0], leader))] = NO_STEP
        return without_epilogue(activity) if log.latest("exit") else activity

    return {log.events_path: process_of(log, partial(load, log)) for log in logs}


def clock_offset(log: ProcessLog) -> int:
    """From the host's monotonic clock to Unix time."""
    started = log.latest("process")
    offset = (typed(started, "wall_ns", int) or 0) - (typed(started, "clock_ns", int) or 0)
    return offset if 0 <= offset < LARGEST else 0


def _read(log: ProcessLog, offset: int, limit: int | None) -> Activity:
    ids, labels = _labels(log)
    records = np.fromfile(log.ranges_path, RANGE, min(_record_count(log), limit or LARGEST))
    start, end = records["start"], records["end"]
    whole = np.isin(records["label"], ids) & (start >= 0) & (start <= end) & (end < LARGEST)
    records = records.compress(whole)
    records["label"] = np.searchsorted(ids, records["label"])
    activity = Activity([*labels, UNFINISHED], records)
    if limit is None or not has_record(log, limit):
        records = np.concatenate([records, _interrupted_step(log, activity)])
    records["start"] += offset
    records["end"] += offset
    opened = (event for event in log.all("window") if event.get("state") == "opened")
    window_starts = tuple((typed(event, "clock_ns", int) or 0) + offset for event in opened)
    return Activity(activity.labels, outermost_first(records), window_starts=window_starts)


def _labels(log: ProcessLog) -> tuple[list[int], list[Label]]:
    labels = {
        typed(event, "id", int) or 0: Label(
            typed(event, "domain", str) or "",
            typed(event, "category", str) or None,
            typed(event, "name", str) or "",
            typed(event, "payload", str),
            bool(event.get("overlaps")),
        )
        for event in log.all("label")
    }
    ids = sorted(label_id for label_id in labels if label_id > 0)
    return ids, [labels[label_id] for label_id in ids]


def _interrupted_step(log: ProcessLog, activity: Activity) -> Array:
    """The step under way at a kill, which has no record. It lasts to the last range's end."""
    progress, records = log.progress, activity.ranges
    start, number = progress.current_start_ns, progress.current
    steps = records[activity.is_step()]
    if (
        number == NO_STEP
        or not progress.emitting
        or log.write_error
        or any(note.get("kind") == "limit" for note in log.all("note"))
        or not 0 < start < LARGEST
        or log.latest("identity").get("follows") is not None
        or ((steps["payload"] == number) & (steps["end"] > start)).any()
    ):
        return np.empty(0, RANGE)
    thread = steps["thread"][-1] if len(steps) else address(log)[1] % 2**32
    end = records["end"].max(initial=start)
    return np.array([(start, end, number, number, thread, len(activity.labels) - 1)], RANGE)
