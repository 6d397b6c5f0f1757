"""The history's file. Once it is full, the oldest slot that nothing has a hold on is used again."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass
from time import monotonic_ns

from autonvtx.run_folder.files import OwnFile
from autonvtx.run_folder.ring import HEAD

_SMALLEST_SLOT = 5 * mmap.ALLOCATIONGRANULARITY  # whole records and whole pages
_LARGEST_SLOT, _FEWEST_SLOTS = 16 * _SMALLEST_SLOT, 48

START, WINDOW, INCIDENT, SPIKE = "start", "window", "incident", "spike"
# The sixteenths of the ring that each may hold. Of the first two the earliest slots stay, and of
# the others the latest.
_SHARES = {START: 1, WINDOW: 6, INCIDENT: 2, SPIKE: 1}
_EARLIEST_STAY = (START, WINDOW)


@dataclass(eq=False)
class _Slot:
    offset: int
    opened_ns: int


class Ring:
    """Not safe for threads. Every method may raise OSError."""

    def __init__(self, path: str, limit: int) -> None:
        self._file = OwnFile(path)
        self._mapped = self._file.is_safe_to_map()
        self._size = _LARGEST_SLOT
        while self._size > _SMALLEST_SLOT and limit // self._size < _FEWEST_SLOTS:
            self._size //= 2
        self._most = max(limit // self._size, 4)
        self._slots: list[_Slot] = []  # oldest first
        self._held: dict[str, list[_Slot]] = {reason: [] for reason in _SHARES}
        self._holding: dict[str, int] = {}  # until when a new slot is held, for each reason
        self._serial = 0
        # Where mapping is unsafe, the newest slot is in memory and `flush` stores it.
        self._in_memory = bytearray()
        self._stored = 0

    def next_slot(self) -> memoryview:
        """The room for its records."""
        self.flush()
        os.stat(self._file.path)  # Writing to a removed file would go on unnoticed.
        slot = _Slot(self._free_offset(), monotonic_ns())
        self._serial += 1
        empty = HEAD.pack(self._serial, slot.opened_ns, self._size).ljust(self._size, b"\0")
        self._file.write_at(slot.offset, empty)
        self._slots.append(slot)
        for reason, until in self._holding.items():
            if slot.opened_ns < until:
                self._hold(slot, reason)
        if self._mapped:
            return self._file.map(slot.offset, self._size)[HEAD.size :]
        self._in_memory, self._stored = bytearray(empty), HEAD.size
        return memoryview(self._in_memory)[HEAD.size :]

    def flush(self) -> None:
        """Stores the records that are only in memory."""
        news = self._in_memory[self._stored :]
        if length := -(-len(news.rstrip(b"\0")) // HEAD.size) * HEAD.size:
            self._file.write_at(self._slots[-1].offset + self._stored, bytes(news[:length]))
            self._stored += length
            # On a network file system, other hosts see a write only once the file has been closed.
            os.close(os.open(self._file.path, os.O_WRONLY))

    def hold(self, reason: str, since_ns: int, until_ns: int) -> None:
        """Keeps the ranges of that span, which may reach into the future."""
        ends = [*(slot.opened_ns for slot in self._slots[1:]), 2**63]
        for slot, end in zip(self._slots, ends, strict=False):
            if end > since_ns:
                self._hold(slot, reason)
        self._holding[reason] = until_ns

    def _hold(self, slot: _Slot, reason: str) -> None:
        held, most = self._held[reason], self._most * _SHARES[reason] // 16
        if slot not in held and (len(held) < most or reason not in _EARLIEST_STAY):
            held.append(slot)
            del held[: max(len(held) - most, 0)]

    def _free_offset(self) -> int:
        if len(self._slots) < self._most:
            return len(self._slots) * self._size
        held = {slot for slots in self._held.values() for slot in slots}
        oldest = next(slot for slot in self._slots if slot not in held)
        self._slots.remove(oldest)
        return oldest.offset
