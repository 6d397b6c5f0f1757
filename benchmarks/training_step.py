"""A small transformer's step: by the clock, with tools switched on and off, and by instructions."""

import functools
import json
import shutil
import statistics
import sys
from pathlib import Path

from autonvtx.agent.windows.captures import LONGEST_COAST_NS
from autonvtx.run_folder.requests import POLL_SECONDS
from benchmarks.support import (
    JOBS,
    Row,
    check_agent_worked,
    environment,
    instructions_in,
    job_environment,
    nsys_profile,
    output_of,
    paired_ratio,
    pure_python,
    valgrind,
)

PROCESSES, COUNTED_STEPS, CHORE_ROUNDS = 10, 2, 700
# Whether malloc gives memory back between steps is luck of the layout, and worth several percent.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
PRESET = "--pytorch=functions-trace"


def timed(prefix, variables, rounds, tools):
    """The seconds of each step, for each of `tools`, in one process.

    Two processes that run the same code differ by a percent, which is more than is measured here.
    """
    job = [sys.executable, JOBS / "time_steps.py", rounds, "seconds.json", *tools]
    output_of(*prefix, *job, env=variables | STEADY)
    return json.loads(Path("seconds.json").read_text())


def share_of_chores(prefix, variables):
    """What they add to a ratio. They are too rare for a median to see them."""
    periods = {"autonvtx:look": POLL_SECONDS, "autonvtx:end": LONGEST_COAST_NS / 1e9}
    usual, *others = timed(prefix, variables, CHORE_ROUNDS, ["autonvtx", *periods])
    costs = [(paired_ratio(each, usual) - 1) * statistics.median(usual) for each in others]
    return sum(max(cost, 0) / period for cost, period in zip(costs, periods.values(), strict=True))


def counted(prefix, variables):
    counter = valgrind("step.counts", "--instr-atstart=no")
    job = [sys.executable, JOBS / "count_steps.py", COUNTED_STEPS]
    output_of(*prefix, *counter, *job, env=variables | STEADY | {"PYTHONHASHSEED": "0"})
    return instructions_in("step.counts")


@functools.cache
def counted_without_us(*prefix):
    return counted(prefix, environment())


def clock_row(measure, runs, at, target=None, chores=0):
    ratios = [paired_ratio(run[at], run[0]) + chores for run in runs]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    step = statistics.median(seconds for run in runs for seconds in run[0])
    detail = f"standard error {error:.4f}; {chores:.4f} is for chores; {step * 1e3:.0f} ms a step"
    return Row(f"{measure}, by the clock", statistics.mean(ratios), target, detail)


def compare(measure, target, flags, rounds, beside="nothing", control=False, **variables):
    ours, theirs = [], []
    if beside == "nsys":
        ours, theirs = nsys_profile("report"), nsys_profile("report", PRESET)
    variables = job_environment(*flags, "--out", "run", **variables)
    tools = [beside, "autonvtx", *[beside] * control]
    runs = [timed(theirs, variables, rounds, tools) for _ in range(PROCESSES)]
    yield clock_row(measure, runs, 1, target, share_of_chores(theirs, variables))
    if control:
        yield clock_row("Control: its baseline beside itself", runs, 2)
    if shutil.which("valgrind"):
        count, base = counted(ours, variables), counted_without_us(*theirs)
        detail = f"{(count - base) / COUNTED_STEPS / 1e3:+.0f} thousand a step"
        yield Row(f"{measure}, by instructions", count / base, target, detail)
    check_agent_worked("run")
    shutil.rmtree("run")


def rows():
    yield from compare("Step outside a window", 1.005, ["--steps", "1000000"], 700, control=True)
    yield from compare("Step while recording", 1.02, [], 200)
    measure = f"Step with `--modules` under nsys, beside `{PRESET}`"
    yield from compare(measure, 1.0, ["--modules"], 900, "nsys")
    yield from compare("The same in pure Python", 1.0, ["--modules"], 300, "nsys", **pure_python())
