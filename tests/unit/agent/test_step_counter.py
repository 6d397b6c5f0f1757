from hypothesis import given
from hypothesis import strategies as st

from autonvtx.agent.steps import Reading, StepCounter
from autonvtx.plan import StepSource

SOURCE = StepSource("optimizer", 10, ())


class Listener:
    def __init__(self, name, heard):
        self.name, self.heard = name, heard

    def step_begins(self, step):
        self.heard.append((self.name, step))

    def step_ends(self, step, finished, counts=True):
        self.heard.append((self.name, step, finished, counts))


def play(actions, short_way):
    heard = []
    counter = StepCounter(SOURCE, [Listener(name, heard) for name in "ab"])
    for action in actions:
        is_short = short_way and counter.is_counting_calls(SOURCE)
        if action == "next" and is_short:
            counter.advance()
        elif action == "next":
            if counter.end():
                counter.begin()
        elif action == "begin":
            if not is_short:
                counter.begin()
        elif action in ("end", "abandon"):
            getattr(counter, action)()
        elif action < 0:
            counter.go_on_from(-action)
        else:
            counter.begin(Reading(finished=action))
    return heard, counter.step, counter.executed


@given(st.lists(st.sampled_from(["next", "begin", "end", "abandon"]) | st.integers(-5, 5)))
def test_the_short_way_counts_as_the_long_one_does(actions):
    actions = ["begin", "next", *actions]
    assert play(actions, short_way=True) == play(actions, short_way=False)
