"""Names the reports of an nsys that autonvtx started by their host and steps.

nsys numbers its reports in the order of its captures. The agent's `capture` events say which steps
each of those holds.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

from autonvtx.plan import Plan
from autonvtx.run_folder import layout, owners
from autonvtx.run_folder.reader import Event, read_process

# Set for the job to the name of nsys's output, and repeated in its `capture` events.
OUTPUT_VARIABLE = "PYTHON_AUTONVTX_NSYS_OUTPUT"
_REPORT_SUFFIXES = (".nsys-rep", ".qdstrm")


def output_path(plan: Plan) -> str:
    """Where this process's nsys writes, with no suffix. No other process has the same."""
    name = f"{owners.host().partition('.')[0]}-{os.getpid()}-{os.urandom(2).hex()}"
    return os.path.join(str(plan.settings.out), layout.REPORTS, name)


def expected_count(plan: Plan, output: str, trigger: str) -> int:
    if plan.settings.windows is None or trigger == "none":
        return 1
    return len(_captures(plan, output, None))


def name_reports(plan: Plan, output: str, trigger: str) -> list[Path]:
    """Renames what nsys has written, exports too, to such as `node7-steps-10-12.nsys-rep`."""
    captures = _captures(plan, output, trigger)
    by_number: dict[int, dict[Path, str]] = defaultdict(dict)
    for path in map(Path, glob.glob(f"{glob.escape(output)}.*")):
        match = re.fullmatch(r"(?:\.(\d+))?(\..+)", path.name[len(os.path.basename(output)) :])
        if match:
            by_number[int(match[1] or 1)][path] = match[2]
    reports = []
    for number, files in sorted(by_number.items()):
        stem = free_stem(Path(output).parent, report_name(captures.get(number, [])))
        for path, suffix in files.items():
            try:
                path = path.rename(f"{stem}{suffix}")
            except OSError:
                pass
            if suffix in _REPORT_SUFFIXES:
                reports.append(path)
    return reports


def report_name(events: list[Event]) -> str:
    steps = [e["step"] for e in events if isinstance(e.get("step"), int)]
    name = owners.host().partition(".")[0]
    if steps:
        first, last = min(steps), max(steps)
        name += f"-step-{first}" if first == last else f"-steps-{first}-{last}"
    for title in sorted({str(event["title"]) for event in events if event.get("title")})[:1]:
        name += "-" + re.sub(r"[^\w-]+", "_", title)[:80]
    return name


def free_stem(reports: Path, name: str) -> Path:
    """A path with no suffix that no other process of the run, on any host, is given."""
    for copy in itertools.count(1):
        stem = reports / (name if copy == 1 else f"{name}_{copy}")
        try:
            (reports.parent / layout.CONTROL / f"name-{stem.name}").touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError:
            if glob.glob(f"{glob.escape(str(stem))}.*"):
                continue
        return stem
    raise AssertionError


def _captures(plan: Plan, output: str, trigger: str | None) -> dict[int, list[Event]]:
    captures = defaultdict(list)
    folder = Path(str(plan.settings.out), layout.PROCESSES)
    for path in folder.glob(f"*{layout.EVENTS_SUFFIX}"):
        for event in read_process(path).all("capture"):
            if event.get("output") == os.path.basename(output):
                captures[event.get("number", 0)].append(event)
    return captures
