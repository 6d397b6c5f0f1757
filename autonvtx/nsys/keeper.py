"""The program that a detached nsys runs, in place of a process that it cannot be the parent of.

It hands the environment that nsys gave it to that process, which thereby comes under nsys too.
nsys ends when the keeper does.
"""

from __future__ import annotations

import json
import os
import time

from autonvtx.common import locations
from autonvtx.nsys import log

_POLL_SECONDS = 0.2


def command_line(handover: str, pid: int, finish: str, log_path: str | None) -> list[str]:
    """It stays until `pid` ends or `finish` exists, and then until the log shows nsys at rest."""
    arguments = [handover, str(pid), finish, *([log_path] if log_path else [])]
    return [*locations.python_without_agent(__name__), *arguments]


def main(handover: str, pid: str, finish: str, log_path: str | None = None) -> None:
    _hand_over_environment(handover)
    _wait_for_process(pid, finish)
    if log_path:
        with open(log_path, "rb") as file:
            while log.is_writing(file.fileno()):
                time.sleep(_POLL_SECONDS)


def _hand_over_environment(path: str) -> None:
    with open(os.open(f"{path}~", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
        json.dump(dict(os.environ), file)
    os.rename(f"{path}~", path)


def _wait_for_process(pid: str, finish: str) -> None:
    try:
        # Kept open, it cannot come to mean another process with the same pid.
        with open(f"/proc/{pid}/stat", "rb", 0) as stat:
            while not os.path.exists(finish):
                if os.pread(stat.fileno(), 1000, 0).rpartition(b") ")[2].startswith(b"Z"):
                    return
                time.sleep(_POLL_SECONDS)
    except OSError:
        pass
