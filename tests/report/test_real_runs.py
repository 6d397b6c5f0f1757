"""`report` on what real jobs leave behind."""

import signal
import subprocess
import time
from collections import Counter

import pytest

from tests.report.reading import document, rows
from tests.support.jobs import AUTONVTX, PYTHON

SCRIPT = """
    import os, signal, sys, time

    def load():
        time.sleep(0.05)

    def train_step(number):
        load()
        if str(number) in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)

    for number in range(1, 6):
        train_step(number)
"""
RULES = """
    domain: app
    rules:
      - {target: "__main__:load", category: data, name: "chargé"}
    step:
      target: __main__:train_step
"""


def train(job, *arguments, **options):
    job.write("train.py", SCRIPT)
    job.write("rules.yaml", RULES)
    return job.run("--rules", "rules.yaml", "--", PYTHON, "train.py", *arguments, **options)


def test_a_recorded_job_ends_with_its_phases_and_gives_a_csv(job):
    began = time.time_ns()
    account = train(job).stderr
    assert "autonvtx: host time by phase, mean per step (1 process, steps 2-5;" in account
    ranges = rows(job.out)
    assert [(row["step"], row["name"]) for row in ranges] == [
        (str(step), name) for step in range(1, 6) for name in ("step", "chargé")
    ]
    assert began < int(ranges[0]["start_ns"]) < int(ranges[-1]["end_ns"]) < time.time_ns()

    plain = {"PYTHONIOENCODING": "ascii"}
    assert r"charg\xe9" in job.autonvtx("report", job.out, env=plain).stdout
    with job.start(*AUTONVTX, "report", job.out, "--format", "csv") as closed:
        closed.stdout.close()
        assert (closed.wait(), closed.stderr.read()) == (128 + signal.SIGPIPE, "")
    with open("/dev/full", "w") as full:
        result = job.execute(*AUTONVTX, "report", job.out, stdout=full, status=None)
    assert "cannot write the report: No space left" in result.stderr
    assert result.returncode == 2


def test_a_killed_job_has_its_finished_steps_and_the_one_under_way(job):
    train(job, "4", status=None, stderr=subprocess.DEVNULL)
    (role,) = document(job.out)["roles"]
    assert [step["finished"] for step in role["steps"]] == [True, True, True, False]
    assert role["steps"][3]["host_ns"]["data"] >= 50e6
    assert role["host_step_time"]["count"] == 2


@pytest.mark.torch
def test_a_run_with_torchs_profiler(job):
    job.write(
        "train.py",
        """
        import torch

        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(torch.randn(6, 4)):
            model(batch).sum().backward()
            optimizer.step()
        """,
    )
    began = time.time_ns()
    job.run("--tool", "torch", "--steps", "2-3,5-", "--", PYTHON, "train.py")
    ranges = rows(job.out)
    own = [(row["name"], row["step"]) for row in ranges if row["domain"] == "autonvtx"]
    assert own == [("step", step) for step in "2356"]
    phases = Counter(row["category"] for row in ranges if row["domain"] == "torch" and row["step"])
    assert phases == dict.fromkeys(("data", "forward", "backward", "optimizer"), 4)
    assert began < int(ranges[0]["start_ns"]) < time.time_ns()
    summary = document(job.out)
    assert (summary["source"], summary["warnings"]) == ("torch.profiler", [])
    assert summary["roles"][0]["host_step_time"]["count"] == 4
