import json

import pytest

from tests.frameworks.launches import (
    CAPTURED,
    WINDOWS,
    Launch,
    assert_same_losses,
    assert_steps_match,
    python,
    unused_targets,
)
from tests.support.jobs import steps_in

pytestmark = [pytest.mark.framework("transformers", "lightning"), pytest.mark.slow]

ALONE = ("on_threads", "whisper", "compiled", "in_lightning", "modes")
METHODS = ("generate", "_sample", "_beam_search", "_assisted_decoding", "_prefill")
METHODS += ("prepare_inputs_for_generation",)
GENERATION_TARGETS = {
    *(f"transformers.generation.utils:GenerationMixin.{name}" for name in METHODS),
    "transformers.modeling_utils:PreTrainedModel.get_compiled_call",
    "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop.run",
    "pytorch_lightning.loops.evaluation_loop:_EvaluationLoop.run",
}


def record(folders, *scenarios):
    """Once one scenario has trained, `generate` counts nothing in the others of its launch."""
    return Launch(folders, *python("generating.py", *scenarios), options=("--steps", WINDOWS))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory, *ALONE)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return record(tmp_path_factory, "optimizer_later", "optimizer_first", "in_trainer")


@pytest.fixture(scope="module")
def trained_by_hand(tmp_path_factory):
    return record(tmp_path_factory, "by_hand")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    scenarios = ("optimizer_later", "on_threads", "compiled", "modes")
    return Launch(tmp_path_factory, *python("generating.py", *scenarios))


@pytest.mark.parametrize("scenario", ALONE)
def test_with_no_training_each_outermost_call_is_a_step(recorded, scenario):
    (outcome,) = recorded.of(scenario)
    assert_steps_match(outcome)
    assert recorded.source(outcome) == "calls of generate"
    assert [outcome.names(step, "transformers")["generate"] for step in CAPTURED] == [1, 1, 1]


@pytest.mark.parametrize(("scenario", "step"), [("modes", 4), ("whisper", 3)])
def test_those_steps_did_hold_nested_calls(recorded, scenario, step):
    assert recorded.of(scenario)[0].names(step, "transformers")["sample"] > 1


@pytest.mark.parametrize(("scenario", "step"), [("modes", 1), ("modes", 3), ("compiled", 3)])
def test_a_step_is_a_prefill_and_then_a_decode_for_each_further_token(recorded, scenario, step):
    (outcome,) = recorded.of(scenario)
    passes = [r for r in outcome.inside(step) if r.name in ("prefill", "decode")]
    assert [(r.name, r.payload) for r in passes] == [("prefill", 3), *[("decode", None)] * 7]
    assert {r.category for r in passes} == {"forward"}


def test_assisted_decoding_tells_the_models_passes_from_the_assistants(recorded):
    (outcome,) = recorded.of("modes")
    ranges = outcome.inside(4, "transformers")
    drafts, checks = ([r for r in ranges if r.name == name] for name in ("sample", "verify"))
    assert len(checks) >= len(drafts) > 1
    assert not any(draft.contains(check) for draft in drafts for check in checks)


def test_a_training_pass_after_generating_is_no_decode(trained):
    (outcome,) = trained.of("optimizer_first")
    assert outcome.names(3, "torch")["forward"] == 1 + 7 + 1
    assert outcome.names(3, "transformers")["decode"] == 7


def test_the_choice_of_each_token_is_sampling_and_no_model_call_is(recorded):
    (outcome,) = recorded.of("modes")
    phased = [r for r in outcome.ranges if r.category]
    for step, moment in outcome.moments:
        if step in CAPTURED:
            assert [r for r in phased if r.start < moment < r.end][-1].category == "sampling"
    assert outcome.names(3, "torch")["forward"] == 8
    report = json.loads(recorded.job.autonvtx("report", "run", "--format", "json").stdout)
    ranks = (rank for role in report["roles"] for rank in role["ranks"])
    (phases,) = (rank["host_ns"] for rank in ranks if rank["pid"] == outcome.pid)
    assert {name for name, time in phases.items() if time} - {"gc"} == {
        *("forward", "sampling", "other")
    }


@pytest.mark.parametrize(
    ("scenario", "source"),
    [("optimizer_first", "the torch optimizer"), ("in_trainer", "the Trainer's global_step")],
)
def test_it_counts_nothing_once_the_job_has_shown_that_it_trains(trained, scenario, source):
    (outcome,) = trained.of(scenario)
    assert_steps_match(outcome)
    assert trained.source(outcome) == source
    assert "sampling" in outcome.phases(3)


def test_in_a_trainer_it_lies_in_the_evaluation(trained):
    (outcome,) = trained.of("in_trainer")
    (evaluation,) = (r for r in outcome.ranges if r.category == "evaluation")
    calls = [r for r in outcome.ranges if r.name == "generate"]
    assert len(calls) == 5 and all(map(evaluation.contains, calls))


@pytest.mark.parametrize(
    ("fixture", "scenario", "source", "early"),
    [
        ("trained", "optimizer_later", "the torch optimizer", CAPTURED),
        ("trained_by_hand", "by_hand", "backward passes", [1]),
    ],
)
def test_windows_open_again_for_a_later_training(request, fixture, scenario, source, early):
    launch = request.getfixturevalue(fixture)
    (outcome,) = launch.of(scenario)
    assert launch.source(outcome) == source
    assert steps_in(outcome.ranges) == early + CAPTURED
    steps = [r for r in outcome.ranges if r.domain == "autonvtx"][len(early) :]
    for number, moment in outcome.moments:
        holders = [step.payload for step in steps if step.start <= moment <= step.end]
        assert holders == ([number] if number in CAPTURED else [])


def test_the_account_says_so(trained):
    text = "window 1, 3-4 first fell on the calls of generate before the training (7 in all)"
    assert text in trained.stderr
    assert "(5 in all)" not in trained.stderr  # those of the Trainer's first evaluation


def test_tokens_and_losses_are_unchanged(recorded, trained, plain):
    assert_same_losses(plain, recorded, trained)


def test_a_scripts_own_generate_keeps_the_code_by_which_datasets_hashes_it(recorded, plain):
    assert recorded.of("on_threads")[0].facts == plain.of("on_threads")[0].facts


def test_the_compiler_makes_the_same_graph_once(recorded, plain):
    facts = recorded.of("compiled")[0].facts
    assert facts == plain.of("compiled")[0].facts
    assert (len(facts["graphs"]), facts["breaks"]) == (1, 0)


def test_every_target_is_called(recorded, trained):
    # These two have a second rule, for releases before 5. Their `decode` ranges show the others.
    loops = {f"transformers.generation.utils:GenerationMixin.{name}" for name in METHODS[1:3]}
    assert unused_targets("transformers", recorded, trained) & GENERATION_TARGETS == loops
