"""The torch pack in one process, and `--modules`."""

import itertools

import pytest

from tests.support.jobs import Job, names_in, recorded_ranges, steps_in
from tests.support.programs import instrumented

pytestmark = pytest.mark.torch

# One interpreter serves every case, each under an `install()` of its own.
NOTEBOOK = """
    import contextlib, io, torch, autonvtx
    from torch import nn

    @contextlib.contextmanager
    def case(name, rules=None, **options):
        autonvtx.install(rules, out=name, **options)
        yield
        autonvtx.uninstall()

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.out = (nn.Linear(4, 4) for _ in range(3))
        def forward(self, x): return {"hidden": x + self.out(self.query(x) * self.key(x))}
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(), Layer()])
        def forward(self, x):
            for layer in self.layers: x = layer(x)["hidden"]
            return x
    model = Model()
    def train(optimizer, steps=3, step=None):
        for x in torch.utils.data.DataLoader(torch.ones(steps, 4)):
            model(x).sum().backward()
            (step or optimizer.step)()

    early = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(early, 1)
    with case("late", steps="1-2"):
        train(early)

    with case("custom", steps="2"):
        class Lookahead(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(model.parameters(), {})
                self.inner = inner
            def step(self): self.inner.step()
        train(Lookahead(torch.optim.SGD(model.parameters())))

    with case("scaler", steps="2"):
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        for factor in float("inf"), 1, 1:
            scaler.scale(model(torch.ones(4)).sum() * factor).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 1)
            torch.save({}, io.BytesIO())
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()

    model = Model()
    with case("overruled", "overrule.yaml", steps="2"):
        train(torch.optim.RMSprop(model.parameters()))

    with case("compiled", steps="2-3"):
        optimizer = torch.optim.Adamax(model.parameters())
        train(optimizer, 4, torch.compile(optimizer.step, backend="eager"))

    for depth in 1, True:
        with case(f"modules-{depth}", modules=depth, steps="2"):
            train(torch.optim.SGD(model.parameters(), lr=0))
"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("torch"))
    job.write("notebook.py", NOTEBOOK)
    job.write(
        "overrule.yaml",
        """
        rules:
          - {target: torch.optim:RMSprop.step, name: mine}
          - {target: torch.autograd:backward, enabled: false}
          - {target: __main__:Model.__call__, name: model}
        """,
    )
    assert "internal error" not in job.python("notebook.py").stderr
    return lambda name: recorded_ranges(job.folder / name)


ONE_STEP = {"data": 1, "forward": 1, "backward": 1, "optimizer.step": 1}


def test_an_optimizer_and_scheduler_from_before_install(case):
    assert steps_in(case("late")) == [1, 2]
    assert names_in(case("late")) == dict.fromkeys(ONE_STEP, 2)


def test_a_custom_optimizer_around_another_counts_once(case):
    assert steps_in(case("custom")) == [2]
    assert names_in(case("custom")) == ONE_STEP


def test_scaling_clipping_and_saving_and_a_skipped_update_is_a_step(case):
    step, *ranges = case("scaler")
    assert step.payload == 2 and all(step.contains(r) for r in ranges)
    assert [(r.name, r.category) for r in ranges] == [
        ("GradScaler.update", "optimizer"),
        ("zero_grad", "optimizer"),
        ("forward", "forward"),
        ("backward", "backward"),
        ("GradScaler.unscale_", "optimizer"),
        ("clip_grad_value_", "optimizer"),
        ("torch.save", "checkpoint"),
        ("GradScaler.step", "optimizer"),
        ("optimizer.step", "optimizer"),
    ]


def test_a_users_rule_beats_the_packs_and_steps_are_still_counted(case):
    assert steps_in(case("overruled")) == [2]
    assert names_in(case("overruled"), "overrule") == {"model": 1, "mine": 1}
    assert names_in(case("overruled"), "torch") == {"data": 1}


def test_a_compiled_optimizer_still_counts_steps(case):
    assert steps_in(case("compiled")) == [2, 3]


def test_modules_to_a_depth(case):
    paths = ["Model", "layers.0", "layers.1"]
    assert set(names_in(case("modules-1"), "modules")) == {
        *paths,
        *(f"{p} (backward)" for p in paths),
    }


def test_modules_nest_forward_and_in_reverse_backward(case):
    ranges = case("modules-True")
    named = {r.name: r for r in ranges}
    leaves = [f"layers.{index}.{name}" for index in (0, 1) for name in ("query", "key", "out")]
    for suffix, phase, order in (
        ("", "forward", leaves),
        (" (backward)", "backward", leaves[::-1]),
    ):
        timed = [named[path + suffix] for path in order]
        assert all(a.end <= b.start for a, b in itertools.pairwise(timed))
        for path in leaves:
            assert named[path[:8] + suffix].contains(named[path + suffix])
            assert named[phase].contains(named[path + suffix])
    assert len(names_in(ranges, "modules")) == sum(names_in(ranges, "modules").values()) == 18


def test_the_first_step_begins_with_the_users_own_loading(job):
    job.write(
        "train.py",
        """
        import torch
        def load(): return torch.ones(1)
        model = torch.nn.Linear(1, 1)
        model(load())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(load()).backward(); optimizer.step()
        """,
    )
    instrumented(job, "rules: [__main__:load]", "train.py", flags=["--steps", "1"])
    assert [r.name for r in job.ranges()] == [
        "step",
        "load",
        "forward",
        "backward",
        "optimizer.step",
    ]
