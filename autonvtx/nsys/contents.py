"""Which finished steps a report of nsys's really holds."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from autonvtx.nsys import export
from autonvtx.nsys.export import DOMAIN_NAME, ID_BITS, ID_MASK, MARK, PUSH_POP, START_END, Export
from autonvtx.plan import OWN_DOMAIN, STEP_RANGE, UNFINISHED_STEP
from autonvtx.run_folder import layout

# How a step is spelled by a job that has no nvtx package, and so no domains.
_IN_MESSAGE = re.compile(rf"{OWN_DOMAIN}: ({STEP_RANGE}|{UNFINISHED_STEP}) (-?\d{{1,18}})")
_NAME = "coalesce(text, value)"
_WITH_NAMES = "LEFT JOIN StringIds ON id = textId"


class Contents(NamedTuple):
    host: str
    steps: list[tuple[int, int, int]]  # pid, the step's start in Unix nanoseconds, and its number
    lost_events: list[str]  # nsys's own warnings


def contents_of(run_folder: Path, report: Path, remember: bool) -> Contents:
    """An export can take minutes, so the answer is kept in the run folder. Raises as `opened`."""
    memo = run_folder / layout.CONTROL / f"contents-{report.name}-{report.stat().st_size}.json"
    try:
        return Contents(*json.loads(memo.read_bytes()))
    except (OSError, ValueError, TypeError):
        pass
    with export.opened(report) as database:
        contents = Contents(database.host, _finished_steps(database), database.lost_events())
    try:
        if remember:
            memo.write_text(json.dumps(contents))
    except OSError:
        pass
    return contents


def _finished_steps(database: Export) -> list[tuple[int, int, int]]:
    process = f"globalTid >> {ID_BITS} & {ID_MASK}"
    naming = f"{_WITH_NAMES} WHERE eventType = {DOMAIN_NAME} AND {_NAME} = '{OWN_DOMAIN}'"
    own_domains = set(database.select(f"{process}, domainId", "NVTX_EVENTS", naming))
    rows = database.select(
        f"{process}, domainId, {_NAME}, int64Value, start, end",
        "NVTX_EVENTS",
        f"{_WITH_NAMES} WHERE eventType IN ({MARK}, {PUSH_POP}, {START_END}) "
        f"AND {_NAME} LIKE '%{STEP_RANGE}%' ORDER BY start",
    )
    steps: list[tuple[int, int, int]] = []
    latest: dict[int, tuple[int, int, int] | None] = {}  # by pid
    unfinished = set()
    for pid, domain, name, number, start, end in rows:
        if spelled := _IN_MESSAGE.fullmatch(name):
            name, number = spelled[1], int(spelled[2])
        elif (pid, domain) not in own_domains:
            continue
        if name == UNFINISHED_STEP:  # a mark inside the step
            unfinished.add(latest.get(pid))
        elif name == STEP_RANGE:
            latest[pid] = step = pid, start + database.epoch, number
            if end is not None and end != database.stop_time and end > start:
                steps.append(step)
    return [step for step in steps if step not in unfinished]
