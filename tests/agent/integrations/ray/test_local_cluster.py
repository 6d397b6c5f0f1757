"""Jobs that start their own Ray."""

import os
import subprocess
import time
from collections import Counter

import pytest

from tests.agent.integrations.ray.clusters import (
    JOBS,
    Outcome,
    assert_names_the_hanging_worker,
    python_without_autonvtx,
    run_locally,
)
from tests.support.jobs import AUTONVTX, PYTHON, Job, names_in, steps_in
from tests.support.needs import LOOPBACK, need_modules

pytestmark = [pytest.mark.framework("ray"), pytest.mark.slow]

STEP_RULE = ("--rules", JOBS / "step.yaml")
FEW_WORKERS = {"RAY_enable_worker_prestart": 0, "RAY_prestart_worker_first_driver": 0}


@pytest.fixture(scope="module")
def every_call(tmp_path_factory):
    """Its Python gets autonvtx only through PYTHONPATH, which one actor replaces."""
    need_modules("ray")
    job = Job(tmp_path_factory.mktemp("every_call"))
    command = [python_without_autonvtx(job.folder / "env"), JOBS / "every_call.py"]
    options = ("--steps", "2-3", "--strict", "--rules", JOBS / "every_call.yaml")
    yield run_locally(job, *options, command=command, env=FEW_WORKERS)
    job.close()


def calls_by_step(ranges):
    return Counter((r.name, r.step) for r in ranges if r.domain != "autonvtx")


def in_steps_2_and_3(counts):
    return {(name, step): count for name, count in counts.items() for step in (2, 3)}


def test_calls_keep_their_arguments_results_and_errors(every_call):
    results, _ = every_call.result
    assert results == [
        [
            [step, -step],
            "none",
            list(range(step)),
            [[step, "b'x'"], {"key": step}],
            [[[], {}], [[], {"key": step}]],
            ["nothing", "static", step],
            ["a", "b"],
            10 * step,
            [step, step, "blocking"],
            [[step, 0], [step, 1]],
            [step] * 3,
            "RayTaskError(ValueError)",
            "RayTaskError(KeyError)",
        ]
        for step in range(1, 5)
    ]


def test_queued_calls_keep_their_order_and_the_step_that_made_them(every_call):
    _, seen = every_call.result
    assert seen == [[step, part] for step in range(1, 5) for part in "ab"]
    assert calls_by_step(every_call.of("Behind")) == in_steps_2_and_3({"Behind.append": 2})


def test_tasks_are_in_their_step_with_or_without_arguments(every_call):
    names = ("task", "task_without_arguments", "generating_task", "named_task", "failing_task")
    assert calls_by_step(every_call.of(None)) == in_steps_2_and_3(dict.fromkeys(names, 1))


def test_every_kind_of_method_has_one_range(every_call):
    once = ("nothing", "static", "named", "generate", "relay", "fail")
    expected = {"Plain.arguments": 3, "ray.get": 1, **{f"Plain.{name}": 1 for name in once}}
    assert calls_by_step(every_call.of("Plain", rank=1)) == in_steps_2_and_3(expected)


def test_async_methods_are_timed_until_they_finish(every_call):
    ranges = every_call.of("Async")
    expected = {"Async.wait": 2, "Async.blocking": 1, "Async.stream": 1}
    assert calls_by_step(ranges) == in_steps_2_and_3(expected)
    assert min(r.seconds for r in ranges if r.name in ("Async.wait", "Async.stream")) > 0.035


def test_a_step_passes_from_one_worker_to_the_next(every_call):
    expected = {"Threaded.work": 3, "Threaded.inner": 1}
    assert calls_by_step(every_call.of("Threaded")) == in_steps_2_and_3(expected)


def test_a_users_rule_on_a_remote_definition_replaces_the_packs(every_call):
    named = [r for r in every_call.ranges if r.name in ("named_task", "Plain.named")]
    assert sorted((r.name, r.domain, r.payload) for r in named) == [
        (name, "mine", step) for name in ("Plain.named", "named_task") for step in (2, 3)
    ]


