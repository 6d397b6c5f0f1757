"""Where a synchronise would harm the job, neither we nor torch's profilers make one for us.

`emit_nvtx` and `torch.profiler` are real. The job uses GPU 2, and leaves GPU 0 current.
"""

import pytest

from tests.support.fake_cuda import TORCH_STAND_IN, calls

pytestmark = [pytest.mark.torch, pytest.mark.parametrize("tool", ["nvtx", "torch"])]

# Each argument is `N=CODE`, to run inside step N.
TRAINING = """
import sys, threading, torch, stand_in
from stand_in import backend, busy, log, streams
stand_in.offer_cuda_to_the_profiler()
codes = dict(word.split("=", 1) for word in sys.argv[1:])
def train_step(number):
    log(f"step {number}")
    exec(codes.get(str(number), ""), globals())
for number in range(1, 10):
    try:
        train_step(number)
    except ValueError:
        pass
    except KeyError:
        sys.exit(1)
assert torch.cuda.synchronize is stand_in.synchronize
"""
USE_GPU = "1=stand_in.initialise()"


def waits(job, tool, steps, *codes, status=0):
    """The job's calls that wait for a GPU, by the step that had last begun its work."""
    job.write("stand_in.py", TORCH_STAND_IN)
    job.write("train.py", TRAINING)
    job.write("rules.yaml", "step: {target: '__main__:train_step'}")
    options = ("--tool", tool, "--shapes", "--rules", "rules.yaml", "--steps", steps)
    job.stderr = job.run(*options, "python", "train.py", *codes, status=status).stderr
    assert "internal error" not in job.stderr
    found, step = {}, 0
    for call in calls(job):
        if call.startswith("step"):
            step = int(call.split()[1])
        elif call.startswith(("synchronize", "query")):
            found.setdefault(step, []).append(call)
    return found


def captures(job):
    return calls(job).count("emit_nvtx ends") + len(list(job.out.glob("reports/*.json")))


def test_none_before_cuda_is_used_nor_in_a_graph_capture_nor_on_another_gpu(job, tool):
    elsewhere = "other = torch.cuda.graph.default_capture_stream = stand_in.Stream(2)"
    found = waits(
        job,
        tool,
        "1,3,5,7",
        "2=stand_in.initialise(); streams[2].is_capturing = True",
        f"4=streams[2].is_capturing = False; {elsewhere}; other.is_capturing = True",
        "6=other.is_capturing = False",
    )
    assert found == {6: ["synchronize 2"], 7: ["synchronize 2"]}
    assert captures(job) == {"nvtx": 3, "torch": 4}[tool]  # Shapes need CUDA.


def test_after_a_crash_the_gpu_is_only_asked_and_not_for_ever(job, tool):
    passing, fatal = "2=busy[0] = 2; raise ValueError", "5=busy[0] = 1e9; raise KeyError"
    found = waits(job, tool, "2,4-", USE_GPU, passing, fatal, status=1)
    assert set(found.pop(5)) == {"query 2"}
    assert found == {1: ["synchronize 2"], 2: ["query 2"] * 3, 3: ["synchronize 2"]}
    assert captures(job) == 2
    assert "the GPU was still busy after the job raised or ended" in job.stderr


def test_the_jobs_own_calls_still_synchronise(job, tool):
    # As a finaliser or a signal handler might, in the middle of our stop; and another thread.
    meddle = """2=
def stopped(original=backend._run_on_profiler_stop):
    backend._run_on_profiler_stop = original
    torch.cuda.synchronize(1)
    thread = threading.Thread(target=exec, args=("torch.cuda.synchronize(3)", vars(backend)))
    thread.start(), thread.join(), original()
backend._run_on_profiler_stop = stopped
"""
    own = "4=with torch.profiler.profile(): pass"
    found = waits(job, tool, "2,4-5", USE_GPU, meddle, own)
    assert found[2] == ["synchronize 2", "synchronize 1", "synchronize 3"]
    for_our_trace = ["synchronize 2"] if tool == "torch" else []
    assert found[4] == [*for_our_trace, "synchronize 0"]
