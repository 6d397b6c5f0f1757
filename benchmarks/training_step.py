"""A small transformer's step: by the clock, with the jobs taking turns, and by instructions."""

import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import sys

from benchmarks.support import (
    JOBS,
    Row,
    environment,
    instructions_in,
    interleaved,
    job_environment,
    nsys_profile,
    output_of,
    paired_ratio,
    valgrind,
)

# Two processes that run the same code differ by a percent or so, hence several of each.
PROCESSES, ROUNDS, COUNTED_STEPS = 5, 150, 2
# Whether malloc gives memory back between steps is luck of the layout, and worth several percent.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@contextlib.contextmanager
def trainer(prefix, variables):
    """Gives a function that runs steps and returns their seconds, and the trainer's pid."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name := f"trainer-{os.urandom(4).hex()}")
        listener.listen()
        listener.settimeout(600)
        command = [*map(str, prefix), sys.executable, JOBS / "serve_steps.py", name]
        with (
            subprocess.Popen(command, env=variables | STEADY, stdout=subprocess.DEVNULL),
            listener.accept()[0] as connection,
            connection.makefile() as answers,
        ):

            def steps(count=1):
                connection.sendall(b"%d\n" % count)
                return float(answers.readline())

            pid = int(answers.readline())
            steps(3)
            yield steps, pid


def timed(*variants):
    """Each variant's step times, paired with the others'."""
    results = [[] for _ in variants]
    for _ in range(PROCESSES):
        with contextlib.ExitStack() as stack:
            jobs = [stack.enter_context(trainer(*variant))[0] for variant in variants]
            for values, more in zip(results, interleaved(ROUNDS, *jobs), strict=True):
                values += more
    return results


def counted(prefix, variables):
    prefix = [*prefix, *valgrind("step.counts", "--instr-atstart=no")]
    with trainer(prefix, {**variables, "PYTHONHASHSEED": "0"}) as (steps, pid):
        output_of("callgrind_control", "--instr=on", pid)
        steps(COUNTED_STEPS)
        output_of("callgrind_control", "--instr=off", pid)
    return instructions_in("step.counts")


def rows():
    variants = [environment(), job_environment("--steps", "1000000"), job_environment()]
    plain, *times = timed(*(([], variables) for variables in variants))
    measures = (("outside a window", 1.005), ("while recording", 1.02))
    for (when, target), values in zip(measures, times, strict=True):
        detail = f"a step takes {statistics.median(plain) * 1e3:.1f} ms"
        yield Row(f"Step {when}, by the clock", paired_ratio(values, plain), target, detail)
    if shutil.which("valgrind"):
        baseline, *counts = map(counted, variants)
        for (when, target), count in zip(measures, counts, strict=True):
            detail = f"{(count - baseline) / COUNTED_STEPS / 1e3:+.0f} thousand a step"
            yield Row(f"Step {when}, by instructions", count / baseline, target, detail)

    theirs, ours = timed(
        (nsys_profile("theirs", "--pytorch=functions-trace"), environment()),
        (nsys_profile("ours"), job_environment("--modules")),
    )
    measure = "Step with `--modules` under nsys, beside `--pytorch=functions-trace`"
    yield Row(measure, paired_ratio(ours, theirs), 1.0, "ours also has each module's backward")
