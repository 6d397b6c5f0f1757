"""`--tool torch` with the real torch.profiler."""

import csv
import io
import json

import pytest

from tests.support.jobs import Job

pytestmark = pytest.mark.torch

TRAINING = """
import os, sys, torch
def tokenize(): pass
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
codes = dict(word.split("=", 1) for word in sys.argv[1:])
def train_step(batch, code):
    tokenize()
    loss = model(batch).sum()
    loss.backward()
    exec(code, globals())
    optimizer.step()
    return loss.item()
loader = torch.utils.data.DataLoader(torch.ones(12, 2), num_workers=1)
for step, batch in enumerate(loader, 1):
    print(train_step(batch, codes.get(str(step), "")), flush=True)
"""
RULES = """
domain: app
rules:
  - {target: "__main__:tokenize", name: 'say "hi"'}
  - __main__:train_step
"""


def prepare(job):
    job.write("train.py", TRAINING)
    job.write("rules.yaml", RULES)
    return job


def run(job, steps, *codes, **options):
    flags = ("--tool", "torch", "--rules", "rules.yaml", "--shapes", "--steps", steps)
    return job.run(*flags, "python", "train.py", *codes, **options)


def traces(job):
    paths = (job.out / "reports").glob("*.json")
    return {p.stem.partition("-step")[2]: json.loads(p.read_text())["traceEvents"] for p in paths}


def annotations(events):
    ours = [event for event in events if event.get("cat") == "user_annotation"]
    return [event["name"] for event in sorted(ours, key=lambda event: event["ts"])]


def steps(events):
    return [name for name in annotations(events) if "step " in name]


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    job = prepare(Job(tmp_path_factory.mktemp("torch")))
    job.result = run(job, "2-3,4,6-", "7=1/0", status=1)
    return job


def test_each_window_has_a_trace_of_its_steps_even_after_an_exception(crashed):
    assert {name: steps(events) for name, events in traces(crashed).items()} == {
        "s-2-3": ["autonvtx: step 2", "autonvtx: step 3"],
        "-4": ["autonvtx: step 4"],
        "-6": ["autonvtx: step 6", "autonvtx: step 7", "autonvtx: unfinished step 7"],
    }
    assert "internal error" not in crashed.result.stderr


def test_a_trace_has_the_rules_ranges_and_operators_with_shapes(crashed):
    events = traces(crashed)["-4"]
    domains = {name.partition(":")[0] for name in annotations(events)}
    assert {"torch/data", "torch/forward", "torch/backward", "torch/optimizer"} <= domains
    assert {"app: say 'hi'", "app: train_step"} <= set(annotations(events))
    (linear,) = (event for event in events if event.get("name") == "aten::linear")
    assert linear["args"]["Input Dims"][0] == [1, 2]


def test_report_reads_the_run(crashed):
    table = crashed.autonvtx("report", crashed.out, "--format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(table)))
    assert [row["step"] for row in rows if row["category"] == "backward"] == list("23467")


def test_the_jobs_own_profiler_comes_first_and_a_kill_is_told(job, crashed):
    warming_up = (
        "torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1))"
    )
    tell = "own.stop(); assert 'aten::ones' in str(own.key_averages())"
    codes = {
        2: "own = torch.profiler.profile(); own.start(); torch.ones(1)",  # inside our window
        4: f"{tell}; own = {warming_up}; own.start()",  # before ours opens
        5: "own.step(); torch.ones(1)",
        6: tell,
        9: "os.kill(os.getpid(), 15)",
    }
    done = run(prepare(job), "2-3,5,8-", *(f"{n}={code}" for n, code in codes.items()), status=-15)
    assert done.stdout.startswith(crashed.result.stdout)
    assert list(traces(job)) == ["-2"]
    assert "the job started its own torch profiler" in done.stderr
    assert "the job's own torch profiler was running" in done.stderr
    assert "died inside a window, before torch.profiler could write its trace" in done.stderr
