"""Reads a run folder, also while it is being written or after its job was killed."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autonvtx.common.errors import UsageError
from autonvtx.run_folder import layout
from autonvtx.run_folder.layout import Progress

Event = dict[str, Any]


@dataclass(frozen=True)
class ProcessLog:
    events_path: Path
    events: tuple[Event, ...]
    progress: Progress

    @property
    def ranges_path(self) -> Path:
        return self.events_path.with_suffix(layout.RANGES_SUFFIX)

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def latest(self, kind: str) -> Event:
        """The last event of this kind, or an empty one."""
        return next((event for event in reversed(self.events) if event["event"] == kind), {})


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: dict[str, Any]
    processes: tuple[ProcessLog, ...]


def read_run(folder: Path) -> Run:
    manifest, logs = read_manifest(folder), read_processes(folder)
    return Run(folder, manifest, tuple(log for log in logs if log.latest("process")))


def read_processes(folder: Path) -> list[ProcessLog]:
    paths = (folder / layout.PROCESSES).glob(f"*{layout.EVENTS_SUFFIX}")
    return [read_process(path) for path in sorted(paths)]


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / layout.MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {layout.MANIFEST}" if folder.exists() else "it does not exist"
        raise UsageError(f"{folder} is not a run folder: {cause}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{folder} is not a run folder: autonvtx did not write {path.name}")
    if version > layout.FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format {version} and this autonvtx reads up to "
            f"{layout.FORMAT_VERSION}; upgrade autonvtx"
        )
    return dict(manifest)


def read_process(events_path: Path) -> ProcessLog:
    events = []
    for line in _content(events_path).splitlines():
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and isinstance(event.get("event"), str):
            events.append(event)
    progress = read_progress(events_path.with_suffix(layout.PROGRESS_SUFFIX))
    return ProcessLog(events_path, tuple(events), progress)


def read_progress(path: Path) -> Progress:
    content = _content(path)
    if len(content) < layout.PROGRESS.size:
        return Progress()
    return Progress(*layout.PROGRESS.unpack_from(content))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
