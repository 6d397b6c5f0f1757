import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autonvtx.plan import PHASES
from tests.report.builders import RunFolder
from tests.report.reading import document, in_ms, ranges_in_ms


def phases_of(run, ranges):
    """Time by phase in one step of 100 ms."""
    process = run.process()
    process.step(1, 0, 100)
    for category, start, end, *thread in ranges:
        process.range(f"{category}()", category, start, end, thread=thread[0] if thread else 1)
    return in_ms(document(run.write())["roles"][0]["host_ns"])


def test_the_innermost_phase_owns_the_time_and_the_rest_is_other(run):
    ranges = [
        ("optimizer", 10, 90),
        ("forward", 10, 30),
        (None, 12, 20),
        ("backward", 30, 70),
        ("communication", 50, 65),
    ]
    assert phases_of(run, ranges) == {
        "forward": 20,
        "backward": 25,
        "optimizer": 20,
        "communication": 15,
        "other": 20,
    }


@pytest.mark.parametrize(
    ("outer", "inner", "owner"),
    [
        ("data", "forward", "data"),
        ("evaluation", "forward", "evaluation"),
        ("evaluation", "data", "evaluation"),
        ("evaluation", "rollout", "evaluation"),
        ("evaluation", "checkpoint", "checkpoint"),
        ("checkpoint", "communication", "checkpoint"),
        ("rollout", "forward", "rollout"),
        ("rollout", "reward", "reward"),
        ("weight_sync", "communication", "weight_sync"),
        ("backward", "forward", "backward"),
        ("data", "gc", "gc"),
        ("checkpoint", "gc", "gc"),
        ("evaluation", "compile", "compile"),
        ("compile", "forward", "compile"),
        ("compile", "gc", "gc"),
        ("forward", "my attention", "my attention"),
        ("forward", "other", "other"),
    ],
)
def test_who_owns_a_phase_inside_another(run, outer, inner, owner):
    expected = {outer: 100} if owner == outer else {outer: 70, inner: 30}
    assert phases_of(run, [(outer, 0, 100), (inner, 10, 40)]) == expected


def test_a_background_thread_only_fills_the_gaps_of_the_stepping_thread(run):
    ranges = [("forward", 10, 50), ("data", 0, 70, 2), ("data", 30, 80, 3)]
    assert phases_of(run, ranges) == {"data": 40, "forward": 40, "other": 20}


def test_hooks_on_autograds_thread_count_inside_backward(run):
    ranges = [("backward", 0, 100), ("communication", 20, 30, 2), ("forward", 40, 50, 2)]
    assert phases_of(run, ranges) == {"backward": 90, "communication": 10}


def test_a_collection_on_another_thread_stops_the_stepping_one_too(run):
    ranges = [("evaluation", 0, 100), ("data", 0, 100, 2), ("gc", 20, 50, 2)]
    assert phases_of(run, ranges) == {"evaluation": 70, "gc": 30}


def test_another_threads_compilation_counts_only_while_backward_waits_for_it(run):
    ranges = [("forward", 0, 50), ("backward", 50, 100), ("compile", 40, 70, 2)]
    assert phases_of(run, ranges) == {"forward": 50, "backward": 30, "compile": 20}


def test_a_range_across_a_step_boundary_is_split(run):
    process = run.process()
    process.step(1, 0, 100)
    process.step(2, 100, 200)
    process.range("step()", "optimizer", 90, 105)
    steps = document(run.write())["roles"][0]["steps"]
    assert [in_ms(step["host_ns"])["optimizer"] for step in steps] == [10, 5]


def test_own_time_leaves_out_inner_ranges_of_the_same_thread_only(run):
    process = run.process()
    process.range("outer", None, 0, 100)
    process.range("inner", None, 10, 40)
    process.range("coroutine", None, 30, 50, overlaps=True)
    process.range("elsewhere", None, 0, 90, thread=2)
    own = {"outer": 60, "inner": 20, "coroutine": 20, "elsewhere": 90}
    assert ranges_in_ms(run.write(), "host_own_ns") == own
    assert ranges_in_ms(run.path, "host_total_ns") == own | {"outer": 100, "inner": 30}


def test_of_two_ranges_with_the_same_times_the_first_to_end_is_inside(run):
    assert phases_of(run, [("forward", 0, 100), ("optimizer", 0, 100)]) == {"forward": 100}


RANGES = st.tuples(
    st.sampled_from([*PHASES, None, "mine"]),
    st.integers(0, 99),
    st.integers(0, 60),
    st.integers(1, 3),
)


@settings(max_examples=40)
@given(st.lists(RANGES, max_size=12))
def test_any_ranges_count_once(ranges):
    ranges = [(phase, start, start + length, thread) for phase, start, length, thread in ranges]
    with tempfile.TemporaryDirectory() as folder:
        phases = phases_of(RunFolder(Path(folder)), ranges)
    in_a_phase = {
        t for phase, start, end, _ in ranges if phase for t in range(start, min(end, 100))
    }
    assert sum(phases.values()) == 100
    assert phases.get("other", 0) == 100 - len(in_a_phase)
