"""Names the reports of an nsys that autonvtx started by their host and steps.

nsys numbers its reports in the order of its captures. The agent's `capture` events say which steps
each of those holds.
"""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from autonvtx.plan import Plan
from autonvtx.run_folder import layout, report_names
from autonvtx.run_folder.reader import read_process
from autonvtx.run_folder.spans import spans_of

_REPORT_SUFFIXES = (".nsys-rep", ".qdstrm")


@dataclass
class Contents:
    steps: list[int] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)


def output_path(plan: Plan) -> str:
    """Where a new nsys is to write, with no suffix. Set `NSYS_OUTPUT_VARIABLE` to its name."""
    name = f"{report_names.short_host()}-{os.getpid()}-{os.urandom(2).hex()}"
    return os.path.join(str(plan.settings.out), layout.REPORTS, name)


def captures_of(plan: Plan, output: str) -> dict[str, dict[int, Contents]]:
    """By trigger and then by number, what the job asked the nsys with this `output` to capture."""
    captures: dict[str, dict[int, Contents]] = defaultdict(lambda: defaultdict(Contents))
    folder = Path(str(plan.settings.out), layout.PROCESSES)
    for log in map(read_process, folder.glob(f"*{layout.EVENTS_SUFFIX}")):
        spans = spans_of(log)
        for event in log.all("capture"):
            if event.get("output") != os.path.basename(output):
                continue
            contents = captures[event["trigger"]][event["number"]]
            contents.steps.append(event["step"])
            begun = [span for span in spans if span.opened_ns <= event["clock_ns"]]
            if event["title"] is not None:
                contents.titles.append(event["title"])
            elif begun and begun[-1].last is not None:
                contents.steps.append(begun[-1].last)
    return captures


def name_reports(output: str, captures: dict[int, Contents]) -> list[Path]:
    """Renames what nsys has written, exports too, to such as `node7-steps-10-12.nsys-rep`."""
    by_number: dict[int, dict[Path, str]] = defaultdict(dict)
    for path in map(Path, glob.glob(f"{glob.escape(output)}.*")):
        match = re.fullmatch(r"(?:\.(\d+))?(\..+)", path.name[len(os.path.basename(output)) :])
        if match:
            by_number[int(match[1] or 1)][path] = match[2]
    reports = []
    for number, files in sorted(by_number.items()):
        contents = captures.get(number, Contents())
        name = report_names.report_name(contents.steps, contents.titles[:1])
        stem = report_names.free_stem(Path(output).parent, name)
        for path, suffix in files.items():
            try:
                path = path.rename(f"{stem}{suffix}")
            except OSError:
                pass
            if suffix in _REPORT_SUFFIXES:
                reports.append(path)
    return reports
