"""Each range's own time: the moments at which it is the innermost one on its thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from autonvtx.report.intervals import add_up, innermost, pieces, positions_by_key
from autonvtx.report.model import Array, Label

# Steps or columns, and a time in each. One may occur several times.
Cells = tuple[Array, Array]


def own_stretches(ranges: Array, *cuts: Array) -> Iterator[tuple[int, Array, Array, Array]]:
    """For each thread, stretches that cross no cut: their starts, lengths and innermost ranges."""
    for thread, positions in positions_by_key(ranges["thread"]).items():
        start, end = ranges["start"][positions], ranges["end"][positions]
        times, lengths = pieces(start, end, *cuts)
        times, lengths = times[lengths > 0], lengths[lengths > 0]
        owner = innermost(start, end, times)
        owned = owner >= 0
        yield thread, times[owned], lengths[owned], positions[owner[owned]]


@dataclass(frozen=True, eq=False)
class OwnByStep(Mapping[Label, Array]):
    """For each range, its own host time in each step and the gap before it: the mean over ranks.

    Only the steps that a range occurs in are stored, so a row is made on each request. In a long
    run, keep few rows at a time.
    """

    cells: dict[Label, list[Cells]]
    ranks: Array  # how many took each step

    def __getitem__(self, label: Label) -> Array:
        columns, times = map(np.concatenate, zip(*self.cells[label], strict=True))
        row = add_up(columns, times, len(self.ranks))
        row /= self.ranks
        return row

    def __contains__(self, label: object) -> bool:
        return label in self.cells

    def __iter__(self) -> Iterator[Label]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)
