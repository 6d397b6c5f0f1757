"""What can be shown of the Ray support without starting Ray."""

import pickle
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autonvtx.agent.integrations.ray import environment, step_context
from autonvtx.plan import Plan, Rule, Selector, Settings, Window
from autonvtx.plan.selection import is_selected
from tests.support.jobs import PYTHON, steps_in

numbers = st.integers(1, 2**40)
windows = st.builds(Window, numbers, st.none() | numbers, st.booleans())


@given(st.text(), numbers, st.lists(windows).map(tuple), st.booleans())
def test_a_context_survives_as_text(source, number, windows, forwarded):
    context = step_context.StepContext(
        "job", "leader", 3, number, 1, source, 500, windows, forwarded
    )
    assert step_context.StepContext.from_text(context.to_text()) == context


@pytest.mark.parametrize("name", [b"positional", "keyword"])
def test_a_name_with_a_context_is_only_the_name_where_there_is_no_autonvtx(name):
    program = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)))"
    pickled = pickle.dumps(step_context.attached(name, "context"))
    shown = subprocess.check_output([PYTHON, "-I", "-S", "-c", program], input=pickled)
    assert shown.decode().strip() == repr(name)


@pytest.mark.parametrize("name", [b"positional", "keyword"])
def test_taking_a_context_leaves_the_plain_name(name, monkeypatch):
    monkeypatch.setattr(f"sys.{step_context.RECEIVER}", step_context.receive, raising=False)
    flat = pickle.loads(pickle.dumps([step_context.attached(name, "context"), 1]))
    assert flat == [name, 1]
    assert step_context.take(flat) == "context"
    assert (flat, type(flat[0])) == ([name, 1], type(name))
    assert step_context.take(flat) is None


@pytest.mark.parametrize(
    ("roles", "role", "expected"),
    [
        (["actor"], "actor_rollout_ref+critic", True),
        (["actor_rollout_ref"], "actor_rollout_ref+critic", True),
        (["rm", "crit*"], "actor_rollout_ref+critic", True),
        (["act"], "actor_rollout_ref+critic", False),
        (["controller"], None, False),
    ],
)
def test_a_colocated_worker_answers_to_each_of_its_roles(roles, role, expected):
    assert is_selected(Settings(roles=tuple(roles)), 0, role) is expected


def test_a_plan_that_would_keep_workers_from_starting_is_refused():
    targets = (f"m:f{hash((at, 0)):x}" for at in range(20_000))
    plan = Plan(rules=tuple(Rule(Selector(target), "mine") for target in targets))
    with pytest.raises(ValueError, match="too many"):
        environment.worker_variables(plan, "/spool")


@pytest.mark.parametrize(("version", "cause"), [("3.0.0", "not 2.40"), ("2.99.0", "_private")])
def test_an_unknown_ray_is_left_alone_and_the_account_says_so(job, version, cause):
    job.write("ray/__init__.py", f"__version__ = {version!r}\ndef init(): return 'started'")
    job.write("driver.py", "import ray\nprint(ray.init())")
    result = job.run("--strict", "--", PYTHON, "driver.py", status=3)
    assert result.stdout == "started\n"
    (line,) = (each for each in result.stderr.splitlines() if "cannot work with Ray" in each)
    assert version in line
    assert cause in line


@pytest.mark.framework("ray")
def test_check_sees_through_ray_remote(job):
    job.write(
        "app.py",
        """
        import ray

        @ray.remote
        def load(shard): ...

        @ray.remote
        class Learner:
            def learn(self): ...
        """,
    )
    job.write(
        "good.yaml", "rules: [{target: 'app:load', payload: shard}, 'app:Learner.*', 'app:l*']"
    )
    job.autonvtx("check", "--strict", "--no-builtin", "--rules", "good.yaml,ray")
    job.write("bad.yaml", "rules: ['app:Learner']")
    result = job.autonvtx("check", "--no-builtin", "--rules", "bad.yaml", status=1)
    assert "Learner is a class" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.framework("verl")
def test_where_verls_profiler_is_on_we_give_no_trigger(job, nsys):
    job.write("step.yaml", "step: __main__:train_step")
    job.write(
        "worker.py",
        """
        from verl.utils.profiler import DistProfiler, ProfilerConfig
        from verl.utils.profiler.config import NsightToolConfig

        def train_step(): ...

        DistProfiler(0, ProfilerConfig(tool="nsys", enable=False), NsightToolConfig())
        train_step()
        DistProfiler(0, ProfilerConfig(tool="nsys", enable=True), NsightToolConfig())
        train_step()
        train_step()
        """,
    )
    trigger = ("-c", "nvtx", "-p", "capture@autonvtx", "--capture-range-end=repeat")
    command = (*nsys.profile("report", *trigger), PYTHON, "worker.py")
    result = job.run("--rules", "step.yaml", "--steps", "1,3", "--", *command)
    assert "so it alone starts and stops the profiler" in result.stderr
    assert [steps_in(nsys.ranges(path)) for path in job.folder.glob("*.nsys-rep")] == [[1]]
