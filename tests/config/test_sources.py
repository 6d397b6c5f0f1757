import json
import os
import re

import pytest

from autonvtx.common.errors import UsageError
from autonvtx.config.resolve import resolve_plan


def loaded(*rules, **flags):
    plan = resolve_plan({"rules": list(rules), **flags}, {})
    return [(rule.selector.origin, rule.selector.pack) for rule in plan.rules]


@pytest.fixture
def files(write):
    for name in ("packs/torch.yaml", "packs/verl.yaml", "a.yaml", "b.yml"):
        write(name, "rules: [m:f]")


def test_packs_come_first(files):
    packs = [("torch.yaml:1", "torch"), ("verl.yaml:1", "verl")]
    assert loaded("b.yml", "verl", "a.yaml") == [*packs, ("b.yml:1", None), ("a.yaml:1", None)]


@pytest.mark.parametrize("name", ["verl", "packs/verl.yaml", "verl,./packs/verl.yaml"])
def test_a_named_pack_stays_a_pack_and_loads_once(files, name):
    assert loaded(name, builtin=False) == [("verl.yaml:1", "verl")]


def test_a_pack_beats_a_folder_of_its_name(files, write):
    write("verl/own.yaml", "rules: [m:f]")
    assert loaded("verl", builtin=False) == [("verl.yaml:1", "verl")]
    assert loaded("./verl", builtin=False) == [("./verl/own.yaml:1", None)]


@pytest.mark.parametrize("value", ["a.yaml:b.yml", "a.yaml, b.yml", ":a.yaml,b.yml:./a.yaml,"])
def test_several_in_one_value(files, value):
    assert loaded(value, builtin=False) == [("a.yaml:1", None), ("b.yml:1", None)]


def test_a_path_that_exists_is_not_split(files, write):
    odd = write("run 10:30/a,b.yaml", "rules: [m:f]")
    assert loaded(f"{odd}:a.yaml", builtin=False) == [(f"{odd}:1", None), ("a.yaml:1", None)]


def test_a_folder_gives_its_rule_files_in_order(write):
    for name in ("b.YML", "a.yaml", "._a.yaml", "notes.txt", "rules.schema.json", "c.yaml/d.yaml"):
        write(f"mine/{name}", "rules: [m:f]")
    assert loaded("mine") == [("mine/a.yaml:1", None), ("mine/b.YML:1", None)]


def test_a_pipe_is_a_rule_file(write):
    reading, writing = os.pipe()
    os.write(writing, b"rules: [m:f]")
    os.close(writing)
    assert loaded(f"/dev/fd/{reading}") == [(f"/dev/fd/{reading}:1", None)]
    os.close(reading)


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        ("b.yaml", "did you mean b.yml?"),
        ("a", "did you mean a.yaml?"),
        ("troch", "did you mean torch?"),
        ("nowhere/x.yaml", "one of the packs: torch, verl"),
        ("empty", "has no readable .yaml"),
        ("", "empty"),
        ("a\0b", "no rule file"),
    ],
)
def test_what_is_not_there_is_refused(files, value, fix):
    os.mkdir("empty")
    with pytest.raises(UsageError, match=f"^--rules: .*{re.escape(fix)}"):
        loaded(value)


def test_two_step_rules_are_refused(write):
    with pytest.raises(UsageError, match=r"b.yaml:1: a.yaml:1 has a step rule too"):
        loaded(write("a.yaml", "step: m:f"), write("b.yaml", "step: m:g"))


def test_resolving_the_real_packs_imports_little_and_finds_the_libraries(job):
    program = """
import json, sys
from autonvtx.config.resolve import resolve_plan
libraries = dict(resolve_plan({"steps": "3"}, {}).libraries)
print(json.dumps([libraries, sorted({"packaging", "difflib", "wrapt", "nvtx"} & set(sys.modules))]))
"""
    libraries, imported = json.loads(job.python("-c", program).stdout)
    assert imported == []
    assert os.path.isfile(os.path.join(libraries["wrapt"], "wrappers.py"))
