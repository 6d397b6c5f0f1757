"""vLLM's `LLM`, in the current release and in the one that verl pins."""

import pytest

from tests.engines.batches import (
    JOBS,
    ONE_REQUEST,
    by_process,
    forward_passes,
    in_each_step,
    results_of,
    steps_of,
    with_jobs,
)
from tests.frameworks.launches import Launch, unused_targets
from tests.support.jobs import PYTHON, names_in, steps_in

pytestmark = pytest.mark.timeout(900)

RELEASES = ["vllm", "vllm-for-verl"]
SCENARIOS = ["tensor", "pipeline", "one_process", "pooling"]
COMPARED = ["tensor", "pooling"]
# The current release has only the second model runner, so the older one runs the first.
FIRST_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": 0}


@pytest.fixture(scope="module")
def launches(tmp_path_factory, environment_of):
    def launch(release, options):
        env = with_jobs(environment_of(release)) | ({} if release == "vllm" else FIRST_RUNNER)
        command = PYTHON, JOBS / "vllm_offline.py", *(SCENARIOS if options else COMPARED)
        return Launch(tmp_path_factory, *command, options=options, env=env)

    return {name: (launch(name, ("--tool", "record")), launch(name, None)) for name in RELEASES}


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


def processes(launches, release, scenario):
    job = launches[release][0].job
    return by_process(job, job.ranges(), results_of(job)[scenario]["pids"])


def test_outputs_equal_an_unpatched_runs(launches, release):
    ours, plain = (results_of(each.job) for each in launches[release])
    for scenario in COMPARED:
        assert ours[scenario]["outputs"] == plain[scenario]["outputs"] != []


@pytest.mark.parametrize("scenario", ["tensor", "pipeline"])
def test_a_batch_has_one_number_in_the_engine_and_on_each_worker(launches, release, scenario):
    found = processes(launches, release, scenario)
    engine = found.pop(("engine", None))
    assert set(found) == {("engine_worker", 0), ("engine_worker", 1)}
    numbers = steps_in(engine)
    assert numbers == list(range(1, len(numbers) + 1))
    for scheduling in in_each_step(engine, "scheduling").values():
        assert scheduling.count(("schedule", None)) == 1
    for worker in found.values():
        assert steps_in(worker) == numbers
        assert forward_passes(worker)[:5] == ONE_REQUEST
        assert all(
            a.start < b.start for a, b in zip(steps_of(engine), steps_of(worker), strict=True)
        )
        sampled = in_each_step(worker, "sampling")
        for number, passes in in_each_step(worker, "forward").items():
            assert sampled[number].count(("sample", None)) == len(passes) <= 1
    assert in_each_step(found["engine_worker", 0], "forward") == in_each_step(worker, "forward")


def test_with_one_gpu_the_engine_does_the_work_itself(launches, release):
    ((who, ranges),) = processes(launches, release, "one_process").items()
    assert who == ("engine", 0)
    passes = forward_passes(ranges)
    assert passes[:5] == ONE_REQUEST
    assert "prefill+decode" in dict(passes)
    # Three prompts, and all but the last of each one's four new tokens.
    assert sum(tokens for _, tokens in passes) == 11 + 2 + 11 + 3 * 3


def test_a_pooling_models_steps_end_too(launches, release):
    found = processes(launches, release, "pooling")
    worker = found["engine_worker", 0]
    assert steps_in(worker) == steps_in(found["engine", None])
    assert forward_passes(worker) == [("prefill", 8), ("prefill", 3), ("prefill", 2)]
    # Each is over before the engine hears of it, and does not last until the next batch.
    updates = [r for r in found["engine", None] if r.name == "update_from_output"]
    passes = [r for r in worker if r.name == "prefill"]
    for step in steps_of(worker):
        if any(step.contains(each) for each in passes):
            assert step.end < updates[step.payload - 1].start


def test_idle_time_is_in_no_step(launches, release):
    for scenario, results in results_of(launches[release][0].job).items():
        for ranges in processes(launches, release, scenario).values():
            assert ranges[0].start < results["idle"] < ranges[-1].start
            assert [r for r in ranges if r.start < results["idle"] < r.end] == []


def test_weight_sync_lies_between_steps(launches, release):
    worker = processes(launches, release, "tensor")["engine_worker", 1]
    syncs = [r for r in worker if r.category == "weight_sync"]
    methods = "reload_weights", "start_weight_update", "update_weights", "finish_weight_update"
    assert names_in(syncs) == {f"Worker.{each}": 1 for each in methods}
    assert not any(step.contains(each) for step in steps_of(worker) for each in syncs)


def test_every_target_is_called(launches):
    current, older = (unused_targets("vllm", launches[name][0]) for name in RELEASES)
    assert current == {
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner._prepare_inputs",
        "vllm.v1.sample.sampler:Sampler.forward",
    }
    assert older == {
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs",
        "vllm.v1.engine.core:EngineCoreProc._handle_inputs_while_waiting",
        "vllm.v1.executor.uniproc_executor:AsyncOutputFuture.result",
    }


def test_a_fork_is_no_news_without_nsys(launches, release):
    assert "VLLM_WORKER_MULTIPROC_METHOD" not in launches[release][0].stderr
