"""Starting Python, importing torch, and the launcher's own start."""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.support import (
    REPOSITORY,
    RUN,
    Row,
    environment,
    interleaved,
    job_environment,
    output_of,
    paired_ratio,
    seconds_of,
)


def compare(measure, budget, rounds, program, baseline, ours):
    """`baseline` and `ours` are each an interpreter and its variables."""
    commands = [((python, "-c", program), variables) for python, variables in (baseline, ours)]
    trials = [partial(seconds_of, *command, env=variables) for command, variables in commands]
    before, after = interleaved(rounds, *trials)
    detail = f"{statistics.median(after) * 1e3:.1f} ms beside {statistics.median(before) * 1e3:.1f}"
    return Row(measure, paired_ratio(after, before), budget, detail)


def rows(quick):
    # Empty environments, where our share of a start is largest.
    for name in ("without", "with"):
        output_of(sys.executable, "-m", "venv", "--without-pip", name)
    without, installed = (Path(name, "bin", "python").absolute() for name in ("without", "with"))
    output_of(
        sys.executable, "-m", "pip", "--python", installed, "install", "--no-deps", REPOSITORY
    )
    bare, on = (without, environment()), job_environment()
    measure = "Start of a Python child that matches no rule"
    yield compare(measure, 1.3, 100 if quick else 300, "pass", bare, (installed, on))
    if quick:
        return
    measure = "Start of Python with autonvtx installed and off"
    yield compare(measure, None, 600, "pass", bare, (installed, environment()))
    here = sys.executable
    measure = "`import torch`, all packs on"
    yield compare(measure, None, 30, "import torch", (here, environment()), (here, on))

    def launch():
        start = time.time()
        return float(output_of(*RUN, "--", "date", "+%s.%N")) - start

    seconds = statistics.median(*interleaved(30, launch))
    yield Row("Launcher's start, until the job begins", seconds, unit=" s")
