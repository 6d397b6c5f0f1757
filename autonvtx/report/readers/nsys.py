"""Nsight Systems reports, through their SQLite export."""

from __future__ import annotations

import re
import sqlite3
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from autonvtx.report.intervals import positions_by_key
from autonvtx.report.model import GPU_OPERATION, MEMORY, NO_LAUNCH, RANGE, Array, Label
from autonvtx.report.readers.captures import OPEN, Capture, UnreadableError, kernel_kind
from autonvtx.run_folder.layout import NO_STEP

_CATEGORY_NAME, _MARK, _PUSH_POP, _START_END, _DOMAIN_NAME = 33, 34, 59, 60, 75
_KNOWN_SCHEMAS = ("2", "3")
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_MEMORY_TABLES = ("CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET")
_CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"

# A global id holds a pid above a thread id, 24 bits each.
_ID_BITS, _ID_MASK = 24, 0xFFFFFF

# emit_nvtx numbers every call, which would make each a range of its own.
_CALL_NUMBERS = re.compile(r", (?:(?:stashed )?seq|op_id) = -?\d+|, input_op_ids = \[.*\]")


def read_report(report: Path, nsys: str | None) -> list[Capture]:
    if nsys is None:
        raise UnreadableError(
            "nsys was not found; put it on PATH, or run `nsys export -t sqlite` where it is "
            "installed and use that file"
        )
    with tempfile.TemporaryDirectory(prefix="autonvtx-") as folder:
        export = Path(folder, "export.sqlite")
        command = [nsys, "export", "-t", "sqlite", "-o", str(export), str(report.absolute())]
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            raise UnreadableError(f"cannot run {nsys}: {error.strerror}") from None
        if result.returncode or not export.exists():
            words = (result.stderr.strip() or result.stdout).decode(errors="replace").split()
            raise UnreadableError(
                f"`nsys export` said: {' '.join(words)[-300:]} "
                "(is the report complete, and this nsys as new as the one that wrote it?)"
            )
        return read_export(export)


def read_export(path: Path) -> list[Capture]:
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            database.text_factory = lambda raw: raw.decode(errors="replace")
            return _Export(database).captures()
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise UnreadableError(f"it is not a whole Nsight Systems export ({error})") from None


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "StringIds" not in self._tables:
            raise ValueError("it has no table StringIds")
        schema = self._setting("META_DATA_EXPORT", "EXPORT_SCHEMA_VERSION_MAJOR")
        if schema and schema not in _KNOWN_SCHEMAS:
            raise UnreadableError(f"its schema, version {schema}, is unknown; upgrade autonvtx")
        self._strings = dict(self._select("id, value", "StringIds"))
        self._epoch = int(self._value("utcEpochNs", "TARGET_INFO_SESSION_START_TIME") or 0)
        self._labels: list[Label] = []

    def captures(self) -> list[Capture]:
        host = self._setting("TARGET_INFO_SYSTEM_ENV", "Hostname")
        ranges = _by_pid(self._ranges(), RANGE)
        gpu = _by_pid(self._gpu_operations(), GPU_OPERATION)
        pids = sorted({*ranges, *gpu})
        rank = self._launched_rank() if len(pids) == 1 else None
        no_ranges, no_gpu = np.empty(0, RANGE), np.empty(0, GPU_OPERATION)
        return [
            Capture(host, pid, self._labels, ranges.get(pid, no_ranges), gpu.get(pid, no_gpu), rank)
            for pid in pids
        ]

    def _select(self, columns: str, table: str, rest: str = "") -> Iterator[Any]:
        """nsys leaves out the tables that would be empty."""
        if table not in self._tables:
            return iter(())
        return self._database.execute(f"SELECT {columns} FROM {table} {rest}")

    def _value(self, column: str, table: str, rest: str = "") -> Any:
        return next(self._select(column, table, rest), (None,))[0]

    def _setting(self, table: str, name: str) -> str:
        return str(self._value("value", table, f"WHERE name = '{name}'") or "")

    def _launched_rank(self) -> int | None:
        """Known where a launcher started one nsys for each rank."""
        variables = self._setting("TARGET_INFO_SYSTEM_ENV", "DeviceEnvironment")
        match = re.search(r"(?:^|;)RANK=(\d{1,9})(?:;|$)", variables)
        return int(match[1]) if match else None

    def _ranges(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        columns = "eventType, globalTid, coalesce(domainId, 0), category, text, textId"
        names = {
            (kind, thread >> _ID_BITS, domain, category if kind == _CATEGORY_NAME else None): str(
                text or self._strings.get(text_id, "")
            )
            for kind, thread, domain, category, text, text_id in self._select(
                columns, "NVTX_EVENTS", f"WHERE eventType IN ({_CATEGORY_NAME}, {_DOMAIN_NAME})"
            )
        }
        # What is open at the end is closed at this time, which is on another clock.
        stop_time = self._value("stopTime", "ANALYSIS_DETAILS")
        ids: dict[tuple[Any, ...], int] = {}
        rows = self._select(
            f"{columns}, start, end, "
            "coalesce(int64Value, uint64Value, int32Value, uint32Value, doubleValue, floatValue)",
            "NVTX_EVENTS",
            f"WHERE eventType IN ({_MARK}, {_PUSH_POP}, {_START_END})",
        )
        for kind, thread, domain, category, text, text_id, start, end, payload in rows:
            process = thread >> _ID_BITS
            name = str(text or self._strings.get(text_id, ""))
            domain_name = names.get((_DOMAIN_NAME, process, domain, None), "")
            if kind == _MARK:
                if not (domain_name or name).startswith("autonvtx"):
                    continue
                end = start
            elif end is None or end == stop_time:
                end = None
            elif end <= start:  # what a process left pushed when it exited, with no true time
                continue
            key = (
                domain_name,
                names.get((_CATEGORY_NAME, process, domain, category)) or None,
                _CALL_NUMBERS.sub("", name) if " = " in name else name,
                None if payload is None else type(payload).__name__,
                kind == _START_END,
            )
            if key not in ids:
                ids[key] = len(self._labels)
                self._labels.append(Label(*key))
            if isinstance(payload, float):
                (payload,) = struct.unpack("q", struct.pack("d", payload))
            times = (start + self._epoch, OPEN if end is None else end + self._epoch)
            yield process & _ID_MASK, (*times, payload or 0, NO_STEP, thread & _ID_MASK, ids[key])

    def _gpu_operations(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        # Correlation ids are unique only within a process. Of nested calls the outermost is kept.
        calls = {
            (thread >> _ID_BITS, correlation): (start + self._epoch, thread)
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
                process = global_pid >> _ID_BITS
                launch, thread = calls.get((process, correlation), (NO_LAUNCH, 0))
                kind = MEMORY if table in _MEMORY_TABLES else kinds.get(name, kernel_kind(""))
                times = (start + self._epoch, end + self._epoch, launch)
                origin = (thread & _ID_MASK, device, kind, thread in autograd_threads)
                yield process & _ID_MASK, (*times, *origin)


def _by_pid(rows: Iterator[tuple[int, tuple[int, ...]]], dtype: np.dtype[Any]) -> dict[int, Array]:
    table = np.fromiter(rows, np.dtype([("pid", "i8"), ("row", dtype)]))
    return {
        pid: table["row"][positions] for pid, positions in positions_by_key(table["pid"]).items()
    }
