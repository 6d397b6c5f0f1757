import random
import re

from autonvtx.config.resolve import resolve_plan
from autonvtx.plan import Plan, Rule, Selector, transport


def test_a_plan_arrives_whole_in_characters_that_no_shell_minds():
    plan = resolve_plan({"steps": "3-4,+7,9-", "ranks": "0,2", "roles": "a*", "out": "a 'b'"}, {})
    variables = transport.to_variables(plan)
    assert transport.from_variables(variables) == plan
    assert all(re.fullmatch(r"[\w./,+-]+", value) for value in variables.values())


def test_a_huge_plan_is_split_into_variables_that_linux_accepts():
    names = (random.Random(seed).randbytes(16).hex() for seed in range(10_000))
    plan = Plan(rules=tuple(Rule(Selector(f"m{name}:f"), "app") for name in names))
    variables = transport.to_variables(plan)
    assert len(variables) > 1 and max(map(len, variables.values())) < 128 * 1024
    assert transport.from_variables(variables) == plan
