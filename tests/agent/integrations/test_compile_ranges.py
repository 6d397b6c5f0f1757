"""torch.compile's compilations."""

import json

import pytest

from tests.support.programs import both_ways

pytestmark = [pytest.mark.torch, pytest.mark.slow]

# Step 3 has a new shape. Collections fall inside the compiled code and its graph break.
TRAIN = """
    import gc, torch
    from torch._dynamo.utils import counters
    from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
    weight = torch.ones(1, requires_grad=True)
    @torch.compile(backend="aot_eager", dynamic=False)
    def scaled(x):
        y = x * weight
        gc.collect()
        return y.sum()
    @torch.compile(backend="eager", dynamic=True, fullgraph=True)
    def whole(x): return x.sin(), [[] for _ in range(9)]
    optimizer, loader = torch.optim.SGD([weight]), torch.utils.data.DataLoader([2, 2, 3, 3, 2])
    gc.freeze()
    for step, size in enumerate(loader, 1):
        if step == 4:
            gc.set_threshold(1)
            torch.compiler.set_stance("fail_on_recompile")
        x = torch.ones(int(size))
        whole(x), scaled(x).backward(), optimizer.step()
    print(weight.item(), dict(counters["frames"]), dict(counters["stats"]), FRAME_COMPILE_COUNTER)
"""


def test_a_recompilation_names_its_function_and_nothing_more_is_compiled(job):
    path = job.write("train.py", TRAIN)
    assert "Exception ignored" not in both_ways(job, "rules: []", path).stderr
    ranges = job.ranges(extras=True)
    by_step = {
        step: {r.name for r in ranges if r.category == "compile" and r.step == step}
        for step in range(1, 6)
    }
    assert {f"compile scaled ({path}:5)", "compile backward"} <= by_step[1]
    assert {f"recompile scaled ({path}:5)", "compile backward"} <= by_step[3]
    assert not any(name.startswith("recompile") for name in by_step[1])
    assert by_step[2] == by_step[4] == by_step[5] == set()
    assert {r.step for r in ranges if r.name == "gc (full)"} >= {1, 2, 3, 4, 5}
    report = json.loads(job.autonvtx("report", job.out, "--format", "json").stdout)
    compiling = [step["host_ns"]["compile"] > 0 for step in report["roles"][0]["steps"]]
    assert compiling == [True, False, True, False, False]
    # The compiled graph is a module that runs inside an autograd.Function.
    assert "host_no_grad_ns" not in report["roles"][0]
