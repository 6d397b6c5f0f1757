"""Step rules for a loop that has no step function: `begins_at`, `every`, and a lone `next`."""

import pytest

from tests.report.reading import document, report
from tests.support.jobs import steps_in
from tests.support.programs import instrumented

LOOP = """
    import sys, time
    def tick(it, split=None): pass
    def work(it): time.sleep(0.005)
    for it in range(101, 107):
        tick(it); work(it); tick(it, "val")
    exec("".join(sys.argv[1:]))
"""
TICK = "__main__:tick, when: {split: null}"


def run(job, step, *arguments, **options):
    job.write("train.py", LOOP)
    rules = f"rules: [{{target: __main__:work, payload: it}}]\nstep: {step}"
    return instrumented(job, rules, "train.py", *arguments, **options)


@pytest.mark.parametrize(
    ("step", "window", "expected"),
    [
        (f"{{begins_at: {TICK}}}", "1,5-", [(1, 101), (5, 105), (6, 106)]),
        (f"{{begins_at: {TICK}, number: it}}", "102-103", [(102, 102), (103, 103)]),
        (f"{{begins_at: {TICK}, every: 2}}", "2-3", [(2, 103), (2, 104), (3, 105), (3, 106)]),
        ("{target: __main__:work, every: 3}", "2", [(2, 104), (2, 105), (2, 106)]),
        (f"{{source: s, marks: {{on_call: next, target: {TICK}}}}}", "1,6", [(1, 101), (6, 106)]),
    ],
)
def test_each_turn_is_in_its_step(job, step, window, expected):
    result = run(job, step, flags=["--steps", window, "--strict"])
    ranges = job.ranges()
    assert [(r.step, r.payload) for r in ranges if r.name == "work"] == expected
    assert steps_in(ranges) == sorted({step for step, _ in expected})
    assert "write `step:" not in result.stderr


@pytest.mark.slow
def test_reports_list_the_last_step_and_leave_it_out_of_averages(job):
    run(job, f"{{begins_at: {TICK}}}", "time.sleep(1)")
    (role,) = document(job.out)["roles"]
    assert [(each["step"], each["finished"]) for each in role["steps"]][-1] == (6, True)
    assert role["host_step_time"]["count"] == 4
    assert "step 6 (with the job's end, 1." in report(job.out)


def test_a_last_turn_that_raises_is_unfinished(job):
    run(job, f"{{begins_at: {TICK}}}", "1 / 0", status=1)
    assert steps_in(job.ranges()) == [1, 2, 3, 4, 5]


def test_a_last_group_that_is_not_full_is_unfinished(job):
    result = run(job, f"{{begins_at: {TICK}, every: 4}}")
    assert "step 1 counted by the step rule on __main__:tick in groups of 4" in result.stderr
    steps = [(r.name, r.payload) for r in job.ranges() if "step" in r.name]
    assert steps == [("step", 1), ("unfinished step", 2)]


@pytest.mark.parametrize(("target", "advised"), [(TICK, True), ("__main__:work", False)])
def test_a_rule_on_a_sliver_of_the_loop_gets_advice(job, target, advised):
    result = run(job, f"{{target: {target}}}")
    advice = '`step: {begins_at: "__main__:tick"}`, and keep the rule\'s other keys'
    assert advice in result.stderr if advised else "write `step:" not in result.stderr
