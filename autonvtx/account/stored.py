"""What a run has really stored of each process: the evidence behind the word "captured"."""

from __future__ import annotations

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from autonvtx.account import wording
from autonvtx.account.processes import Finding, Process
from autonvtx.common.errors import UnreadableError
from autonvtx.plan import OWN_DOMAIN, STEP_RANGE, UNFINISHED_STEP
from autonvtx.run_folder import layout, records
from autonvtx.run_folder.reader import Run, log_at
from autonvtx.run_folder.records import Records

_STEP_IN_TRACE = re.compile(
    rf'"cat":\s*"user_annotation",\s*"name":\s*"{OWN_DOMAIN}: ({STEP_RANGE}|{UNFINISHED_STEP}) '
    rf'(-?\d{{1,18}})"'.encode()
)

INTERRUPTED = "nsys's reports were not looked into, so they may lack steps; `report` will tell"


class Stored:
    """`records` and `profiled` look at each file once, when first asked."""

    def __init__(self, run: Run, has_windows: bool) -> None:
        self._run, self._has_windows = run, has_windows
        self._records: dict[Path, Records | None] = {}
        # By the path of a process's events: each step's start and number.
        self._under_nsys: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        self.has_unreadable_report = False
        self.was_interrupted = False  # The user would not wait, so what nsys has is unknown.

    def records(self, process: Process) -> Records | None:
        """None if the recorder's file is not there."""
        path = process.log.ranges_path
        if path not in self._records:
            try:
                # Without windows a file can have gigabytes, and no line depends on its middle.
                has_windows = self._has_windows and process.log.latest("window")
                self._records[path] = records.look_into(process.log, not has_windows)
            except OSError:
                self._records[path] = None
        return self._records[path]

    def profiled(self, process: Process) -> list[int]:
        """The finished steps in the profiler's reports. For nsys's, call `look_into` first."""
        if process.tool != "torch":
            return [number for _, number in sorted(self._under_nsys[process.log.events_path])]
        paths = (self._run.folder / event["path"] for event in process.log.all("report"))
        return [number for path in paths for number in _steps_in_trace(path)]

    def look_into(self, prefix: str = "", remember: bool = False) -> Iterator[Finding]:
        """Reads nsys's reports whose names begin with `prefix`, and yields their faults.

        With `remember`, as a run ends, it keeps what it found and can be cut short by Ctrl-C.
        """
        # Imported late, as the account of a job without a launcher is made inside that job.
        from autonvtx.nsys import contents, export

        for path in export.report_files(self._run.folder / layout.REPORTS):
            try:
                if not path.name.startswith(prefix):
                    continue
                host, steps, lost_events = contents.contents_of(self._run.folder, path, remember)
            except KeyboardInterrupt:
                if not remember:
                    raise
                self.was_interrupted = True
                yield Finding(INTERRUPTED, failure=True)
                return
            except (UnreadableError, OSError) as error:
                self.has_unreadable_report = True
                yield Finding(f"cannot read {wording.path(path)}: {error}", failure=True)
                continue
            for pid, start_ns, number in steps:
                if log := log_at(self._run, host, pid, start_ns):
                    self._under_nsys[log.events_path].append((start_ns, number))
            for text in lost_events:
                yield Finding(f"nsys warns of lost events in {path.name}: {text}", failure=True)


def _steps_in_trace(path: Path) -> list[int]:
    """Searches the text: parsing a large trace would take minutes and gigabytes."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            is_whole = re.search(rb'("traceName"|\])[^\]{]*\}\s*\Z', text[-5000:])
            found = _STEP_IN_TRACE.findall(text) if is_whole else []
    except (OSError, ValueError):
        return []
    steps = [int(number) for name, number in found if name == STEP_RANGE.encode()]
    for name, number in found:
        if name != STEP_RANGE.encode() and int(number) in steps:
            steps.remove(int(number))
    return steps
