"""`python -m benchmarks [NAME...]` prints the table of docs/performance.md."""

import importlib
import os
import sys
import tempfile

NAMES = ("calls", "training_step", "start_up", "growth")

benchmarks = [importlib.import_module(f"benchmarks.{name}") for name in sys.argv[1:] or NAMES]
print("| Measure | Result | Target | Detail |\n|---|---|---|---|")
for benchmark in benchmarks:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for row in benchmark.rows():
            print(row, flush=True)
        os.chdir("/")
