"""Starting Python, importing torch, and the launcher's own start."""

import shutil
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
    instructions_in,
    interleaved,
    job_environment,
    output_of,
    paired_ratio,
    seconds_of,
    valgrind,
)


def compare(measure, target, rounds, program, baseline, ours, count=False):
    """`baseline` and `ours` are each an interpreter and its variables."""
    commands = [((python, "-c", program), variables) for python, variables in (baseline, ours)]
    trials = [partial(seconds_of, *command, env=variables) for command, variables in commands]
    before, after = interleaved(rounds, *trials)
    detail = f"{statistics.median(after) * 1e3:.1f} ms beside {statistics.median(before) * 1e3:.1f}"
    if count and shutil.which("valgrind"):
        counts = []
        for command, variables in commands:
            output_of(*valgrind("start.counts"), *command, env=variables)
            counts.append(instructions_in("start.counts"))
        detail += f"; {counts[1] / counts[0]:.3f}x by instructions"
    return Row(measure, paired_ratio(after, before), target, detail)


def rows():
    # Empty environments, where our share of a start is largest.
    for name in ("without", "with"):
        output_of(sys.executable, "-m", "venv", "--without-pip", name)
    without, installed = (Path(name, "bin", "python").absolute() for name in ("without", "with"))
    output_of(
        sys.executable, "-m", "pip", "--python", installed, "install", "--no-deps", REPOSITORY
    )
    bare, on = (without, environment()), job_environment()
    measure = "Start of a Python child that matches no rule"
    yield compare(measure, 1.3, 300, "pass", bare, (installed, on), count=True)
    measure = "Start of Python with autonvtx installed and off"
    yield compare(measure, 1.03, 600, "pass", bare, (installed, environment()), count=True)
    here = sys.executable
    measure = "`import torch`, all packs on"
    yield compare(measure, 1.05, 30, "import torch", (here, environment()), (here, on))

    def launch():
        start = time.time()
        return float(output_of(*RUN, "--", "date", "+%s.%N")) - start

    seconds = statistics.median(*interleaved(30, launch))
    yield Row("Launcher's start, until the job begins", seconds, 0.25, unit=" s")
