"""Time and peak memory of `autonvtx report` on a made-up run of 64 ranks, and on a tenth of it.

Usage: python benchmarks/report_scale.py [--ranges 5000000] [--ranks 64] [--layers 48]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from autonvtx.plan import OWN_DOMAIN, STEP_RANGE, Plan
from autonvtx.report.model import RANGE
from autonvtx.run_folder import layout

MS = 1_000_000
STRAGGLER = 1
PHASES = ("data", "forward", "backward", "optimizer")
TABLE_AT_EXIT = (
    "import pathlib, sys; from autonvtx.report.brief import phase_table; "
    "print(*phase_table(pathlib.Path(sys.argv[1])))"
)


def write_rank(folder: Path, rank: int, steps: int, layers: int) -> int:
    """Steps of four phases, with a range for each layer inside forward and backward."""
    delay = 100 * (rank == STRAGGLER)
    lengths = np.array([5 + delay, 100, 300 - delay, 20]) * MS
    lengths = lengths + np.random.default_rng(rank).integers(0, 2 * MS, (steps, len(PHASES)))
    ends = MS + lengths.cumsum().reshape(lengths.shape)
    starts = ends - lengths
    spans = [(OWN_DOMAIN, None, STEP_RANGE, starts[:, 0], ends[:, -1])]
    for index, phase in enumerate(PHASES):
        spans.append(("torch", phase, phase, starts[:, index], ends[:, index]))
        for layer in range(layers if phase in ("forward", "backward") else 0):
            slot = lengths[:, index] // layers
            start = starts[:, index] + layer * slot
            spans.append(("modules", phase, f"layers.{layer}", start + 1, start + slot - 1))

    events = [
        {"event": "process", "host": f"node{rank // 8}", "pid": 1000 + rank, "wall_ns": 10**18},
        {"event": "identity", "rank": rank},
    ]
    records = np.zeros((len(spans), steps), RANGE)
    records["step"] = records["payload"] = np.arange(1, steps + 1)
    for label, (row, span) in enumerate(zip(records, spans, strict=True), 1):
        domain, category, name, row["start"], row["end"] = span
        row["label"] = label
        fields = {"id": label, "domain": domain, "category": category, "name": name}
        events.append({"event": "label", **fields})
    events.append({"event": "exit"})

    stem = folder / layout.PROCESSES / f"node-{rank}-a"
    lines = (json.dumps({**event, "clock_ns": 0}) + "\n" for event in events)
    stem.with_suffix(layout.EVENTS_SUFFIX).write_text("".join(lines))
    records = records.ravel()
    records[np.argsort(records["end"])].tofile(stem.with_suffix(layout.RANGES_SUFFIX))
    return len(records)


def write_run(folder: Path, ranges: int, ranks: int, layers: int) -> int:
    (folder / layout.PROCESSES).mkdir()
    manifest = {"format": layout.FORMAT_VERSION, "plan": Plan().to_json()}
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    steps = -(-ranges // (ranks * (1 + len(PHASES) + 2 * layers)))
    return sum(write_rank(folder, rank, steps, layers) for rank in range(ranks))


def measure(expected: str, *arguments: str) -> str:
    """A fresh Python's wall time, CPU time and peak memory. Its output must hold `expected`."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - began
    if status or expected not in output:
        sys.exit(f"{' '.join(arguments)} did not print {expected!r}")
    cpu = usage.ru_utime + usage.ru_stime
    return f"{seconds:7.2f} s {cpu:7.2f} s {usage.ru_maxrss / 1024:7.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranges", type=int, default=5_000_000)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--layers", type=int, default=48, help="fewer layers make more steps")
    options = parser.parse_args()
    print(f"{'ranges':>10}  {'output':<14}{'wall':>9} {'CPU':>9} {'memory':>10}")
    for size in (options.ranges // 10, options.ranges):
        with tempfile.TemporaryDirectory() as folder:
            count = write_run(Path(folder), size, options.ranks, options.layers)
            for kind in ("text", "html", "json"):
                command = ("-m", "autonvtx", "report", folder, "--format", kind)
                figures = measure(f"rank {STRAGGLER} spends", *command)
                print(f"{count:>10,}  {kind:<14}{figures}")
            figures = measure("backward", "-c", TABLE_AT_EXIT, folder)
            print(f"{count:>10,}  {'table at exit':<14}{figures}")


if __name__ == "__main__":
    main()
