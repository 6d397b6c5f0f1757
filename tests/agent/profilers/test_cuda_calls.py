"""The calls that a window makes into CUDA, against stand-ins for CUDA alone."""

import shutil

import pytest

from tests.support import needs
from tests.support.fake_cuda import DRIVER_STAND_IN, TORCH_STAND_IN, calls
from tests.support.nsys_tool import under_nsys
from tests.support.stepping import WITH_RULES, as_ranks, train, write_stepping_job

TRAINING = """
import sys, torch, stand_in
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(7, 2)), 1):
    stand_in.initialise()
    model(batch).sum().backward()
    stand_in.log(f"step {step}")
    if sys.argv[1:] == [str(step)]:
        raise RuntimeError
    optimizer.step()
"""
USE_DRIVER = "0=import ctypes; ctypes.CDLL('./libcuda.so.1').makeContext()"


@pytest.fixture
def training(job):
    job.write("stand_in.py", TORCH_STAND_IN)
    job.write("train.py", TRAINING)
    return job


@pytest.fixture
def driver_job(job):
    compiler = shutil.which("cc") or needs.missing("a C compiler")
    job.write("driver.c", DRIVER_STAND_IN)
    job.execute(
        compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "driver.c"
    )
    return write_stepping_job(job)


@pytest.mark.torch
def test_each_window_starts_and_stops_once_after_a_synchronise_on_the_jobs_own_gpu(training):
    training.run(
        "--tool", "nvtx", "--shapes", "--steps", "1,3-4,6-", "python", "train.py", "7", status=1
    )
    opening = ["synchronize 2", "start 2", "emit_nvtx shapes=True"]
    closing = ["synchronize 2", "emit_nvtx ends", "stop 2"]
    assert (
        calls(training)
        == [
            *(*opening[1:], "step 1", *closing),  # CUDA came up inside this step.
            *("step 2", *opening, "step 3", "step 4", *closing),
            *("step 5", *opening, "step 6", "step 7", "query 2", *closing[1:]),  # It crashed.
        ]
    )


@pytest.mark.torch
def test_without_windows_the_profiler_is_left_alone(training):
    done = training.run("--tool", "nvtx", "--shapes", "python", "train.py")
    assert calls(training) == [f"step {number}" for number in range(1, 8)]
    assert "--shapes was left out: it works only inside the windows" in done.stderr
    assert "1 process ran outside any profiler" in done.stderr


@pytest.mark.torch
def test_an_nvtx_too_old_for_domains_falls_back_to_torchs(training):
    training.write("nvtx.py", "def push_range(message): raise AssertionError")
    done = training.run("--tool", "nvtx", "--steps", "2", "python", "train.py")
    made = calls(training)
    begun = [call.split(" ", 1)[1] for call in made if call.startswith(("push", "begin"))]
    assert begun[:2] == ["autonvtx: capture", "autonvtx: step 2"]
    phases = [name.partition(":")[0] for name in begun[2:]]
    assert phases == ["torch/data", "torch/forward", "torch/backward", "torch/optimizer"]
    assert made.count("pop") == 4
    assert made[-9:-5] == [
        "end autonvtx: step 2",
        "synchronize 2",
        "end autonvtx: capture",
        "stop 2",
    ]
    assert "too old for domains, so ranges went through torch.cuda.nvtx" in done.stderr


def test_with_neither_nvtx_nor_torch_the_loss_is_told(job):
    options = (*WITH_RULES, "--tool", "nvtx", "--strict", *train(2))
    done = write_stepping_job(job).run(*options, env={"NVTX_DISABLE": "1"}, status=3)
    assert "ranges were lost: NVTX_DISABLE switches the nvtx package off" in done.stderr
    assert "internal error" not in done.stderr


def test_a_job_without_torch_is_served_through_the_driver_on_selected_ranks(driver_job):
    ranks = as_ranks(*[train(6, 0, USE_DRIVER, "3=os.fork() and os.wait()")] * 2)
    driver_job.run(*WITH_RULES, "--tool", "nvtx", "--steps", "2-3,5", "--ranks", "1", *ranks)
    assert calls(driver_job, rank=0) == []
    assert calls(driver_job, rank=1) == ["synchronize", "start", "synchronize", "stop"] * 2


def test_as_such_a_job_ends_the_driver_is_only_asked(driver_job):
    driver_job.run(*WITH_RULES, "--tool", "nvtx", "--steps", "2-", *train(3, 0, USE_DRIVER))
    assert calls(driver_job) == ["synchronize", "start", "query", "query", "stop"]


def test_under_one_nsys_one_rank_gives_the_trigger_once_all_have_synchronised(driver_job, nsys):
    ranks = as_ranks(train(6, 0, USE_DRIVER), train(6, 0.2, USE_DRIVER))
    under_nsys(driver_job, nsys, *WITH_RULES, "--steps", "2-3,5", *ranks)
    triggers = ([c for c in calls(driver_job, rank) if c != "synchronize"] for rank in (0, 1))
    assert sorted(triggers) == [[], ["start", "stop"] * 2]
    made = calls(driver_job)
    assert made[: made.index("stop")].count("synchronize") >= 4
    assert made[-1] == "stop" and made.count("synchronize") == 8


def test_a_trigger_that_the_job_cannot_give_is_explained(job, nsys):
    options = ("--nsys-args=-c cudaProfilerApi", "--steps", "2", "--strict", *train(3))
    done = under_nsys(write_stepping_job(job), nsys, *WITH_RULES, *options, status=3)
    assert "nsys waited for the trigger cudaProfilerApi, which the job could not" in done.stderr
