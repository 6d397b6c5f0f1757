"""vLLM as a server, as a library that forks, and as verl's rollout engine."""

import http.client
import json
import os
import signal
import socket
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.agent.integrations.ray import clusters
from tests.engines.batches import (
    JOBS,
    ONE_REQUEST,
    STALL_AFTER,
    by_process,
    capture,
    forward_passes,
    phases,
    results_of,
    sit_idle,
    tables,
    with_jobs,
)
from tests.engines.jobs import tiny_llama
from tests.frameworks.launches import Launch, unused_targets
from tests.support.jobs import PYTHON, Job, steps_in
from tests.support.needs import LOOPBACK
from tests.support.nsys_tool import on_path, reports
from tests.support.watching import Watched, eventually, report_of

pytestmark = pytest.mark.timeout(900)

FIRST_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": 0}  # It starts faster.
WORKERS = [("engine_worker", 0), ("engine_worker", 1)]


def ask(address, path, body=None):
    """The answer of a server on that Unix socket, which reaches into its network namespace."""
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.read()


def complete(address, tokens):
    body = {"prompt": tiny_llama.LONG, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return json.loads(ask(address, "/v1/completions", body))["usage"]["completion_tokens"]


def flags(options):
    for name, value in options.items():
        if isinstance(value, bool):
            yield f"--{'' if value else 'no_'}{name}".replace("_", "-")
        else:
            yield f"--{name.replace('_', '-')}"
            yield json.dumps(value) if isinstance(value, dict) else value


@pytest.fixture(scope="module")
def server(tmp_path_factory, environment_of, nsys):
    job, sockets = Job(tmp_path_factory.mktemp("server")), tempfile.TemporaryDirectory()
    address = f"{sockets.name}/vllm"  # pytest's folders have too long a name for one.
    profiler = {"profiler": "torch", "torch_profiler_dir": str(job.folder / "traces")}
    options = {"uds": address, "tensor_parallel_size": 2, "profiler_config": profiler}
    model = tiny_llama.write(job.folder / "model")
    command = PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model
    watched = Watched(
        job,
        *("--strict", "--tool", "nsys", "--steps", "manual", "--watch"),
        *("--stall-after", STALL_AFTER, "--"),
        *("bash", "-c", 'exec "$@" >&2', "-", *command),
        *flags(tiny_llama.VLLM_OPTIONS | options),
        before=[LOOPBACK],
        env=with_jobs(environment_of("vllm")) | on_path(nsys),
    )

    def is_up():
        assert watched.process.poll() is None, watched.stderr
        return "Application startup complete" in watched.stderr

    try:
        eventually(is_up, 600)
        unused = sit_idle(watched)
        assert complete(address, 4) == 4
        idle = sit_idle(watched)
        asked = capture(job, 3)
        assert complete(address, 8) == 8
        os.kill(watched.process.pid, signal.SIGTERM)
        assert watched.process.wait(300) in (0, -signal.SIGTERM), watched.stderr
    finally:
        job.close()
        sockets.cleanup()
    return SimpleNamespace(job=job, said=watched.stderr, unused=unused, idle=idle, asked=asked)


def test_a_server_without_requests_has_not_stalled(server):
    for status, stalls in (server.unused, server.idle):
        assert (status["state"], stalls) == ("running", 0)
        found = {(each["role"], each["rank"]) for each in status["processes"]}
        assert found >= {("engine", None), *WORKERS}


def test_capture_gives_one_report_with_those_batches_of_every_process(server, nsys):
    (report,) = reports(server.job)
    found = by_process(server.job, nsys.ranges(report))
    assert set(found) == {("engine", None), *WORKERS}
    assert [steps_in(ranges) for ranges in found.values()] == 3 * [server.asked]
    assert all(forward_passes(found[each]) == ONE_REQUEST[1:4] for each in WORKERS)
    engine, workers = tables(report_of(server.job, env=on_path(nsys))).values()
    assert (engine["role"], workers["role"]) == ("engine", "engine_worker")
    assert phases(engine) >= {"scheduling", "waiting"}
    assert phases(workers) >= {"forward", "sampling", "communication"}


def test_its_own_profiler_is_noticed(server):
    assert "vLLM's own profiler (torch) is on too; drop its `profiler_config`" in server.said


def test_a_spawning_engine_gets_no_advice(server):
    assert "VLLM_WORKER_MULTIPROC_METHOD=" not in server.said


def test_a_forking_engine_is_told_the_setting_before_the_model_loads(job, nsys, environment_of):
    env = with_jobs(environment_of("vllm-for-verl")) | FIRST_RUNNER | on_path(nsys)
    command = "bash", "-c", 'exec "$@" >&2', "-", PYTHON, JOBS / "vllm_offline.py", "one_process"
    run = PYTHON, "-m", "autonvtx", "run", "--out", job.out, "--tool", "nsys", "--steps", "2-3"
    said = job.execute(LOOPBACK, *run, "--", *command, env=env, status=None).stderr
    before, _, after = said.partition("Starting to load model")
    assert "about to fork its engine" in before
    assert all("set VLLM_WORKER_MULTIPROC_METHOD=spawn" in part for part in (before, after))
    (table,) = report_of(job, env=on_path(nsys))["roles"]  # from the recorder beside nsys
    assert [each["step"] for each in table["steps"]] == [2, 3]


@pytest.fixture(scope="module")
def verl(tmp_path_factory, environment_of, nsys):
    env = with_jobs(environment_of("vllm-for-verl"), clusters.JOBS) | FIRST_RUNNER
    env |= {"VERL_USE_EXTERNAL_MODULES": "verl_on_cpu", "RAY_enable_worker_prestart": 0}
    command = PYTHON, JOBS / "verl_rollout.py"
    return Launch(tmp_path_factory, *command, options=("--steps", "3"), nsys=nsys, env=env)


def test_under_verl_the_window_is_the_controllers_step(verl, nsys):
    assert results_of(verl.job) == [4, 2, 3, 4, 5]
    assert "steps 1-4 counted by verl's global_steps" in verl.stderr
    assert "counted by vLLM" not in verl.stderr
    assert "vLLMHttpServer, followed by engine, engine_worker ranks 0-1" in verl.stderr
    (report,) = reports(verl.job)
    ranges = nsys.ranges(report)
    assert set(steps_in(ranges)) == {3}
    found = by_process(verl.job, ranges)
    batches = [r for r in found["engine", None] if (r.name, r.category) == ("batch", "rollout")]
    assert len(batches) >= len(ONE_REQUEST)
    for each in WORKERS:
        # Only step 3 asks for four tokens, apart from the validation before step 1.
        passes = [r for r in found[each] if (r.domain, r.category) == ("vllm", "forward")]
        assert [(r.name, r.payload) for r in passes] == ONE_REQUEST
        assert [r.name for r in found[each] if r.category == "weight_sync"] == [
            "update_weights_from_ipc"
        ]


def test_under_verl_the_report_has_their_time_as_rollout(verl, nsys):
    found = tables(report_of(verl.job, env=on_path(nsys)))
    assert [each["step"] for each in found["engine"]["steps"]] == [3]
    assert "rollout" in phases(found["engine"])
    assert phases(found["engine_worker"]) - {"gc", "other"} == {"rollout", "weight_sync"}
    assert [each["rank"] for each in found["engine_worker"]["ranks"]] == [0, 1]


def test_a_replicas_later_node_is_said_to_miss_windows(verl):
    assert "a rollout replica spans nodes" in verl.stderr


def test_verls_targets_for_vllm_are_called(verl):
    assert not [each for each in unused_targets("verl", verl) if "vllm" in each]
