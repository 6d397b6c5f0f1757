import argparse
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autonvtx.commands.options import add_setting_flags, plan_from_arguments
from autonvtx.common.errors import UsageError
from autonvtx.config.resolve import resolve_plan
from autonvtx.config.settings import parse_steps
from autonvtx.plan import ALL_MODULE_LEVELS, Settings, Window


def settings(environ=None, **flags):
    return resolve_plan({"builtin": False, **flags}, environ or {}).settings


@pytest.mark.parametrize(
    ("given_as", "expected"),
    [
        ("10-12", "10-12"),
        (" 50 - 51 , 5,", "5,50-51"),
        ("100-", "100-"),
        ("+3-5", "+3-5"),
        ("+3-+5", "+3-5"),
        ("4-8,3-5", "3-8"),
        ("3-4,5-6", "3-4,5-6"),
        ("2-9,3-4,9", "2-9"),
        ("7,5-,3-5", "3-"),
        ("+3-5,4-6", "4-6,+3-5"),
        ("010", "10"),
        ("Manual", ""),
        (7, "7"),
        ([10, "20-21"], "10,20-21"),
        (range(10, 13), "10-12"),
        (range(1, 6, 2), "1,3,5"),
    ],
)
def test_steps(given_as, expected):
    assert ",".join(map(str, settings(steps=given_as).windows)) == expected


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 6)), min_size=1, max_size=6))
def test_merged_windows_hold_each_step_asked_for_once(spans):
    windows = parse_steps(",".join(f"{first}-{first + more}" for first, more in spans))
    steps = [step for window in windows for step in range(window.first, window.last + 1)]
    assert steps == sorted({first + at for first, more in spans for at in range(more + 1)})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("steps", "0-3", "counted from 1"),
        ("steps", "3-0", "counted from 1"),
        ("steps", "12-10", "did you mean 10-12?"),
        ("steps", "10:20", "write 10-20"),
        ("steps", "10\N{EN DASH}20", "write 10-20"),
        *(("steps", bad, "not a window") for bad in ("1.5", "-3", "1e3", "1_0", "3-+5", "²", True)),
        ("steps", "manual,3", "not a window"),
        ("steps", "9" * 5000, "not a window"),
        ("steps", "", "empty"),
        ("ranks", [], "empty"),
        ("ranks", "4-", "not a rank"),
        ("ranks", -1, "not a rank"),
        ("ranks", "7-4", "did you mean 4-7?"),
        ("ranks", "0-99999999999999", "more than 65,536"),
        ("ranks", ",".join(["0-999999999999999999"] * 20), "more than 65,536"),
        ("roles", ",", "empty"),
        ("modules", "python", "put -- before a command"),
        ("modules", -1, "not a depth"),
        ("tool", "nsy", "did you mean nsys?"),
        ("strict", "maybe", "neither on nor off"),
        ("out", "", "not a folder"),
        ("record_limit_mb", "0", "1 or more"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_names_its_flag_and_cause(name, value, cause):
    with pytest.raises(UsageError, match=f"^--{name.replace('_', '-')}: .*{re.escape(cause)}"):
        settings(**{name: value})


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match=r"^AUTONVTX_RANKS: 'x'"):
        settings({"AUTONVTX_RANKS": "x"})


def test_an_unknown_setting_is_refused():
    with pytest.raises(UsageError, match="did you mean steps"):
        settings(step="3")


def test_nothing_given_means_the_defaults():
    assert settings({"AUTONVTX_STEPS": "", "AUTONVTX_RULES": " "}, ranks=None) == Settings()


@pytest.mark.parametrize(
    ("value", "depth"),
    [(True, ALL_MODULE_LEVELS), ("all", ALL_MODULE_LEVELS), ("1", 1), (3, 3), (False, 0), ("0", 0)],
)
def test_modules(value, depth):
    assert settings(modules=value).modules == depth


def test_flags_variables_capture_blocks_and_python_values_mean_the_same(write):
    expected = Settings(
        (Window(3, 4),),
        (0, 4, 5),
        ("actor", "ref*"),
        True,
        2,
        True,
        "nsys",
        os.path.abspath("o"),
        True,
    )
    texts = {"steps": "3-4", "ranks": "4-5,0", "roles": "actor,ref*", "modules": "2"}
    texts |= {"tool": "nsys", "out": "o"}
    switches = ["discrete", "shapes", "strict"]
    parser = argparse.ArgumentParser()
    add_setting_flags(parser)
    words = [f"--{name}={text}" for name, text in texts.items()] + [f"--{s}" for s in switches]
    assert plan_from_arguments(parser.parse_args(words)).settings == expected

    texts |= dict.fromkeys(switches, "Yes")
    assert settings({f"AUTONVTX_{name.upper()}": text for name, text in texts.items()}) == expected

    block = "capture:\n" + "".join(f"  {name}: {text}\n" for name, text in texts.items())
    assert settings(rules=Path(write("a.yaml", block))) == expected

    values = {"ranks": {0, 4, 5}, "roles": ["actor", "ref*"], "out": Path("o"), "strict": True}
    assert settings(**{**texts, **values}) == expected


def test_a_flag_beats_a_variable_beats_the_later_capture_block(write):
    write("a.yaml", "capture: {steps: 1, ranks: [1], modules: 1, tool: nvtx, strict: true}")
    write("b.yaml", "capture: {steps: 2, ranks: [2], modules: 2}")
    environ = {"AUTONVTX_STEPS": "3", "AUTONVTX_RANKS": "all", "AUTONVTX_STRICT": "0"}
    environ |= {"AUTONVTX_RULES": "a.yaml:b.yaml", "AUTONVTX_RECORD_LIMIT_MB": "5"}
    assert settings(environ, steps="4") == Settings(
        (Window(4, 4),), ranks=None, modules=2, tool="nvtx", strict=False, record_limit_mb=5
    )


def test_bare_modules_leaves_the_command_alone(write):
    parser = argparse.ArgumentParser()
    add_setting_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args(["--modules", "--", "python", "3"])
    assert plan_from_arguments(arguments).settings.modules == ALL_MODULE_LEVELS
    assert arguments.command[-2:] == ["python", "3"]


def test_a_variable_in_the_singular_is_pointed_out(write, monkeypatch, capfd):
    monkeypatch.setenv("AUTONVTX_STEP", "3")
    assert plan_from_arguments(argparse.Namespace()).settings.windows is None
    assert "did you mean AUTONVTX_STEPS?" in capfd.readouterr().err
