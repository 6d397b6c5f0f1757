"""Under `--watch`, a `.ranges` file is a ring of equal slots, and each is used again in turn.

A slot's first record is its head. That has no label, so it is passed over like an unused record.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import NamedTuple

from autonvtx.run_folder.layout import RANGE
from autonvtx.run_folder.reader import ProcessLog


class Head(NamedTuple):
    serial: int  # from 1, in the order of writing
    opened_ns: int  # The slot has all ranges that ended from then until the next serial's time.
    size: int  # of every slot, in bytes


HEAD = struct.Struct(f"<qqq{RANGE.size - 24}x")


def read_heads(path: Path) -> dict[int, Head]:
    """By each slot's offset, oldest first. Raises OSError."""
    heads = {}
    with open(path, "rb", buffering=0) as file:
        first, length = _head_at(file.fileno(), 0), file.seek(0, 2)
        is_sound = first.size >= 2 * RANGE.size and first.size % RANGE.size == 0
        for offset in range(0, length, first.size) if is_sound else ():
            head = _head_at(file.fileno(), offset)
            if head.serial > 0 and head.size == first.size:
                heads[offset] = head
    return dict(sorted(heads.items(), key=lambda item: item[1]))


def is_overwritten(log: ProcessLog) -> bool:
    try:
        heads = read_heads(log.ranges_path) if log.has_ring else {}
    except OSError:
        return False
    return any(head.serial > len(heads) for head in heads.values())


def _head_at(descriptor: int, offset: int) -> Head:
    return Head(*HEAD.unpack(os.pread(descriptor, HEAD.size, offset).ljust(HEAD.size, b"\0")))
