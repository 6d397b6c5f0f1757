"""A helper process, such as a data loader's worker, goes by its parent's steps and windows."""

from __future__ import annotations

import glob
import os
import sys
from pathlib import Path
from time import monotonic_ns
from typing import NamedTuple

from autonvtx.agent.journal import Journal
from autonvtx.run_folder import layout
from autonvtx.run_folder.layout import Progress
from autonvtx.run_folder.reader import read_progress

_LOOK_EVERY_NS = 500_000


class Leader(NamedTuple):
    pid: int
    progress_path: str


def spawning_leader(journal: Journal) -> Leader | None:
    """The parent of a process that multiprocessing spawned, if it is instrumented."""
    process = sys.modules.get("multiprocessing.process")
    parent = process.parent_process() if process else None
    if parent is None:
        return None
    stem = os.path.join(journal.folder, layout.PROCESSES, f"{journal.host}-{parent.pid}-")
    paths = glob.glob(f"{glob.escape(stem)}*{layout.PROGRESS_SUFFIX}")
    return Leader(parent.pid, paths[0]) if len(paths) == 1 else None


class Follower:
    def __init__(self, leader: Leader) -> None:
        self.leader = leader
        self._path = Path(leader.progress_path)
        self._next_look = 0
        self._seen = Progress()

    def news(self) -> Progress | None:
        """The leader's progress, if it has changed."""
        if (now := monotonic_ns()) < self._next_look:
            return None
        self._next_look = now + _LOOK_EVERY_NS
        progress = read_progress(self._path)
        if progress in (self._seen, Progress()):
            return None
        self._seen = progress
        return progress
