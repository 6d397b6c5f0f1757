"""Patching many functions, and memory over many steps."""

import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.support import (
    Row,
    check_agent_worked,
    environment,
    interleaved,
    job_environment,
    output_of,
)

IMPORT_AND_CALL = """
import importlib, sys, time
import warm
start = time.perf_counter()
for name, function in list(vars(importlib.import_module(sys.argv[1])).items()):
    name.startswith("f") and function(1)
print(time.perf_counter() - start)
"""
# Its argument is the thousands of steps. It prints the peak MB of the first tenth, and of all.
MANY_STEPS = """
import sys
def work(): pass
def step(): work(); work()
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20
peaks = []
for _ in range(1000):
    for _ in range(int(sys.argv[1])): step()
    peaks.append(resident())
print(max(peaks[:100]), max(peaks))
"""


def rows(quick):
    if quick:
        return
    Path("warm.py").write_text("def f(): pass")
    for count in (1_000, 10_000):
        source = "".join(f"def f{n}(a{n}): return a{n}\n" for n in range(count))
        Path(f"many{count}.py").write_text(source)
    Path("many.yaml").write_text("rules: [warm:f, 'many*:*', __main__:work]\nstep: __main__:step")
    on = job_environment("--rules", "many.yaml", "--out", "many")

    def added(module):
        command = (sys.executable, "-c", IMPORT_AND_CALL, module)
        return float(output_of(*command, env=on)) - float(output_of(*command, env=environment()))

    few, many = map(
        statistics.median, interleaved(5, *(partial(added, f"many{n}") for n in (1_000, 10_000)))
    )
    measure = "Patching and first calling 10,000 functions, beside 1,000"
    yield Row(measure, many / few, detail=f"{many:.2f} s beside {few:.2f}; linear is 10x")

    early, late = map(float, output_of(sys.executable, "-c", MANY_STEPS, 1000, env=on).split())
    check_agent_worked("many")
    measure = "Peak memory over a million recorded steps, beside the first 100,000"
    yield Row(measure, late / early, detail=f"{late:.1f} MB beside {early:.1f}")
