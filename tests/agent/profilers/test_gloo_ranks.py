"""Two real gloo ranks under torchrun and one nsys. Rank 1 is slowed after each all-reduce."""

import pytest

from tests.support.jobs import AUTONVTX
from tests.support.needs import LOOPBACK
from tests.support.nsys_tool import captured, on_path, reports

pytestmark = pytest.mark.torch

TRAINING = """
import os, sys, time, torch
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
codes = dict(word.split("=", 1) for word in sys.argv[1:])
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(9, 4)), 1):
    model(batch).sum().backward()
    time.sleep(0.05 + 0.25 * rank)
    exec(codes.get(str(step), ""))
    optimizer.step()
os.write(1, b"rank %d finished\\n" % rank)
torch.distributed.destroy_process_group()
"""
RENDEZVOUS = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
TORCHRUN = ("torchrun", "--nproc-per-node=2", *RENDEZVOUS)


def run(job, nsys, options, *codes, status):
    job.write("train.py", TRAINING)
    launcher = [*AUTONVTX, "run", "--out", job.out, "--tool", "nsys", *options, "--"]
    command = [LOOPBACK, *launcher, *TORCHRUN, "train.py", *codes]
    return job.execute(*command, env=on_path(nsys), status=status)


def test_every_window_is_whole_on_both_ranks_and_the_account_tells_the_rest(job, older_nsys):
    options = ["--steps", "2-3,4,+7-8,50", "--shapes", "--strict"]
    own_profiler = ("7=own = torch.profiler.profile(); own.start()", "8=own.stop()")
    done = run(job, older_nsys, options, *own_profiler, status=3)
    assert sorted(done.stdout.splitlines()) == ["rank 0 finished", "rank 1 finished"]
    assert captured(job, older_nsys) == {
        "steps-2-3": {0: [2, 3], 1: [2, 3]},
        "step-4": {0: [4], 1: [4]},
        "steps-7-8": {0: [7, 8], 1: [7, 8]},
    }
    phases = [r.category for r in older_nsys.ranges(reports(job)[0]) if r.domain == "torch"]
    assert [phases.count(each) for each in ("data", "backward", "optimizer")] == [2, 2, 2]
    account = [line for line in done.stderr.splitlines() if line.startswith("autonvtx: ")]
    assert len(account) <= 10
    for said in (
        "ranks 0-1; steps 1-9 counted by the torch optimizer",
        "window +7-8 captured steps 7-8 on ranks 0-1",
        "window 50 never opened: the job ended after step 9",
        "--shapes was left out: it needs a job that uses torch with CUDA",
        "compete for CUPTI",
    ):
        assert said in done.stderr


def test_a_rank_that_dies_in_an_open_window_leaves_a_readable_report(job, nsys):
    done = run(job, nsys, ["--steps", "3-"], "5=rank and os.kill(os.getpid(), 9)", status=1)
    (steps,) = captured(job, nsys).values()
    assert steps[0][:2] == steps[1][:2] == [3, 4]
    assert "gave up waiting" not in done.stderr
    assert "backward" in job.autonvtx("report", job.out, env=on_path(nsys)).stdout
