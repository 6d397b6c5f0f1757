"""The program that a worker's nsys runs. nsys ends when it does. It is run by its path, with -S.

Usage: nsys_keeper.py HANDOVER WORKER_PID FINISH [LOG]
"""

from __future__ import annotations

import json
import os
import re
import sys
import time

_POLL_SECONDS = 0.2
_LAG_SECONDS, _STUCK_SECONDS = 1.0, 300.0


def hand_over_environment(path: str) -> None:
    with open(os.open(f"{path}~", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
        json.dump(dict(os.environ), file)
    os.rename(f"{path}~", path)


def wait_for_worker(pid: str, finish: str) -> None:
    """Or for the driver to ask for the reports, by creating `finish`."""
    try:
        # Kept open, it cannot come to mean another process with the same pid.
        with open(f"/proc/{pid}/stat", "rb", 0) as stat:
            while not os.path.exists(finish):
                if os.pread(stat.fileno(), 1000, 0).rpartition(b") ")[2].startswith(b"Z"):
                    return
                time.sleep(_POLL_SECONDS)
    except OSError:
        pass


def wait_for_reports(log: str) -> None:
    """nsys drops a report that it is still writing in the background when its program ends."""
    while True:
        with open(log, errors="replace") as file:
            text, quiet = file.read(), time.time() - os.fstat(file.fileno()).st_mtime
        written = {*re.findall(r"100%\] (.*\.nsys-rep)", text)}
        is_behind = text.count("Capture range ended") > len(written)
        if quiet > (_STUCK_SECONDS if is_behind else _LAG_SECONDS):
            return
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    hand_over_environment(sys.argv[1])
    wait_for_worker(*sys.argv[2:4])
    if sys.argv[4:]:
        wait_for_reports(sys.argv[4])
