"""Writes the nanoseconds that each way of annotating adds to a call, as JSON."""

import json
import statistics
import sys
import time
from pathlib import Path

import callees

CALLS, ROUNDS = 5_000, 41


def time_calls(function):
    start = time.perf_counter_ns()
    for _ in range(CALLS):
        function(1, 2)
    return (time.perf_counter_ns() - start) / CALLS


def added_costs(**timers):
    added = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            added[name].append(timer() - time_calls(callees.bare))
    return {name: statistics.median(values) for name, values in added.items()}


def beside_nsys():
    import nvtx

    domain = nvtx.get_domain("by hand")
    attributes = domain.get_event_attributes("by hand")

    def by_hand(a, b):
        domain.push_range(attributes)
        try:
            return a
        finally:
            domain.pop_range()

    functions = {
        "ours": callees.ours,
        "theirs": callees.theirs,
        "annotate": nvtx.annotate("annotate")(callees.bare),
        "by_hand": by_hand,
    }
    timers = {name: lambda f=function: time_calls(f) for name, function in functions.items()}
    return [callees.step(lambda: added_costs(**timers)) for _ in ("outside the window", "inside")]


def beside_viztracer():
    import viztracer

    tracer = viztracer.VizTracer(verbose=0, register_global=False)

    def traced():
        tracer.start()
        try:
            return time_calls(callees.bare)
        finally:
            tracer.stop()

    return callees.step(lambda: added_costs(ours=lambda: time_calls(callees.ours), theirs=traced))


peer, output = sys.argv[1:]
Path(output).write_text(json.dumps(beside_nsys() if peer == "nsys" else beside_viztracer()))