def test_each_actor_has_the_controllers_steps(every_call):
    for role in ("controller", "Plain", "Async", "Threaded"):
        assert steps_in(every_call.of(role)) == [2, 3], role


def test_rays_own_services_are_left_alone(every_call):
    scripts = {event["script"] for event in every_call.events("process")}
    assert scripts == {"every_call.py", "default_worker.py"}


@pytest.mark.torch
def test_an_actor_leads_two_that_all_reduce(job):
    options = ("--steps", "2", "--strict", "--rules", JOBS / "collective.yaml")
    run = run_locally(job, *options, command=[PYTHON, JOBS / "collective.py"], env=FEW_WORKERS)
    assert run.result == [[3, 3], [5, 5], [7, 7]]
    assert {r.step for r in run.ranges} == {2}
    assert steps_in(run.of("Trainer")) == [2]
    for rank in (0, 1):
        ranges = run.of("Member", rank)
        assert steps_in(ranges) == [2]
        assert names_in(ranges)["optimizer.step"] == 3
        (call,) = (r for r in ranges if r.name == "Member.share")
        (reduce,) = (r for r in ranges if (r.domain, r.name) == ("ray", "allreduce"))
        assert reduce.category == "communication"
        assert call.contains(reduce)


def under_nsys(job, nsys, *options):
    environment = {**FEW_WORKERS, "PATH": f"{nsys.path.parent}{os.pathsep}{os.environ['PATH']}"}
    options = ("--tool", "nsys", "--strict", *STEP_RULE, *options)
    run = run_locally(job, *options, command=[PYTHON, JOBS / "pair.py"], env=environment)
    assert run.result == [2, 4, 6, 8]
    return {name.partition("-step")[2]: nsys.ranges(path) for name, path in run.reports().items()}


def test_one_nsys_captures_the_workers_whole_windows(job, nsys):
    reports = under_nsys(job, nsys, "--steps", "1-2,4", "--roles", "Sampler,Learner")
    assert {name: names_in(ranges) for name, ranges in reports.items()} == {
        "s-1-2": {"Sampler.sample": 2, "Learner.learn": 2},
        "-4": {"Sampler.sample": 1, "Learner.learn": 1},
    }
    assert sorted(steps_in(reports["s-1-2"])) == [1, 1, 2, 2]


def test_one_nsys_captures_each_call_apart(job, nsys):
    reports = under_nsys(job, nsys, "--steps", "2", "--discrete")
    assert {name: names_in(ranges) for name, ranges in reports.items()} == {
        "-2-sample": {"Sampler.sample": 1},
        "-2-learn": {"Learner.learn": 1},
    }


def test_a_capture_on_request_reaches_the_workers_with_no_pack(job):
    job.write("rules.yaml", "rules: [__main__:Learner.*]\nstep: __main__:train_step\n")
    options = ("--out", job.out, "--steps", "manual", "--no-builtin", "--rules", "rules.yaml")
    command = (*AUTONVTX, "run", *options, "--", PYTHON, JOBS / "pair.py", "endless")
    process = job.start(LOOPBACK, *command, env=FEW_WORKERS, stderr=subprocess.STDOUT)
    assert any(line.startswith("RESULT") for line in process.stdout)
    job.autonvtx("capture", job.out, "--next", "2")
    while not any(event["state"] == "closed" for event in job.events("window")):
        assert process.poll() is None
        time.sleep(0.1)
    job.write("enough", "")
    output, _ = process.communicate()
    run = Outcome(job.out, process.returncode, "", output).checked()
    first, second = steps_in(run.of("controller"))
    assert calls_by_step(run.ranges) == {("Learner.learn", first): 1, ("Learner.learn", second): 1}


def test_a_worker_that_hangs_is_named(job):
    options = ("--rules", JOBS / "step.yaml", "--stall-after", "5", "--strict")
    environment = {**FEW_WORKERS, "RUN": job.out}
    run = run_locally(job, *options, command=[PYTHON, JOBS / "hanging.py"], env=environment)
    assert_names_the_hanging_worker(run)
