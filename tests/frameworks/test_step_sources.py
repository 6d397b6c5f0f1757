"""The ways of counting that packs rely on, in plain scripts."""

from tests.support.jobs import PYTHON, steps_in

RULES = """
step:
  - source: set-up
    priority: 1
    marks: [{target: loop:warm_up, on_call: begin}]
  - source: trainer
    priority: 2
    marks:
      - {target: loop:start, on_call: claim, finished: at}
      - {target: loop:uncounted, on_call: begin, on_return: end}
      - target: loop:Engine.step
        on_call: begin
        on_return: end
        finished: self.done
        stride: self.optimizers
"""
LOOP = """
def warm_up(): pass
def start(at): pass
def uncounted(): pass

class Engine:
    def __init__(self, optimizers=1):
        self.done, self.optimizers = 0, [None] * optimizers

    def step(self, by=1):
        self.done += by
"""


def run(job, script, steps):
    job.write("rules.yaml", RULES)
    job.write("loop.py", LOOP)
    job.write("train.py", f"from loop import *\n{script}")
    job.run("--rules", "rules.yaml", "--steps", steps, "--", PYTHON, "train.py")
    return job.ranges()


def opened_at(job):
    return [event["step"] for event in job.events("window") if event["state"] == "opened"]


def test_one_jump_of_the_counter_does_not_open_the_next_window_early(job):
    script = "engine = Engine()\nfor by in (1, 100, 1, 1, 1, 1): engine.step(by)"
    assert steps_in(run(job, script, "104")) == [104]
    assert opened_at(job) == [104]


def test_optimizers_that_take_turns_correct_the_first_guess(job):
    script = "engine = Engine(optimizers=2)\nfor _ in range(5): engine.step()"
    assert steps_in(run(job, script, "4")) == [4]
    assert opened_at(job) == [4]


def test_another_number_of_optimizers_is_a_new_guess(job):
    script = "Engine().step()\nengine = Engine(optimizers=3)\nfor _ in range(3): engine.step(3)"
    assert steps_in(run(job, script, "3")) == [3]
    assert opened_at(job) == [3]


def test_a_claim_says_where_counting_by_calls_goes_on_from(job):
    script = "start(100)\nfor _ in range(3): uncounted()"
    assert steps_in(run(job, script, "101-102")) == [101, 102]


def test_a_claim_drops_what_a_lower_source_took_for_a_step(job):
    ranges = run(job, "warm_up()\nstart(0)\nuncounted()", "1")
    assert [(r.name, r.payload) for r in ranges] == [("unfinished step", 1), ("step", 1)]
