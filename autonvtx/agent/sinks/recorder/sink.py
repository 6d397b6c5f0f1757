"""The recorder's sink: gives each range its label and step, and grows the file of records."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
from collections import deque
from dataclasses import replace
from time import monotonic_ns
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.sinks.recorder.cursor import RECORDS, fastest_cursor
from autonvtx.agent.sinks.sink import STEP, BeginEnd, Label, Sink
from autonvtx.plan import UNFINISHED_STEP
from autonvtx.run_folder import layout
from autonvtx.run_folder.files import OwnFile
from autonvtx.run_folder.layout import NO_STEP, RANGE

# A chunk is whole records and whole pages. Small ones first, for the many short-lived children.
_FIRST_CHUNK = 5 * mmap.ALLOCATIONGRANULARITY
_LARGEST_CHUNK = 64 * _FIRST_CHUNK
_REMEMBERED_STEP_BOUNDARIES = 1024


class Recorder(Sink):
    """Writes one record as each range ends. A range's token is its start time."""

    can_drop = True

    def __init__(self, journal: Journal, is_backup: bool = False) -> None:
        """A backup's limit is no loss by itself: the account tells if those ranges were needed."""
        self._journal, self._is_backup = journal, is_backup
        self._limit_mb = journal.plan.settings.record_limit_mb
        self._last_kept: int | None = None  # the last finished step in the file
        self._ids = itertools.count(1)
        self._prepared: dict[Label, BeginEnd] = {}
        self._cursor = fastest_cursor()()
        self._lock = threading.RLock()  # A signal handler may end a range while we hold it.
        self._file: OwnFile | None = None
        self._mapped = False
        self._size = 0
        self._stopped = False
        self._following = self._writing = False
        self._unplaced: deque[bytes] = deque()  # one record, and collections that interrupt it
        # The start time and number of recent steps, and of the gaps between them, for `_step_at`.
        self._boundaries: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_STEP_BOUNDARIES)
        self._step_labels: dict[bool, int] = {}

    def prepare(self, label: Label) -> BeginEnd:
        known = self._prepared.get(label)
        return known or self._prepared.setdefault(label, self._calls(label, self._register(label)))

    def _calls(self, label: Label, label_id: int) -> BeginEnd:
        cursor, pack, is_gc = self._cursor, RECORDS[label.payload].pack, label.category == "gc"

        def end(start: int, *payload: float) -> None:
            now, step = monotonic_ns(), self._step_at(start)
            self._write(pack(start, now, *payload, step, cursor.thread_id(), label_id), is_gc)

        if label.payload:
            return lambda payload: (monotonic_ns(), payload), lambda token: end(*token)
        return monotonic_ns, cursor.ender(label_id, end)

    def begin_step(self, number: int) -> None:
        self._following = False
        self._enter_step(number)

    def end_step(self, number: int, finished: bool) -> None:
        start = self._cursor.step_start
        self._enter_step(NO_STEP)
        if finished not in self._step_labels:
            label = STEP if finished else replace(STEP, name=UNFINISHED_STEP)
            self._step_labels[finished] = self._register(label)
        label_id = self._step_labels[finished]
        end, thread = self._cursor.step_start, self._cursor.thread_id()
        if self._journal.broken:  # Its labels and windows can no longer be stored.
            self.abandon()
        self._write(RANGE.pack(start, end, number, number, thread, label_id))
        if finished and not self._stopped:
            self._last_kept = number

    def follow_step(self, number: int) -> None:
        if self._following or number != NO_STEP:
            self._following = number != NO_STEP
            self._enter_step(number)

    def abandon(self) -> None:
        self._stopped = True
        self._cursor.move_to(memoryview(bytearray()))

    def _enter_step(self, number: int) -> None:
        cursor = self._cursor
        self._boundaries.append((cursor.step_start, cursor.step))
        cursor.step_start, cursor.step = monotonic_ns(), number

    def _step_at(self, moment: int) -> int:
        """The step in which a range began. One around `optimizer.step()` ends in the next."""
        if moment >= self._cursor.step_start:
            return self._cursor.step
        for back in range(1, len(self._boundaries) + 1):
            start, step = self._boundaries[-back]
            if start <= moment:
                return step
        return NO_STEP

    def _register(self, label: Label) -> int:
        label_id = next(self._ids)
        fields: dict[str, Any] = {**vars(label), "id": label_id}
        del fields["color"]
        self._journal.event("label", **fields)
        return label_id

    def _write(self, record: bytes, is_gc: bool = False) -> None:
        if self._cursor.put(record) or self._stopped:
            return
        with self._lock:
            if self._writing:  # A rule on os.stat, say, has timed one of our own calls.
                if is_gc:
                    self._unplaced.append(record)
                return
            self._writing = True
            try:
                self._unplaced.append(record)
                while self._unplaced and not self._stopped:
                    if self._place(self._unplaced[0]):
                        self._unplaced.popleft()
            except OSError as error:
                self._stopped = True
                self._journal.give_up(error)
            finally:
                self._writing = False

    def _place(self, record: bytes) -> bool:
        """Writes the record, or else maps a new chunk or stops. Returns whether it was written.

        On a file system that is not safe to map, each record is written to the file directly.
        """
        if self._cursor.put(record):
            return True
        if self._journal.broken:
            self._stopped = True
            return False
        if self._file is None:
            self._file = OwnFile(self._journal.stem + layout.RANGES_SUFFIX)
            self._mapped = self._file.is_safe_to_map()
        wanted = min(max(self._size, _FIRST_CHUNK), _LARGEST_CHUNK) if self._mapped else len(record)
        room = self._limit_mb * 2**20 - self._size
        size = min(wanted, room - room % (_FIRST_CHUNK if self._mapped else len(record)))
        offset, self._size = self._size, self._size + size
        if size == 0:
            self._stop_at_limit()
        elif self._mapped:
            self._map(self._file, offset, size)
        else:
            self._file.write_at(offset, record)
            return True
        return False

    def _map(self, file: OwnFile, offset: int, size: int) -> None:
        os.stat(file.path)  # Writing to a removed file would go on unnoticed.
        self._cursor.move_to(file.map(offset, size))

    def _stop_at_limit(self) -> None:
        self._stopped = True
        after = "" if self._last_kept is None else f" after step {self._last_kept}"
        text = (
            f"the recorder reached its limit of {self._limit_mb} MB for a process{after} and "
            "dropped later ranges; choose fewer with --steps, or raise AUTONVTX_RECORD_LIMIT_MB"
        )
        self._journal.note("limit", text, failure=not self._is_backup)
