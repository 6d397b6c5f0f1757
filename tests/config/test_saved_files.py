"""Rule files as people save them, and YAML's traps, under both of PyYAML's parsers."""

import codecs
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autonvtx.common.errors import UsageError
from autonvtx.plan import Window

TEXT = "# größe\nrules:\n  - target: m:f\n    name: größe {n}\ncapture:\n  steps: 3-4\n"
RULE = "rules:\n  - target: m:f\n    "


@pytest.fixture(autouse=True, params=["libyaml", "python"])
def parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)


def test_encodings_and_line_endings(load):
    expected = load(TEXT)
    assert expected.rules[0].name == "größe {n}"
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for ending in ("\n", "\r\n", "\r"):
            assert load(TEXT.replace("\n", ending).encode(encoding)) == expected
    assert load(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")) == expected
    assert load(TEXT.replace(" ", "\N{NO-BREAK SPACE}")) == expected
    assert load(f"{TEXT}---\n") == expected


@pytest.mark.parametrize("text", ["no", "1.10", "010", "10:20", "+3", "1e3", "2024-01-02", "a#b"])
def test_text_stays_as_written(load, text):
    (rule,) = load(f"domain: {text}\n{RULE}name: {text}  # why\n    category: {text}").rules
    assert (rule.domain, rule.name, rule.category) == (text, text, text)


def test_numbers_and_switches_mean_what_they_look_like(load):
    plan = load(f"{RULE}enabled: No\ncapture:\n  steps: [010, +3]\n  ranks: 010")
    assert plan.settings.windows == (Window(10, 10), Window(3, 3, relative=True))
    assert plan.settings.ranks == (10,)
    assert not plan.rules[0].enabled


def test_null_and_emptied_blocks_are_left_out(load):
    assert load(f"{RULE}name: null\n    color: ~").rules == load("rules:\n  - m:f").rules
    assert load("rules:\n  # - m:f\ncapture:\n").rules == ()


def test_an_empty_file_is_pointed_out(load, capfd):
    assert load("").rules == ()
    assert "app.yaml is empty" in capfd.readouterr().err


def test_anchors_and_merges(load):
    rules = load("""
        rules:
          - &first {target: m:f, category: &phase data, color: red}
          - {color: blue, <<: *first, target: m:g}
          - {target: m:h, name: *phase}
    """).rules
    assert [(r.selector.target, r.name, r.category, r.color) for r in rules[1:]] == [
        ("m:g", None, "data", 0x0000FF),
        ("m:h", "data", None, None),
    ]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (RULE + "color: #76b900\n    name: x", 3, 'write "#76b900"'),
        (RULE + "name: {split}", 3, "put it in quotes"),
        (RULE + "name: {split} pass", 3, "starts with { needs quotes"),
        (RULE + "name: {{split}}", 3, "in quotes"),
        (RULE + "name: batch #{i}", 3, 'write "batch #{i}"'),
        (RULE + "name: phase: one", 3, "a colon and a space needs quotes"),
        (RULE + "name: 'open\n    color: red\n", 3, "never closed"),
        (RULE + "name: x\n      color:red", 3, "joins this line and the next"),
        (RULE + "color:red\n    name: x", 3, "a space after a key's colon"),
        (RULE + "requires: >=2", 3, "needs quotes"),
        (RULE + "exclude: [*Norm.*]", 3, "starts with * needs quotes"),
        (RULE + "exclude: *Norm", 3, "starts with * needs quotes"),
        (RULE + "when: {mode: no}", 3, '"no" for text'),
        (RULE + "when: {version: 1.10}", 3, '"1.10" for text'),
        (RULE + "target: m:g", 3, "repeated (first on line 2)"),
        (RULE + "name: !!python/object/apply:os.mkdir [made]", 3, "'!!python/object/apply"),
        ("rules:\n  - {target: m:f, payload: x[0]}", 2, "needs quotes"),
        ("rules:\n\t- m:f", 2, "tabs"),
        ("rules:\n  - m:f\n    - m:g", 2, "indentation"),
        ("rules: [m:f]\nrules: [m:g]", 2, "repeated"),
        ("rules: [m:f]\n---\nrules: [m:g]", 2, "second document"),
        ("capture:\n  steps: 10:20", 2, "write 10-20"),
        ("```yaml\nrules: []\n```", 1, "Markdown"),
        ('[\n// why\n{"module": "m", "functions": []}]', 2, "comments start with #"),
        (TEXT.encode("latin-1"), 1, "save the file as UTF-8"),
        ("rules:\n\x1b", 2, "control character"),
        ("rules: &loop [*loop]", 1, "no finished &loop"),
    ],
)
def test_a_trap_is_named(refusal, text, line, cause):
    message = refusal(text)
    assert message.startswith(f"app.yaml:{line}: ") and cause in message
    assert not os.path.exists("made")


def test_limits(refusal):
    assert "1 MiB at most" in refusal("#" * (2**20 + 1))
    assert "more than 20 deep" in refusal("[" * 500_000)
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    assert "aliases written out" in refusal(f"a0: &a0 x\n{doubling}")
    assert "aliases written out" in refusal(f"a: &a {'x' * 9000}\nb: [{'*a, ' * 200}]")
    assert "longer than 10,000" in refusal(f"domain: {'x' * 10_001}")
    assert "too many" in refusal(
        f"rules: [{{target: [{'m:f, ' * 101}], exclude: [{'x, ' * 100}]}}]"
    )


def test_any_damage_gives_a_plan_or_an_error_with_a_place(load):
    pieces = st.sampled_from([*"\n\t :-#{}[]&*!|>'\"%,?\\", "<<: ", "~", '"\\U99999999"', "step: "])

    @given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 9), pieces), max_size=4))
    def damage(edits):
        text = TEXT
        for at, length, piece in edits:
            text = text[:at] + piece + text[at + length :]
        try:
            plan = load(text.encode())
        except UsageError as error:
            assert str(error).startswith("app.yaml:")
        else:
            assert len(plan.rules) <= 1

    damage()
