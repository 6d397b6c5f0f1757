"""Copies a node's records and reports into the driver's run folder."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from autonvtx.agent.frameworks.ray import courier
from autonvtx.agent.frameworks.ray.errands import Trip
from autonvtx.agent.journal import Journal
from autonvtx.messages import say
from autonvtx.run_folder import layout, report_names
from autonvtx.run_folder.reader import ProcessLog, read_process
from autonvtx.run_folder.spans import spans_of

_BATCH_BYTES = 16 * 2**20
_SETTLED_SECONDS = 2.0  # A younger report may still be growing.
_QUIET_SECONDS = 10.0
_EXPORT_SECONDS = 1800.0
_NSYS_FILE = re.compile(r"(?:\.(\d+))?(\..+)")
_REPORT_SUFFIXES = (".nsys-rep", ".qdstrm")

Listing = Mapping[str, tuple[int, float]]


class Fetcher:
    """`spool` is the workers' run folder, which has the same path on every node."""

    def __init__(self, spool: str, journal: Journal) -> None:
        self._spool, self._journal = spool, journal
        self._home = Path(journal.folder)
        self._stems: dict[tuple[str, int], Path] = {}  # by nsys's output and capture number
        self._sizes: dict[str, int] = {}  # of the reports that are here
        self._said_waiting = False
        self.owing: set[str] = set()  # nodes whose nsys has yet to write a report

    def trip(self, node: str, is_last: bool) -> Trip:
        began = time.monotonic()
        while is_last and not (yield "finish", self._spool, _QUIET_SECONDS):
            if time.monotonic() - began > _EXPORT_SECONDS:
                raise TimeoutError("nsys is still writing its reports")
            if not self._said_waiting:
                self._said_waiting = True
                say("waiting for nsys on the workers' nodes to write its reports")
        listing: Listing = yield "look", self._spool
        records = {name: self._home / name for name in listing if _is_in(layout.PROCESSES, name)}
        yield from self._copy(node, records, listing)

        reports = {name: self._home / name for name in listing if _is_in(layout.REPORTS, name)}
        logs = [read_process(p) for p in records.values() if p.suffix == layout.EVENTS_SUFFIX]
        short = [log for log in logs if log.latest("nsys") and not self._name(log, reports)]
        due = {
            name: path
            for name, path in reports.items()
            if self._sizes.get(name) != listing[name][0]
            and (is_last or listing[name][1] > _SETTLED_SECONDS)
        }
        yield from self._copy(node, due, listing)
        self._sizes.update({name: listing[name][0] for name in due})
        is_owing = short or any(name not in self._sizes for name in reports)
        (self.owing.add if is_owing else self.owing.discard)(node)
        for log in short if is_last else ():
            output = os.path.join(self._spool, layout.CONTROL, log.latest("nsys")["output"])
            cause = yield "last_words", output + courier.LOG
            self._journal.note("nsys", f"a report of {describe(log)} is missing: {cause}", True)

    def _name(self, log: ProcessLog, reports: dict[str, Path]) -> bool:
        """Gives the reports of this worker's nsys their names. Returns whether all are there."""
        output = log.latest("nsys")["output"]
        start = os.path.join(layout.REPORTS, output)
        names = _report_names(log, whole_run=self._journal.plan.settings.windows is None)
        found = set()
        for name in [name for name in reports if name.startswith(start)]:
            if match := _NSYS_FILE.fullmatch(name[len(start) :]):
                number = int(match[1] or 1)
                if not names and not log.latest("identity").get("selected", True):
                    del reports[name]  # Its rank was not known when it started.
                    continue
                if (output, number) not in self._stems:
                    wanted = names.get(number) or _who(log)
                    stem = report_names.free_stem(self._home / layout.REPORTS, wanted)
                    self._stems[output, number] = stem
                reports[name] = Path(f"{self._stems[output, number]}{match[2]}")
                if match[2] in _REPORT_SUFFIXES:
                    found.add(number)
        return found >= names.keys()

    def _copy(
        self, node: str, wanted: Mapping[str, Path], listing: Listing
    ) -> Generator[tuple[Any, ...], Any, None]:
        """Each file appears whole, as `autonvtx report` may be reading the folder."""
        drafts = {
            name: self._home / layout.CONTROL / f"{node[:8]}-{at}" for at, name in enumerate(wanted)
        }
        for batch in _batches({name: listing[name][0] for name in wanted}):
            contents = yield "read", self._spool, batch
            for (name, offset, size), content in zip(batch, contents, strict=True):
                with open(drafts[name], "ab" if offset else "wb") as file:
                    file.write(content)
                if offset + size == listing[name][0]:
                    os.replace(drafts[name], wanted[name])


def describe(log: ProcessLog) -> str:
    identity = log.latest("identity")
    return in_words(identity.get("role"), identity.get("rank"))


def in_words(role: str | None, rank: int | None) -> str:
    return (role or "a task worker") + ("" if rank is None else f" rank {rank}")


def _is_in(folder: str, name: str) -> bool:
    return os.path.dirname(name) == folder


def _batches(sizes: Mapping[str, int]) -> Iterator[list[tuple[str, int, int]]]:
    """Lists of name, offset and size."""
    batch, room = list[tuple[str, int, int]](), _BATCH_BYTES
    for name, whole in sizes.items():
        for offset in range(0, whole or 1, _BATCH_BYTES):
            size = min(whole - offset, _BATCH_BYTES)
            if size > room:
                yield batch
                batch, room = [], _BATCH_BYTES
            batch.append((name, offset, size))
            room -= size
    if batch:
        yield batch


def _report_names(log: ProcessLog, whole_run: bool) -> dict[int, str]:
    """By the numbers that nsys gives its captures, such as `critic-rank3-steps-10-12`."""
    trigger, spans = log.latest("nsys")["trigger"], spans_of(log)
    if whole_run or trigger == "none":
        return {1: _who(log)} if log.all("fired") or log.all("source") else {}
    names = {}
    for event in log.all("capture"):
        if event["trigger"] == trigger:
            first, title = event["step"], event["title"]
            begun = [span for span in spans if span.opened_ns <= event["clock_ns"]]
            last = (begun[-1].last if begun and not title else None) or first
            steps = f"step-{first}" if first == last else f"steps-{first}-{last}"
            names[event["number"]] = "-".join(filter(None, (_who(log), steps, _safe(title))))
    return names


def _who(log: ProcessLog) -> str:
    role, rank = map(log.latest("identity").get, ("role", "rank"))
    return (_safe(role) or "task") + ("" if rank is None else f"-rank{rank}")


def _safe(text: str | None) -> str:
    return re.sub(r"[^\w+-]+", "_", text or "", flags=re.ASCII)[:60]
