"""Coasting must leave the tool, the progress file and the counter as the long way does."""

import itertools
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from autonvtx.agent import capture, coast
from autonvtx.agent.identity import Identity
from autonvtx.agent.journal import Journal
from autonvtx.agent.sites import Switchboard
from autonvtx.agent.steps import Reading, StepCounter
from autonvtx.agent.tools.base import Tool
from autonvtx.plan import Plan, Settings, StepSource, Window
from autonvtx.run_folder import layout, requests
from autonvtx.run_folder.reader import read_progress

SOURCE, HIGHER = StepSource("optimizer", 10, ()), StepSource("trainer", 20, ())
SECOND = 10**9


class Process:
    """The real counter, capture and journal, on a clock that only the test moves."""

    def __init__(self, folder, windows, coasts):
        settings = Settings(windows=windows, out=str(Path(folder, "run")))
        self.journal, self.coasts = Journal(Plan(settings, run_id="run")), coasts
        self.tool = mock.create_autospec(Tool, instance=True)
        self.tool.awaits_device.return_value = False
        identity = Identity(settings, self.journal, [])
        self.capture = capture.Capture(
            settings, Switchboard(), self.tool, identity, self.journal, True
        )
        self.counter = StepCounter(SOURCE, [self.capture])
        self.now, self.turns_coasted = SECOND, 0

    def turn(self):
        counter = self.counter
        self.now += 1
        if self.coasts and counter.coast and counter.coast.turn():
            self.turns_coasted += 1
        elif not (self.coasts and counter.advance(SOURCE)) and counter.end():
            counter.begin()

    def do(self, action):
        if action == "turn":
            self.turn()
        elif action == "wait":
            self.now += SECOND
        elif action == "request":
            number = self.progress().finished
            requests.add(self.journal.folder, Window(number + 2, number + 3))
            self.now += SECOND
        elif action == "outrank":
            self.counter.claim(HIGHER)
        elif isinstance(action, str):
            getattr(self.counter, action)()
        elif action < 0:
            if self.counter.claim(SOURCE):
                self.counter.go_on_from(-action)
        else:
            self.counter.begin(Reading(finished=action))
        return self.progress()

    def progress(self):
        return read_progress(Path(self.journal.stem + layout.PROGRESS_SUFFIX))


def play(windows, actions, coasts):
    with tempfile.TemporaryDirectory() as folder:
        process = Process(folder, windows, coasts)
        with (
            mock.patch.object(capture, "monotonic_ns", lambda: process.now),
            mock.patch.object(coast, "monotonic_ns", lambda: process.now),
            mock.patch.object(process.journal, "event", wraps=process.journal.event) as event,
        ):
            progress = [process.do(action) for action in ("begin", *actions, "abandon")]
            process.capture.job_ends()
    seen = progress, process.tool.method_calls, event.call_args_list, process.counter.executed
    return seen, process.turns_coasted


def window(first, length, relative):
    return Window(first, None if length is None else first + length, relative)


WINDOW = st.builds(window, st.integers(1, 30), st.none() | st.integers(0, 6), st.booleans())
OTHER = st.sampled_from(["begin", "end", "abandon", "catch_up", "wait", "request", "outrank"])
STRETCH = st.tuples(st.integers(0, 12), OTHER | st.integers(-20, 20))


@given(st.none() | st.lists(WINDOW, max_size=3).map(tuple), st.lists(STRETCH, max_size=6))
def test_coasting_changes_nothing(windows, stretches):
    actions = list(itertools.chain(*(["turn"] * turns + [other] for turns, other in stretches)))
    assert play(windows, actions, coasts=True)[0] == play(windows, actions, coasts=False)[0]


def test_most_steps_coast_outside_a_window_and_inside():
    windows, actions = (Window(100, 199),), ["turn"] * 300
    seen, coasted = play(windows, actions, coasts=True)
    assert seen == play(windows, actions, coasts=False)[0]
    assert coasted > 290


def test_a_coast_outlasts_looks_that_find_nothing_and_ends_for_a_request():
    actions = [*["turn"] * 5, "wait", *["turn"] * 5]
    assert play((), actions, coasts=True)[1] == 9
    actions += ["request", *["turn"] * 5]
    seen = play((), actions, coasts=True)[0]
    assert seen == play((), actions, coasts=False)[0]
    assert mock.call.start() in seen[1]


def test_a_coast_of_slow_steps_ends_to_look_for_the_rank():
    assert play((), ["turn", *["wait", "turn"] * 10], coasts=True)[1] == 8


def test_a_request_is_read_again_after_a_failed_read(tmp_path):
    process = Process(tmp_path, (), coasts=True)
    process.do("begin")
    requests.add(process.journal.folder, Window(5, 6))
    with mock.patch.object(requests, "open", side_effect=OSError, create=True):
        assert process.capture._requests.news(process.counter.step) == []
    assert process.capture._requests.have_changed()
    assert process.capture._requests.news(process.counter.step) == [Window(5, 6)]
    assert not process.capture._requests.have_changed()
