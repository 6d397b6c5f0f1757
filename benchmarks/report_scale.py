"""CPU time and peak memory of `report` and `diff` on large made-up runs, and on a tenth of each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.support import Row, environment
from tests.support.large_runs import STRAGGLER, write_run

MOST_MB, MOST_RATIO = 1000, 12
RANGES = 21_000_000

# Ranges, ranks and layers; and what its report must say.
SHAPES = {
    "21 million ranges in 200,000 steps": ((RANGES, 1, 48), "save"),
    "21 million ranges in 1,000 steps": ((RANGES, 1, 10_000), "save"),
    "21 million ranges in 4 million steps": ((RANGES, 1, 0), "save"),
    "21 million ranges from 10,000 ranks": ((RANGES, 10_000, 8), f"rank {STRAGGLER} spends"),
}
COMMANDS = {
    "report": "report run",
    "report --format html": "report run --format html",
    "report --format json": "report run --format json",
    "diff": "diff run run",
}


def rows(quick):
    if quick:
        return
    for shape, ((ranges, ranks, layers), expected) in SHAPES.items():
        small = _measure_all(ranges // 10, max(1, ranks // 10), layers, expected)
        large = _measure_all(ranges, ranks, layers, expected)
        for name, (seconds, megabytes) in large.items():
            tenth_seconds, tenth_megabytes = small[name]
            yield Row(
                f"`{name}` on {shape}: CPU time, beside a tenth of them",
                *(seconds / tenth_seconds, MOST_RATIO),
                f"{seconds:.1f} s beside {tenth_seconds:.1f}",
            )
            detail = f"a tenth of them: {tenth_megabytes:.0f} MB"
            yield Row("Its peak memory", round(megabytes), MOST_MB, detail, " MB")


def _measure_all(ranges, ranks, layers, expected):
    folder = write_run(Path("run"), ranges, ranks, layers)
    try:
        return {
            name: measure(words.split(), "backward" if name == "diff" else expected)
            for name, words in COMMANDS.items()
        }
    finally:
        shutil.rmtree(folder)


def measure(words, expected):
    """Seconds of CPU and peak megabytes. The output can take gigabytes, so it is not kept."""
    command, is_found, tail = [sys.executable, "-m", "autonvtx", *words], False, b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as child:
        while chunk := child.stdout.read(2**20):
            is_found, tail = is_found or expected.encode() in tail + chunk, chunk[-100:]
        _, status, usage = os.wait4(child.pid, 0)
    if status or not is_found:
        sys.exit(f"these figures are void: {' '.join(words)} failed or did not say {expected!r}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
