"""`make gpu-check`: on a CUDA machine, checks that a window holds its own kernels and no others.

It reads nsys's export itself, so that it does not depend on the report code being right.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from autonvtx.nsys.program import find_nsys

JOB = Path(__file__).parent / "jobs" / "marked_kernels.py"
SPINS_FOR_EACH_STEP = {"forward": 1, "backward": 2, "optimizer": 3}
# autonvtx's options, how nsys ends a capture, and the steps of each report.
CASES = (
    (["--steps", "3-4"], "stop", [[3, 4]]),
    (["--steps", "3-4", "--shapes"], "stop", [[3, 4]]),
    (["--steps", "1,4-5,6,8"], "repeat", [[1], [4, 5], [6], [8]]),
)
_KERNELS = """
    SELECT value, call.start FROM CUPTI_ACTIVITY_KIND_KERNEL AS kernel
    JOIN StringIds ON id = kernel.shortName
    LEFT JOIN CUPTI_ACTIVITY_KIND_RUNTIME AS call
        ON call.correlationId = kernel.correlationId
        AND call.globalTid >> 24 = kernel.globalPid >> 24
"""
_RANGES = """
    SELECT event.start, event.end, coalesce(event.text, value), event.int64Value, (
        SELECT text FROM NVTX_EVENTS AS name WHERE name.eventType = 33
        AND name.category = event.category AND name.domainId = event.domainId
    ) FROM NVTX_EVENTS AS event LEFT JOIN StringIds ON id = event.textId
    WHERE event.eventType IN (59, 60) AND event.end IS NOT NULL
"""


def faults_in(database, steps, shapes):
    """What is wrong with an export that should hold exactly these steps of the job."""
    try:
        kernels, ranges = (database.execute(query).fetchall() for query in (_KERNELS, _RANGES))
    except sqlite3.OperationalError as error:
        return [f"the report has no kernels or no ranges ({error})"]
    faults, spins, with_shapes = [], Counter(), 0
    if (found := sorted(payload for _, _, name, payload, _ in ranges if name == "step")) != steps:
        faults.append(f"the report has steps {found}, not {steps}")
    for kernel, launch in kernels:
        # By time alone: backward's kernels are launched from another thread.
        around = [each[2:] for each in ranges if launch and each[0] <= launch <= each[1]]
        step = next((payload for name, payload, _ in around if name == "step"), None)
        phase = next((phase for _, _, phase in around if phase in SPINS_FOR_EACH_STEP), None)
        with_shapes += any("sizes = [[" in (name or "") for name, _, _ in around)
        if step is None or phase is None:
            faults.append(f"{kernel} was launched outside every {'phase' if step else 'step'}")
        elif "spin" in kernel:
            spins[step, phase] += 1
    for step in steps:
        for phase, each in SPINS_FOR_EACH_STEP.items():
            if (count := spins[step, phase]) != step * each:
                faults.append(f"{phase} of step {step} has {count} slow kernels, not {step * each}")
    if bool(with_shapes) != shapes:
        faults.append(f"{with_shapes} kernels lie in ranges with shapes")
    return list(dict.fromkeys(faults))


def run_case(nsys, folder, options, ending, windows):
    command = [
        *(nsys, "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "-o", "out"),
        *("--capture-range=cudaProfilerApi", f"--capture-range-end={ending}"),
        *(sys.executable, "-m", "autonvtx", "run", "--strict", *options, "--", sys.executable, JOB),
    ]
    environment = {**os.environ, "TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode or "finished" not in done.stdout:
        return [f"the job failed with status {done.returncode}: {done.stderr[-2000:]}"]
    reports = sorted(folder.glob("out*.nsys-rep"))
    if len(reports) != len(windows):
        return [f"nsys wrote {len(reports)} reports, not {len(windows)}"]
    faults = []
    for report, steps in zip(reports, windows, strict=True):
        export = report.with_suffix(".sqlite")
        exporting = [nsys, "export", "-t", "sqlite", "-o", export, report]
        subprocess.run(exporting, check=True, capture_output=True)
        with closing(sqlite3.connect(export)) as database:
            faults += faults_in(database, steps, shapes="--shapes" in options)
    return faults


def main():
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    gpu = subprocess.run(probe, capture_output=True, text=True)
    if gpu.returncode:
        return "gpu-check: no GPU that torch can use, so nothing was checked"
    if (nsys := find_nsys()) is None:
        return "gpu-check: nsys was not found, so nothing was checked"
    print(f"{gpu.stdout.strip()}, {nsys}")
    failed = False
    for options, ending, windows in CASES:
        with tempfile.TemporaryDirectory() as folder:
            faults = run_case(nsys, Path(folder), options, ending, windows)
        print(f"{'FAILED' if faults else 'ok':<7}{' '.join(options)}", *faults, sep="\n       ")
        failed = failed or bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
