"""A helper process, such as a data loader's worker, goes by its parent's steps and windows."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic_ns
from typing import Any, NamedTuple

from autonvtx.agent.base.identity import Identity
from autonvtx.agent.base.journal import Journal
from autonvtx.agent.probes.sites import Gate, Site
from autonvtx.agent.sinks.sink import Sink
from autonvtx.run_folder import layout
from autonvtx.run_folder.layout import Progress
from autonvtx.run_folder.reader import read_progress

_LOOK_EVERY_NS = 500_000


class Parent(NamedTuple):
    pid: int
    progress_path: Path


class ParentFollower:
    """Before each patched call, copies the step and the gate from the parent's progress file.

    `parent` is given to a forked child. A spawned one finds its own. A process with neither, or
    with steps of its own, stops watching calls at once.
    """

    def __init__(
        self,
        parent: Parent | None,
        gate: Gate,
        sinks: Sequence[Sink],
        identity: Identity,
        journal: Journal,
    ) -> None:
        self._parent, self._gate, self._sinks = parent, gate, sinks
        self._identity, self._journal = identity, journal
        self._is_following = False
        self._next_look = 0
        self._seen = Progress()
        gate.watch(self._before_call)

    def parent_for_child(self) -> Parent | None:
        """Whom a child that is forked now is to follow."""
        if _is_fork_server():  # Its children belong to the process that asked for them.
            return None
        if self._is_following or not self._journal.is_open:
            return self._parent
        return Parent(self._journal.pid, Path(self._journal.stem + layout.PROGRESS_SUFFIX))

    def stop(self) -> None:
        """This process turns out to count steps itself."""
        self._gate.unwatch(self._before_call)
        if self._is_following:
            self._is_following, self._parent, self._identity.follows = False, None, None
            self._identity.refresh()
            for sink in self._sinks:
                sink.follow_step(layout.NO_STEP)
            if self._journal.plan.settings.windows is not None:
                self._gate.set_emitting(False)

    def _before_call(self, site: Site) -> None:
        # Not looked up sooner: multiprocessing tells a child of its parent after start-up.
        parent = self._parent = self._parent or _spawning_parent(self._journal)
        if parent is None:
            self.stop()
        elif (now := monotonic_ns()) >= self._next_look:
            self._is_following, self._next_look = True, now + _LOOK_EVERY_NS
            progress = read_progress(parent.progress_path)
            if progress not in (self._seen, Progress()):
                self._seen, self._identity.follows = progress, parent.pid
                self._identity.refresh()
                for sink in self._sinks:
                    sink.follow_step(progress.current)
                self._gate.set_emitting(progress.emitting)


def _multiprocessing_parent() -> Any:
    process = sys.modules.get("multiprocessing.process")
    return process.parent_process() if process else None


def _is_fork_server() -> bool:
    return (
        "multiprocessing.forkserver" in "".join(sys.orig_argv[-1:])
        and not _multiprocessing_parent()
    )


def _spawning_parent(journal: Journal) -> Parent | None:
    """The parent of a process that multiprocessing spawned, if it is instrumented."""
    if (parent := _multiprocessing_parent()) is None:
        return None
    stem = os.path.join(journal.folder, layout.PROCESSES, f"{journal.host}-{parent.pid}-")
    paths = glob.glob(f"{glob.escape(stem)}*{layout.PROGRESS_SUFFIX}")
    return Parent(parent.pid, Path(paths[0])) if len(paths) == 1 else None
