"""Finds the Python that `autonvtx run -- python ...` would start."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from autonvtx.common import variables

_OLDEST = (3, 10)
# With -I, no file in the current folder can stand in for a standard module. Python 2 refuses it.
_PROBE = ("-I", "-S", "-c", "import sys; print(sys.version)")


class Interpreter(NamedTuple):
    path: str
    version: str
    passed_over: list[str]  # those before it on PATH, which autonvtx cannot run in


def job_interpreter() -> Interpreter:
    passed_over: list[str] = []
    for path in filter(None, map(shutil.which, ("python", "python3"))):
        version = re.match(r"(\d+)\.(\d+)\S*", _probe(path))
        if version and (int(version[1]), int(version[2])) >= _OLDEST:
            return Interpreter(path, version[0], passed_over)
        passed_over.append(path)
    return Interpreter(sys.executable, platform.python_version(), passed_over)


def _probe(python: str) -> str:
    try:
        done = subprocess.run(
            [python, *_PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, variables.DISABLE: "1"},
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
