"""How much of `forward` ran without gradients."""

import os

import pytest

from tests.report.reading import document, in_ms, report
from tests.support.jobs import PYTHON


def no_grad(process, start, end, thread=1):
    process.range("forward", "forward", start, end, thread=thread)
    process.range("no_grad", None, start, end, thread=thread, domain="autonvtx")


def test_it_is_part_of_forward_in_and_between_steps_and_zero_on_other_ranks(run):
    for rank in (0, 1):
        process = run.process(rank=rank)
        for number, start in enumerate((0, 100), 5):
            process.step(number, start, start + 80)
            process.range("forward", "forward", start, start + 10)
        if rank == 0:
            no_grad(process, 84, 96)
            no_grad(process, 120, 160)
            process.range("all_gather", "communication", 130, 134)
    found = document(run.write())
    role = found["roles"][0]
    assert [in_ms(step["host_no_grad_ns"]) for step in role["steps"]] == [{}, {"forward": 18}]
    assert [in_ms(rank["host_no_grad_ns"]) for rank in role["ranks"]] == [{"forward": 18}, {}]
    assert in_ms(role["host_no_grad_between_steps_ns"]) == {"forward": 6}
    assert in_ms(role["host_ns"])["forward"] == 19
    assert {each["name"] for each in found["ranges"]} == {"forward", "all_gather"}
    assert "Without gradients: 60% of forward, 15.0 ms of host time a step" in report(run.path)


def test_a_pass_that_another_phase_or_the_stepping_thread_hides_does_not_count(run):
    process = run.process()
    process.step(1, 0, 100)
    process.range("evaluate", "evaluation", 0, 30)
    no_grad(process, 5, 25)
    process.range("forward", "forward", 40, 70)
    no_grad(process, 50, 75, thread=2)
    assert in_ms(document(run.write())["roles"][0]["host_no_grad_ns"]) == {"forward": 5}


def test_a_run_with_no_such_pass_does_not_mention_it(run):
    run.process().steps([[("forward", 10)]] * 3)
    assert "host_no_grad_ns" not in document(run.write())["roles"][0]
    assert "gradients" not in report(run.path)


TRAIN = """
    import time, torch
    from torch.utils.checkpoint import checkpoint
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)
        def forward(self, x):
            time.sleep(0.01)
            return checkpoint(self.layer, x, use_reentrant=True)
    model, x = Model(), torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    for mode in None, None, torch.no_grad, None, torch.inference_mode:
        if mode:
            with mode(): model(x), model(x)
        checkpoint(model, model(x), use_reentrant=True).sum().backward(); optimizer.step()
"""


@pytest.mark.torch
@pytest.mark.parametrize("tool", ["record", "torch", pytest.param("nsys", marks=pytest.mark.nsys)])
def test_a_real_loop_with_each_tool(job, tool, request, monkeypatch):
    if tool == "nsys":
        monkeypatch.setenv("PATH", str(request.getfixturevalue("nsys").path.parent), os.pathsep)
    job.write("train.py", TRAIN)
    job.run("--tool", tool, "--steps", "2-5", "--", PYTHON, "train.py")
    # The profiler's own file, as the run folder of nsys has the recorder's ranges too.
    found = document(next(job.out.rglob("*.nsys-rep"), job.out))
    steps = found["roles"][0]["steps"]
    times = [step["host_no_grad_ns"]["forward"] for step in steps]
    assert times[0] == times[2] == 0
    for at in (1, 3):
        assert 20e6 <= times[at] <= steps[at]["host_ns"]["forward"] - 20e6
    forwards = [each for each in found["ranges"] if each["category"] == "forward"]
    assert [(each["domain"], each["name"]) for each in forwards] == [("torch", "forward")]
