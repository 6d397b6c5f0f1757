"""Nsight Systems reports, through their SQLite export."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from autonvtx.nsys import export
from autonvtx.nsys.export import (
    CATEGORY_NAME,
    DOMAIN_NAME,
    ID_BITS,
    ID_MASK,
    MARK,
    PUSH_POP,
    START_END,
)
from autonvtx.report.intervals import positions_by_key
from autonvtx.report.model import GPU_OPERATION, MEMORY, NO_LAUNCH, RANGE, Array, Label
from autonvtx.report.readers.captures import OPEN, Capture, kernel_kind
from autonvtx.run_folder.layout import NO_STEP

_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_MEMORY_TABLES = ("CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET")
_CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"

# emit_nvtx numbers every call, which would make each a range of its own.
_CALL_NUMBERS = re.compile(r", (?:(?:stashed )?seq|op_id) = -?\d+|, input_op_ids = \[.*\]")


def read_report(path: Path, warnings: list[str]) -> list[Capture]:
    """A report or its export. Raises UnreadableError."""
    with export.opened(path) as database:
        warnings += (
            f"nsys warns of lost events in {path.name}: {t}" for t in database.lost_events()
        )
        return _Reader(database).captures()


class _Reader:
    def __init__(self, database: export.Export) -> None:
        self._database, self._select, self._epoch = database, database.select, database.epoch
        self._strings = dict(self._select("id, value", "StringIds"))
        self._labels: list[Label] = []

    def captures(self) -> list[Capture]:
        host = self._database.host
        ranges = _by_pid(self._ranges(), RANGE)
        gpu = _by_pid(self._gpu_operations(), GPU_OPERATION)
        pids = sorted({*ranges, *gpu})
        rank = self._launched_rank() if len(pids) == 1 else None
        no_ranges, no_gpu = np.empty(0, RANGE), np.empty(0, GPU_OPERATION)
        return [
            Capture(host, pid, self._labels, ranges.get(pid, no_ranges), gpu.get(pid, no_gpu), rank)
            for pid in pids
        ]

    def _launched_rank(self) -> int | None:
        """Known where a launcher started one nsys for each rank."""
        variables = self._database.setting("TARGET_INFO_SYSTEM_ENV", "DeviceEnvironment")
        match = re.search(r"(?:^|;)RANK=(\d{1,9})(?:;|$)", variables)
        return int(match[1]) if match else None

    def _ranges(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        columns = "eventType, globalTid, coalesce(domainId, 0), category, text, textId"
        names = {
            (kind, thread >> ID_BITS, domain, category if kind == CATEGORY_NAME else None): str(
                text or self._strings.get(text_id, "")
            )
            for kind, thread, domain, category, text, text_id in self._select(
                columns, "NVTX_EVENTS", f"WHERE eventType IN ({CATEGORY_NAME}, {DOMAIN_NAME})"
            )
        }
        ids: dict[tuple[Any, ...], int] = {}
        rows = self._select(
            f"{columns}, start, end, "
            "coalesce(int64Value, uint64Value, int32Value, uint32Value, doubleValue, floatValue)",
            "NVTX_EVENTS",
            f"WHERE eventType IN ({MARK}, {PUSH_POP}, {START_END})",
        )
        for kind, thread, domain, category, text, text_id, start, end, payload in rows:
            process = thread >> ID_BITS
            name = str(text or self._strings.get(text_id, ""))
            domain_name = names.get((DOMAIN_NAME, process, domain, None), "")
            if kind == MARK:
                if not (domain_name or name).startswith("autonvtx"):
                    continue
                end = start
            elif end is None or end == self._database.stop_time:
                end = None
            elif end <= start:  # what a process left pushed when it exited, with no true time
                continue
            key = (
                domain_name,
                names.get((CATEGORY_NAME, process, domain, category)) or None,
                _CALL_NUMBERS.sub("", name) if " = " in name else name,
                None if payload is None else type(payload).__name__,
                kind == START_END,
            )
            if key not in ids:
                ids[key] = len(self._labels)
                self._labels.append(Label(*key))
            if isinstance(payload, float):
                (payload,) = struct.unpack("q", struct.pack("d", payload))
            times = (start + self._epoch, OPEN if end is None else end + self._epoch)
            yield process & ID_MASK, (*times, payload or 0, NO_STEP, thread & ID_MASK, ids[key])

    def _gpu_operations(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        # Correlation ids are unique only within a process. Of nested calls the outermost is kept.
        calls = {
            (thread >> ID_BITS, correlation): (start + self._epoch, thread)
            for thread, correlation, start in self._select(
                "globalTid, correlationId, start", _CALLS, "WHERE globalTid ORDER BY start DESC"
            )
        }
        autograd_threads = {
            thread
            for thread, name in self._select("globalTid, nameId", "ThreadNames")
            if "autograd" in self._strings.get(name, "")
        }
        kinds = {
            name: kernel_kind(self._strings.get(name, ""))
            for (name,) in self._select("DISTINCT demangledName", _KERNELS)
        }
        for table in (_KERNELS, _GRAPHS, *_MEMORY_TABLES):
            name_column = "demangledName" if table == _KERNELS else "NULL"
            columns = f"start, end, globalPid, correlationId, deviceId, {name_column}"
            rows = self._select(columns, table, "WHERE end >= start AND globalPid")
            for start, end, global_pid, correlation, device, name in rows:
                process = global_pid >> ID_BITS
                launch, thread = calls.get((process, correlation), (NO_LAUNCH, 0))
                kind = MEMORY if table in _MEMORY_TABLES else kinds.get(name, kernel_kind(""))
                times = (start + self._epoch, end + self._epoch, launch)
                origin = (thread & ID_MASK, device, kind, thread in autograd_threads)
                yield process & ID_MASK, (*times, *origin)


def _by_pid(rows: Iterator[tuple[int, tuple[int, ...]]], dtype: np.dtype[Any]) -> dict[int, Array]:
    table = np.fromiter(rows, np.dtype([("pid", "i8"), ("row", dtype)]))
    return {
        pid: table["row"][positions] for pid, positions in positions_by_key(table["pid"]).items()
    }
