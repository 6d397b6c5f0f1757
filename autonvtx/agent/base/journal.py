"""This process's files in the run folder. Nothing here raises: a failure costs one warning."""

from __future__ import annotations

import errno
import itertools
import os
import sys
import time
from collections.abc import Callable
from json import dumps
from time import monotonic_ns
from typing import Any

from autonvtx.agent.base import kernel
from autonvtx.common.messages import say
from autonvtx.plan import Plan
from autonvtx.run_folder import claim, files, layout

_MOST_NOTES = 50  # of each kind, and as many failures of it


class Journal:
    """Takes events, notes for the closing account, and the step count.

    No file is created until there is an event that is not `quiet`, so that a process which did
    nothing of interest leaves no trace.
    """

    def __init__(self, plan: Plan, **about_process: object) -> None:
        self.plan = plan
        self.host = os.uname().nodename.replace("/", "_")
        self.pid = os.getpid()
        self._name = f"{self.host}-{self.pid}-{os.urandom(3).hex()}"
        self._broken = False
        self._takes_progress = True  # also after a failure: the account must know how far we got
        self.on_open: Callable[[], None] | None = None
        self._openings = itertools.count()
        self._progress: files.OwnFile | None = None
        self._may_map = True
        self._mapped_progress: memoryview | None = None
        self._said: set[object] = set()
        self._notes: dict[tuple[str, bool], set[str]] = {}
        self._waiting: list[str] = []
        self.event(
            "process",
            quiet=True,
            host=self.host,
            pid=self.pid,
            ppid=os.getppid(),
            script=os.path.basename(sys.argv[0]) if sys.argv else "",
            python=".".join(map(str, sys.version_info[:3])),
            start_ns=kernel.start_ns(),
            wall_ns=time.time_ns(),
            **about_process,
        )

    @property
    def folder(self) -> str:
        return str(self.plan.settings.out)

    @property
    def stem(self) -> str:
        """The path of this process's files, less their suffix."""
        return os.path.join(self.folder, layout.PROCESSES, self._name)

    @property
    def is_open(self) -> bool:
        return self._progress is not None

    @property
    def broken(self) -> bool:
        """Whether writing has stopped, after a failure or `close`."""
        return self._broken

    def close(self) -> None:
        """Writes nothing from now on."""
        self._broken, self._takes_progress = True, False

    def event(self, kind: str, /, quiet: bool = False, **fields: Any) -> None:
        if not self._broken:
            self._waiting.append(dumps({"event": kind, "clock_ns": monotonic_ns(), **fields}))
            if self.is_open or not quiet:
                self.flush()

    def event_once(self, kind: str, /, quiet: bool = False, **fields: Any) -> None:
        key = (kind, *fields.values())
        if key not in self._said:
            self._said.add(key)
            self.event(kind, quiet, **fields)

    def note(self, kind: str, text: str, failure: bool = False) -> None:
        """Something for the closing account."""
        said = self._notes.setdefault((kind, failure), set())
        if text not in said and len(said) < _MOST_NOTES:
            said.add(text)
            self.event("note", kind=kind, text=text, failure=failure)
            if self._broken:
                say(text)

    def error(self, doing: str, error: BaseException) -> None:
        self.note("error", f"internal error while {doing}: {error!r}; the job went on", True)

    def progress(self, packed: bytes) -> None:
        """Overwrites the progress file."""
        if self._mapped_progress and self._takes_progress:
            self._mapped_progress[:] = packed
            return
        if self._progress is None:
            self.flush()
        if self._progress and self._takes_progress:
            try:
                self._progress.write_at(0, packed)
            except OSError as error:
                self._takes_progress = False
                self.give_up(error)
            if self._may_map and self._takes_progress:
                self._map_progress(self._progress, len(packed))

    def after_progress(self, offset: int, packed: bytes) -> None:
        """Writes one of that file's later fields, which seldom change."""
        if self._progress and self._takes_progress:
            try:
                self._progress.write_at(offset, packed)
            except OSError as error:
                self.give_up(error)

    def _map_progress(self, file: files.OwnFile, size: int) -> None:
        """Writing through a mapping spares four system calls a step."""
        self._may_map = False
        try:
            self._mapped_progress = file.map(0, size) if file.is_safe_to_map() else None
        except OSError:
            pass

    def flush(self) -> None:
        if self._broken:
            return
        try:
            if next(self._openings) == 0:
                self._open()
            if self.is_open:  # Otherwise another thread is opening it, and will write these too.
                self._write_waiting()
        except OSError as error:
            self.give_up(error)

    def give_up(self, error: OSError) -> None:
        self._broken = True
        try:
            if self._progress:
                self._progress.write_at(
                    layout.WRITE_ERROR_OFFSET, bytes([error.errno or errno.EIO])
                )
        except OSError:
            pass
        claim.say_unwritable(self.plan, error)

    def _open(self) -> None:
        self.plan = claim.ensure_some_folder(self.plan, sys.orig_argv)
        self._progress = files.OwnFile(self.stem + layout.PROGRESS_SUFFIX)
        if self.on_open:
            self.on_open()

    def _write_waiting(self) -> None:
        lines = []
        try:
            while True:
                lines.append(self._waiting.pop(0) + "\n")
        except IndexError:
            pass
        if lines:
            files.append(self.stem + layout.EVENTS_SUFFIX, "".join(lines).encode())
