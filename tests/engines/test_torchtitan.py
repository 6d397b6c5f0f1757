import gzip
import json
import os

import pytest

from tests.frameworks.launches import (
    JOBS,
    TRAINING_PHASES,
    WINDOWS,
    Launch,
    assert_steps_match,
    assert_time_counts_once,
    unused_targets,
)
from tests.support.jobs import PYTHON, REPOSITORY

pytestmark = pytest.mark.slow

SCRIPT = REPOSITORY / "tests" / "engines" / "jobs" / "torchtitan_training.py"


@pytest.fixture(scope="module")
def launch(tmp_path_factory, environment_of):
    folders = os.pathsep.join([environment_of("torchtitan")["PYTHONPATH"], str(JOBS)])

    def launch(*scenarios, **options):
        env = {"PYTHONPATH": folders}
        return Launch(tmp_path_factory, PYTHON, SCRIPT, *scenarios, env=env, **options)

    return launch


@pytest.fixture(scope="module")
def recorded(launch):
    return launch("fresh", "resumed", "own_loop", "profiled", options=("--steps", WINDOWS))


@pytest.fixture(scope="module")
def plain(launch):
    return launch("fresh", "resumed", "with_tool_torch")


@pytest.mark.parametrize("scenario", ["fresh", "own_loop", "profiled"])
def test_steps_are_the_engines(recorded, scenario):
    (outcome,) = recorded.of(scenario)
    assert_steps_match(outcome)
    assert recorded.source(outcome) == "torchtitan's step"
    names = outcome.names(4, "torchtitan")
    assert (names["fetch"], names["loss"], names["optim_step"]) == (2, 2, 1)
    assert outcome.phases(4) >= TRAINING_PHASES
    assert_time_counts_once(recorded, outcome)


def test_a_resumed_job_goes_on_from_its_checkpoint(recorded):
    assert_steps_match(*recorded.of("resumed"), [4])


def test_validation_and_a_checkpoint_belong_to_the_step_that_triggers_them(recorded):
    (outcome,) = recorded.of("fresh")
    assert "evaluation" in outcome.phases(3) - outcome.phases(4)
    assert [outcome.names(step, "torch")["dcp.save"] for step in (3, 4)] == [1, 0]


def test_losses_are_unchanged(recorded, plain):
    for scenario in ("fresh", "resumed"):
        assert recorded.losses()[scenario, 0] == plain.losses()[scenario, 0]


def test_every_target_is_called(recorded):
    assert unused_targets("torchtitan", recorded) == set()


def test_the_account_tells_of_torchtitans_own_profiler(recorded):
    notes = [note["text"] for note in recorded.job.events("note") if note["kind"] == "torchtitan"]
    assert len(notes) == 1 and "(torch) is on too; set `profiler.enable_profiling`" in notes[0]
    assert notes[0] in recorded.stderr


def test_with_tool_torch_its_own_trace_gets_the_ranges(plain):
    assert "so it alone starts and stops the profiler" in plain.stderr
    assert "window 3-4 was open for steps 3-4 on rank 0\n" in plain.stderr
    (trace,) = plain.job.folder.glob("profiled/**/iteration_4/*.json.gz")
    names = [
        each.get("name") for each in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    ]
    assert sum("optim_step" in name for name in names if name) == 2
    report = json.loads(plain.job.autonvtx("report", trace, "--format", "json").stdout)
    assert [each["step"] for each in report["roles"][0]["steps"]] == [3, 4]
