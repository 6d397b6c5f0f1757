"""The windows that `autonvtx capture` has asked a running job for, one a line."""

from __future__ import annotations

import os
import re

from autonvtx.plan import Window
from autonvtx.run_folder import layout

# A process that begins a step has read the file within this time.
POLL_SECONDS = 0.25
POLL_NS = int(POLL_SECONDS * 1e9)


def path_in(folder: str) -> str:
    return os.path.join(folder, layout.CONTROL, "requests")


def create(folder: str) -> None:
    """It is there from the start, because a network file system remembers that a file was not."""
    os.close(os.open(path_in(folder), os.O_CREAT | os.O_RDONLY, 0o644))


def add(folder: str, window: Window) -> None:
    with open(path_in(folder), "ab") as file:
        file.write(f"{window}{' sample' * window.sample}\n".encode())


def read(folder: str) -> list[Window]:
    try:
        with open(path_in(folder), "rb", buffering=0) as file:
            content = file.read()
    except OSError:
        return []
    if not content:  # As in most jobs, which then need not compile the pattern.
        return []
    lines = re.findall(rb"^(\+?)(\d{1,18})(?:-(\d{1,18}))?( sample)?\n", content, re.MULTILINE)
    return [
        Window(int(first), int(last or first), bool(plus), bool(sample))
        for plus, first, last, sample in lines
    ]
