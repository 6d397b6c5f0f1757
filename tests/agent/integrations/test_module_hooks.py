"""The hooks behind `--modules`: what the job must not notice, and where backward ranges end."""

import itertools

import pytest

from tests.support.jobs import Job, names_in
from tests.support.programs import both_ways

pytestmark = pytest.mark.torch

# Each case's model has a class of its own, which names its ranges.
PROGRAM = """
    import gc, sys, threading, weakref, torch
    from torch import nn
    from torch.utils._python_dispatch import TorchDispatchMode

    def model(name, forward, **children):
        module = type(name, (nn.Module,), {"forward": forward})()
        for child in children.items(): module.add_module(*child)
        return module

    torch.manual_seed(0)
    x, seen = torch.ones(2, requires_grad=True), []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)
    with Functions(), Operators():
        model("InModes", lambda self, x: x * 2)(x).sum().backward()
    model("Subclass", lambda self, x: x * 2)(x.as_subclass(Watched)).sum().backward()
    print(seen, x.grad, torch.utils.hooks.RemovableHandle.next_id)

    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.set_materialize_grads(False)
            return x * 2, x * 3
        @staticmethod
        def backward(context, first, second):
            print(first, second)
            return second
    model("FirstUnused", lambda self, x: Pair.apply(x))(x)[1].sum().backward()

    output = model("OwnHook", lambda self, x: x * 2)(x)
    output.register_hook(lambda gradient: gradient * 5)
    print(len(output._backward_hooks), torch.autograd.grad(output.sum(), x))

    gc.disable()
    saved = x.exp()
    alive = weakref.ref(saved)
    model("Dropped", lambda self, x: x.sin())(saved)
    del saved
    print(alive())

    def infer(hidden):
        with torch.inference_mode():
            print(model("Inferring", lambda self, x: self.a(x), a=nn.Tanh())(hidden))
    thread = threading.Thread(target=infer, args=(x * 2,)); thread.start(); thread.join()

    class Between(torch.autograd.Function):
        @staticmethod
        def forward(context, x): return x.clone()
        @staticmethod
        def backward(context, gradient): return between(gradient)
    def between(gradient): return gradient
    def forward(self, x):
        hidden = Between.apply(self.first(x))
        self.unused(x)
        return self.last(self.middle(hidden))
    layers = {name: nn.Tanh() for name in ("first", "unused", "middle", "last")}
    model("Gaps", forward, **layers)(x).sum().backward()

    def in_place(self, x):
        hidden = self.before(x)
        hidden.add_(Between.apply(x))
        return self.after(hidden)
    model("InPlace", in_place, before=nn.Linear(2, 2), after=nn.Tanh())(x).sum().backward()

    from torch._dynamo import compiled_autograd
    halves = model("Halves", lambda self, x: x.chunk(2))
    loss = halves(x)[1].sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
        halves(x)[1].sum().backward()
    print(x.grad)

    doubles = model("Doubles", lambda self, x: x * 2)
    first, second = doubles(x).sum(), doubles(x).sum()
    first.backward(retain_graph=True)
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        first.backward()
        second.backward()
    print(x.grad)

    def grows(step):
        for _ in range(50): step()
        before = sys.getallocatedblocks()
        for _ in range(1500): step()
        return sys.getallocatedblocks() - before > 1000
    lasting = x + 1
    keeps = model("Keeps", lambda self: self.a(lasting), a=nn.Identity())
    print(grows(keeps), grows(lambda: doubles(x).sum().backward()))

    chain = model("Chain", lambda self, x: self.a(x), a=nn.Sequential(*[nn.Tanh()] * 9))
    held = model("Held", lambda self, x: self.inner(x) * 2, inner=nn.Tanh())(x)
    losses = [chain(x), None]
    def keeps_its_loss():
        losses[1] = chain(x).sum()
        losses[1].backward()
    print(grows(keeps_its_loss))
    held.sum().backward()

    before = sys.getallocatedblocks()
    for _ in range(200):  # as in DataParallel, with the collector still off
        thread = threading.Thread(target=chain, args=(x,)); thread.start(); thread.join()
    print(sys.getallocatedblocks() - before > 3000)
"""


@pytest.fixture(scope="module")
def ranges(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("hooks"))
    job.write("train.py", PROGRAM)
    both_ways(job, "rules: [__main__:between]", "train.py", flags=["--modules"])
    return job.ranges()


def test_the_job_sees_no_difference_and_each_backward_has_its_range(ranges):
    names = names_in(ranges, "modules")
    for name in ("InModes", "Subclass", "FirstUnused", "OwnHook", "Held", "inner"):
        assert names[name] == names[f"{name} (backward)"] == 1
    for name in ("Dropped", "Inferring", "unused", "Halves"):
        assert names[name] and not names[f"{name} (backward)"]


def test_a_tensor_changed_in_place_between_two_modules_is_a_new_edge(ranges):
    named = {r.name: r for r in ranges}
    between = [r for r in ranges if r.name == "between" and named["InPlace (backward)"].contains(r)]
    assert len(between) == 1
    assert named["after (backward)"].end <= between[0].start


def test_hooks_are_withdrawn_after_their_window_has_closed(job):
    job.write(
        "train.py",
        """
        import torch
        from torch._dynamo import compiled_autograd
        class Halves(torch.nn.Module):
            def forward(self, x): return x.chunk(2)
        def step(): return Halves()(x)[1].sum()
        x = torch.ones(2, requires_grad=True)
        loss = step()
        with compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        print(x.grad)
        """,
    )
    flags = ["--modules", "--steps", "1", "--no-builtin"]
    both_ways(job, "step: {target: __main__:step}", "train.py", flags=flags)
    assert names_in(job.ranges(), "modules") == {"Halves": 1}


@pytest.mark.parametrize("shared_with", ["a step mark", "a proxy"])
def test_backward_ranges_where_others_are_on_the_modules_call(job, shared_with):
    job.write(
        "train.py",
        """
        import sys, torch, wrapt, autonvtx
        if sys.argv[1] == "a proxy":
            wrapt.wrap_function_wrapper(torch.nn.Module, "__call__", lambda f, _, a, k: f(*a, **k))
        rules = "mark.yaml" if sys.argv[1] == "a step mark" else None
        autonvtx.install(rules, modules=True, out="run")
        model = torch.nn.Linear(1, 1)
        for _ in range(5): model(torch.ones(1)).backward()
        """,
    )
    mark = "{target: torch.nn:Module.__call__, outermost: true, on_call: begin, on_return: next}"
    job.write("mark.yaml", f"step: {{source: forwards, marks: [{mark}]}}")
    job.python("train.py", shared_with)
    assert names_in(job.ranges(), "modules") == {"Linear": 5, "Linear (backward)": 5}


def test_an_operation_between_two_modules_belongs_to_their_parent(ranges):
    named = {r.name: r for r in reversed(ranges)}
    order = [
        named[n] for n in ("last (backward)", "middle (backward)", "between", "first (backward)")
    ]
    assert all(earlier.end <= later.start for earlier, later in itertools.pairwise(order))
    assert all(named["Gaps (backward)"].contains(each) for each in order)
