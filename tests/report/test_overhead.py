import re

import pytest

from autonvtx.plan import Plan, Rule, Selector
from tests.report.builders import RunFolder
from tests.report.reading import document


def overhead(folder):
    return [each for each in document(folder)["findings"] if each["kind"] == "overhead"]


@pytest.mark.parametrize(("range_ns", "found"), [(9_000, False), (11_000, True), (None, False)])
def test_the_rules_add_up_and_the_dearest_is_named(tmp_path, range_ns, found):
    rules = (
        Rule(Selector("lib:*", origin="rules.yaml:2"), "app"),
        Rule(Selector("lib:item", origin="rules.yaml:5"), "app", name="item {key}"),
    )
    run = RunFolder(tmp_path / "run", plan=Plan(rules=rules))
    for rank in range(2):
        process = run.process(rank=rank)
        for index, names in enumerate((["small"], ["item"])):
            process.event("functions", selector=index, names=names)
            process.event("cost", selector=index, range_ns=range_ns)
        process.steps([[("forward", 10)]] * 5, start=10)
        # These are also in the start-up and after the last step, where they cost no step anything.
        for start in range(0, 70, 10):
            for at, name in enumerate(["small"] * 20 + ["item a"] * 12 + ["item b"] * 18):
                process.range(name, None, start + at / 10, start + at / 10 + 0.01)
    findings = overhead(run.write())
    assert len(findings) == found
    for finding in findings:
        assert (finding["where"], finding["amount_ns"]) == ("rules.yaml:5", 550_000)
        assert "lib:item (rules.yaml:5) makes 30 ranges a step at 11.0 us each" in finding["text"]
        assert finding["text"].endswith("the most frequent is item b")


@pytest.mark.parametrize(("phase", "left_ms"), [(None, []), ("forward", [8])])
def test_their_cost_is_not_also_called_unlabelled(tmp_path, phase, left_ms):
    run = RunFolder(tmp_path / "run", plan=Plan(rules=(Rule(Selector("lib:tiny"), "app"),)))
    process = run.process()
    process.event("functions", selector=0, names=["tiny"])
    process.event("cost", selector=0, range_ns=140_000)
    process.steps([[(phase, 8), ("forward" if phase is None else None, 8)]] * 20)
    for start in (16 * step + 1 + call / 10 for step in range(20) for call in range(50)):
        process.range("tiny", None, start, start + 0.01)
    found = {each["kind"]: each for each in document(run.write())["findings"]}
    assert found.pop("overhead")["phase"] == (phase or "other")
    assert [round(each["amount_ns"] / 1e6) for each in found.values()] == left_ms


LIB = """
    def tiny(number):
        return number
    def big():
        return sum(range(400_000))
    def step(calls):
        for number in range(calls):
            tiny(number)
        return big()
"""
RULES = """
    step: {target: 'lib:step'}
    rules:
      - target: lib:big
      - target: lib:tiny
"""


@pytest.mark.parametrize("calls", [20, 40_000])
def test_a_hot_rule_in_a_real_job(job, calls):
    job.write("lib.py", LIB)
    job.write("rules.yaml", RULES)
    program = f"import lib; [lib.step({calls}) for _ in range(12)]"
    job.run("--rules", "rules.yaml", "--", "python", "-c", program)
    findings = overhead(job.out)
    assert len(findings) == (calls > 20) and len(job.events("cost")) == 1
    for finding in findings:
        assert re.search(r"lib:tiny \(\S*rules.yaml:4\) makes 40,000 ranges", finding["text"])
