import random

import pytest

from tests.report.reading import document
from tests.report.simulation import gist, simulate, slow


@pytest.mark.parametrize("skew", [0, 40, -40])
@pytest.mark.parametrize(
    ("phase", "meet_in"),
    [
        ("data", "backward"),
        ("data", "forward"),
        ("data", None),
        ("forward", "backward"),
        ("forward", None),
        ("optimizer", "backward"),
        ("optimizer", "forward"),
        (None, "backward"),
        (None, "forward"),
        ("backward", "communication"),
        ("backward", None),
    ],
)
def test_the_slow_rank_is_named_and_never_the_one_that_waits(run, phase, meet_in, skew):
    findings = simulate(run, slow(phase), meet_in, skew=skew)
    assert gist(findings) == [("straggler", phase or "other", [1])]
    waits = f"in {meet_in}" if meet_in else "outside every phase"
    assert f"which wait for it {waits}" in findings[0]["text"]
    assert findings[0]["amount_ns"] == pytest.approx(300e6, rel=0.1)


@pytest.mark.parametrize("phase", ["optimizer", None, "rollout"])
@pytest.mark.parametrize("meet_in", ["weight_sync", "my logging"])
def test_ranks_may_wait_in_any_phase(run, phase, meet_in):
    lengths = {"rollout": 50, None: 2, "optimizer": 10, meet_in: 20}
    findings = simulate(run, slow(phase), meet_in, lengths=lengths)
    assert gist(findings) == [("straggler", phase or "other", [1])]


@pytest.mark.parametrize("ranks", [(5,), (4, 5, 6, 7), (0, 1, 2, 3, 4, 6)])
def test_several_slow_ranks_are_one_finding(run, ranks):
    assert gist(simulate(run, slow("data", ranks), ranks=8)) == [("straggler", "data", [*ranks])]


def test_nobody_is_said_to_wait_where_ranks_never_meet(run):
    findings = simulate(run, slow("forward"), meet_in="nowhere")
    assert gist(findings) == [("straggler", "forward", [1])]
    assert "wait" not in findings[0]["text"]


def test_a_loader_outside_the_step_function_is_found(run):
    for rank, (data, backward) in enumerate([(5, 350), (305, 50)]):
        process = run.process(rank=rank)
        for index in range(3):
            process.range("next", "data", 385 * index, 385 * index + data)
            process.steps(
                [[("forward", 30), ("backward", backward)]], 10 + index, 385 * index + data
            )
    assert gist(document(run.write())["findings"]) == [("straggler", "data", [1])]


@pytest.mark.parametrize("phase", ["data", "forward", None, "optimizer"])
@pytest.mark.parametrize("skew", [0, 900])
def test_a_slow_step_is_blamed_on_its_cause_and_not_on_the_next_step(run, phase, skew):
    findings = simulate(run, slow(phase, steps=[6], by=2000), skew=skew)
    assert gist(findings) == [("slow_step", phase or "other", [1])]
    assert findings[0]["steps"] == [6]
    assert findings[0]["text"].startswith("step 6 took up to 2.1")


def test_several_slow_steps_are_one_finding(run):
    (finding,) = simulate(run, slow("data", steps=[3, 8, 15], by=900), steps=20)
    assert finding["steps"] == [3, 8, 15]


@pytest.mark.parametrize("phase", ["data", "backward", "communication"])
def test_time_that_every_rank_loses(run, phase):
    findings = simulate(run, slow(phase, ranks=(0, 1), by=500))
    assert gist(findings) == [(f"slow_{phase}", phase, [])]


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_job_with_nothing_wrong_has_no_finding(run, seed):
    noise = random.Random(seed)

    def stalls(rank, step, phase):
        return noise.uniform(0, 70) * (noise.random() < 0.15)

    assert simulate(run, stalls, ranks=2 + seed, steps=3 + 2 * seed, seed=seed) == []


@pytest.mark.parametrize("phase", ["data", "optimizer"])
def test_a_warm_up_is_nothing_wrong_even_when_another_rank_pays_in_step_2(run, phase):
    assert simulate(run, slow(phase, steps=[1], by=5000)) == []


@pytest.mark.parametrize("phase", ["checkpoint", "evaluation"])
@pytest.mark.parametrize("meet_in", ["backward", "communication"])
def test_an_occasional_save_or_evaluation_is_nothing_wrong(run, phase, meet_in):
    lengths = {"forward": 30, "backward": 60, phase: 0, "communication": 3}
    assert simulate(run, slow(phase, (0,), [5], 4000), meet_in, lengths=lengths) == []


def test_the_unlabelled_work_around_a_save_is_nothing_wrong(run):
    step = [("forward", 30), ("backward", 60)]
    run.process().steps([step] * 4 + [[(None, 900), ("checkpoint", 100), *step], step])
    assert document(run.write())["findings"] == []


def test_roles_are_not_compared_with_each_other(run):
    run.process(role="actor", rank=0).steps([[("forward", 400), (None, 10)]] * 6)
    run.process(role="critic", rank=1).steps([[("forward", 10), (None, 400)]] * 6)
    assert document(run.write())["findings"] == []


def test_a_rank_that_died_early_does_not_hide_a_straggler(run):
    run.process(rank=0).steps([[("data", 5), ("forward", 30), ("backward", 360)]] * 8)
    run.process(rank=1).steps([[("data", 305), ("forward", 30), ("backward", 60)]] * 8)
    run.process(rank=2).steps([[("data", 5), ("forward", 30), ("backward", 360)]])
    assert gist(document(run.write())["findings"]) == [("straggler", "data", [1])]
