"""`--modules` in C and in Python, on the same random models."""

import json
from pathlib import Path

import pytest

from autonvtx.agent.frameworks.modules import calls
from tests.support import needs
from tests.support.jobs import Job, recorded_ranges

pytestmark = pytest.mark.torch

PROGRAM = Path(__file__).parent / "programs" / "random_models.py"
CHECKED = {"PYTHONMALLOC": "debug"}  # Using freed memory then crashes.


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    needs.need_modules(calls.COMPILED)
    job, runs = Job(tmp_path_factory.mktemp("twins")), {}
    for twin in ("plain", "python", "compiled"):
        result = job.python(PROGRAM, twin, env=CHECKED)
        assert "internal error" not in result.stderr
        runs[twin] = {**json.loads(result.stdout), "folder": job.folder / twin}
    assert (runs["python"]["calls"], runs["compiled"]["calls"]) == (calls.__name__, calls.COMPILED)
    return runs


def events_in(run):
    ranges = [each for each in recorded_ranges(run["folder"]) if each.domain == "modules"]
    events = [(r.start, "begins", r.name) for r in ranges] + [
        (r.end, "ends", r.name) for r in ranges
    ]
    return [event[1:] for event in sorted(events)]


def test_both_give_the_same_ranges_in_the_same_order(runs):
    events = events_in(runs["python"])
    assert sum(name.endswith("(backward)") for _, name in events) > 1000
    assert events_in(runs["compiled"]) == events


@pytest.mark.parametrize("twin", ["python", "compiled"])
def test_gradients_are_unchanged_and_nothing_piles_up(runs, twin):
    assert runs[twin]["gradients"] == runs["plain"]["gradients"]
    assert runs[twin]["growth"] < runs["plain"]["growth"] + 20


@pytest.mark.parametrize("twin", ["python", "compiled"])
def test_a_fault_in_any_part_is_told_and_harms_nothing(job, runs, twin):
    result = job.python(PROGRAM, twin, "faulty", env=CHECKED)
    for doing in ("naming a module", "following a module's backward"):
        assert f"internal error while {doing}: ZeroDivisionError" in result.stderr
    faulty = json.loads(result.stdout)
    assert faulty["gradients"] == runs["plain"]["gradients"]
    assert faulty["growth"] < runs["plain"]["growth"] + 20


@pytest.mark.parametrize("twin", ["python", "compiled"])
def test_calls_that_end_out_of_order_as_with_greenlets(job, runs, twin):
    job.write(
        "serve.py",
        """
        import sys, threading, torch, autonvtx
        from autonvtx.agent.frameworks.modules import calls, ranges
        from autonvtx.agent.patcher import site_of
        if sys.argv[1] == "python": ranges._calls = calls
        autonvtx.install(modules=True, builtin=False, out="run")
        module, models = torch.nn.Identity(), []
        ranges.Passes.end_failed = lambda _: models.append(1)
        module(None)
        probe = site_of(torch.nn.Module.__call__).probe
        def serve():
            outer = probe.enter((module,), {})
            for _ in range(8000):
                middle, inner = probe.enter((module,), {}), probe.enter((module,), {})
                probe.leave(outer); probe.leave(inner)
                outer = middle
            probe.leave(outer)
            del outer, middle, inner
            module(None)
        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=serve); thread.start(); thread.join()
        print(len(models))
        """,
    )
    assert job.python("serve.py", twin, env=CHECKED).stdout == "3\n"
