"""`--gpu-time` in a real torch loop, on a stand-in GPU that runs behind the host."""

from statistics import median

import pytest

from autonvtx.report.readers import stream_times
from autonvtx.run_folder.reader import read_run
from tests.report.reading import document, in_ms
from tests.support.async_cuda import ASYNC_GPU
from tests.support.jobs import Job

pytestmark = pytest.mark.torch

# One process takes all the cases, each into a run folder of its own.
CASES = """
import gc, os, time, torch, autonvtx, gpu
from autonvtx.agent.profilers import stream_timer

class Data(torch.utils.data.Dataset):
    def __init__(self, count, seconds): self.count, self.seconds = count, seconds
    def __len__(self): return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(2)

class Model(torch.nn.Linear):
    def forward(self, batch, scale):
        gpu.launch(20 * scale)
        loss = super().forward(batch).sum()
        loss.register_hook(lambda gradient: gpu.launch(40 * scale))
        return loss

def train(name, count=8, loading=0, scale=0.01, after=lambda step: None, **options):
    autonvtx.install(gpu_time=True, out=name, **options)
    model = Model(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(count, loading)), 1):
        model(batch, scale).backward()
        after(step)
        optimizer.step()
    gpu.State.broken = False
    gpu.wait()
    autonvtx.uninstall()

def capture(step):
    gpu.State.capturing = step == 4

def fork(step):
    if step == 3 and not os.fork():
        gc.collect()
        Model(2, 2)(torch.ones(2), 0)
        os._exit(0)

def hang(step):
    if step == 2:
        gpu.paused.acquire()
    if step == 12:
        gpu.paused.release()
    if step >= 12:
        gpu.wait()

train("cpu")
gpu.initialise()
train("ahead", loading=0.015, scale=2)
train("starved", loading=0.04, after=fork)
os.wait()
train("graph", after=capture)
train("windows", steps="3-4,7")
train("watched", steps="3-4", watch=True)
train("broken", after=lambda step: setattr(gpu.State, "broken", step >= 4))
stream_timer.LARGEST_FILE, stream_timer.MOST_EVENTS, gpu.State.events = 2048, 40, 0
train("bounded", count=60, after=hang)
print(gpu.State.events)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("gpu_time"))
    job.write("gpu.py", ASYNC_GPU)
    job.events_made = int(job.python(job.write("train.py", CASES)).stdout)
    return job


def timed(folder):
    steps = document(folder)["roles"][0]["steps"]
    return {step["step"]: in_ms(step["stream_ns"]) for step in steps if step.get("stream_ns")}


def notes(folder):
    return [note["text"] for log in read_run(folder).processes for note in log.all("note")]


def test_it_never_waits_initialises_cuda_or_touches_a_capture(runs):
    faults = runs.folder / "faults.log"
    assert not faults.exists(), faults.read_text()


def test_off_cuda_it_costs_one_note(runs):
    assert ["timed nothing" in note for note in notes(runs.folder / "cpu")] == [True]
    assert timed(runs.folder / "cpu") == {}


def test_phases_have_their_kernels_time_and_hidden_loading_is_no_finding(runs, monkeypatch):
    # In a run that spans two stretches, the allowance for drift would scale these exact times.
    monkeypatch.setattr(stream_times, "_STRETCH_NS", 2**62)
    steps = timed(runs.folder / "ahead")
    assert set(range(2, 9)) <= set(steps)
    medians = [median(s.get(p, 0) for s in steps.values()) for p in ("data", "forward", "backward")]
    assert medians == pytest.approx([0, 40, 80], abs=0.01)
    summary = document(runs.folder / "ahead")
    assert in_ms(summary["roles"][0]["host_ns"])["data"] >= 15
    assert "slow_data" not in [finding["kind"] for finding in summary["findings"]]


def test_loading_that_starves_the_gpu_is_one(runs):
    findings = {each["kind"]: each for each in document(runs.folder / "starved")["findings"]}
    assert "in stream time" in findings["slow_data"]["text"]


def test_steps_with_a_graph_capture_are_left_out_and_said_to_be(runs):
    assert set(timed(runs.folder / "graph")) - {1} == {2, 3, 6, 7, 8}
    assert ["CUDA graph" in note for note in notes(runs.folder / "graph")] == [True]


def test_windows_are_timed_whole(runs):
    steps = timed(runs.folder / "windows")
    assert list(steps) == [3, 4, 7]
    assert all(step["backward"] >= 0.4 for step in steps.values())


def test_under_watch_steps_are_timed_in_and_out_of_windows(runs):
    steps = timed(runs.folder / "watched")
    assert all(steps[number]["backward"] >= 0.4 for number in range(2, 9))


def test_a_cuda_error_ends_the_timing_and_not_the_job(runs):
    assert ["illegal memory" in note for note in notes(runs.folder / "broken")] == [True]
    assert len(document(runs.folder / "broken")["roles"][0]["steps"]) == 8


def test_events_and_the_file_are_bounded_and_keep_the_latest_steps(runs):
    (path,) = (runs.folder / "bounded").glob("processes/*.stream")
    assert (runs.events_made, path.stat().st_size) == (40, 2040)
    assert ["phase changes behind" in note for note in notes(runs.folder / "bounded")] == [True]
    steps = timed(runs.folder / "bounded")
    assert list(steps) == list(range(min(steps), 61)) and 40 < min(steps) < 56
    assert all(step["forward"] >= 0.2 for step in steps.values())
