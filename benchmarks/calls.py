"""The cost added to one call, beside nsys's function trace and viztracer, in one process each."""

import json
import os
import sys
from pathlib import Path

from benchmarks.support import JOBS, RUN, Row, environment, nsys_profile, output_of, pure_python


def rows(quick):
    Path("calls.yaml").write_text("rules: [callees:ours]\nstep: callees:step")
    Path("theirs.json").write_text(json.dumps([{"module": "callees", "functions": ["theirs"]}]))
    # --strict, as an agent that has given up is very fast.
    run = [*RUN, "--strict", "--rules", "calls.yaml"]
    job = [sys.executable, JOBS / "time_calls.py"]
    window = ("-c", "nvtx", "-p", "capture@autonvtx", "--capture-range-end=stop")
    theirs = "--python-functions-trace=theirs.json"
    nsys = nsys_profile("calls", *window, theirs)
    output_of(*run, "--steps", "2", "--", *nsys, *job, "nsys", "nsys.json")
    outside, inside = json.loads(Path("nsys.json").read_text())
    on_path = environment(PATH=f"{Path(nsys[0]).parent}{os.pathsep}{os.environ['PATH']}")
    ours = "--tool", "nsys", f"--nsys-args={theirs}"
    output_of(*run, *ours, "--steps", "2", "--", *job, "nsys", "nsys.json", env=on_path)
    _, with_recorder = json.loads(Path("nsys.json").read_text())
    for when, budget, cost in (
        ("outside a window", 0.15, outside),
        ("capturing", 0.75, inside),
        ("capturing with the recorder too, as under `--tool nsys`", 0.75, with_recorder),
    ):
        detail = (
            "{ours:.0f} ns; nsys's {theirs:.0f}, `nvtx.annotate` {annotate:.0f}, "
            "push and pop by hand {by_hand:.0f}"
        ).format(**cost)
        measure = f"Added to a call, {when}, beside nsys's function trace"
        yield Row(measure, cost["ours"] / cost["theirs"], budget, detail)

    for how, variables, budget in (("", {}, 2.0), (" in pure Python", pure_python(), None)):
        output_of(*run, "--", *job, "viztracer", "viztracer.json", env=environment(**variables))
        cost = json.loads(Path("viztracer.json").read_text())
        detail = "{ours:.0f} ns; viztracer's {theirs:.0f}".format(**cost)
        measure = f"Added to a call by the recorder{how}, beside viztracer"
        yield Row(measure, cost["ours"] / cost["theirs"], budget, detail)
