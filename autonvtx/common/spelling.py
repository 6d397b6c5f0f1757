"""The nearest name to a mistyped one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable


def closest(word: str, choices: Iterable[str], count: int = 1) -> list[str]:
    import difflib  # Only errors pay for it.

    # Of `Trainer` and `trainer`, the one that starts like the word comes last, and so is kept.
    ordered = sorted(choices, key=lambda choice: choice[:1] == word[:1])
    by_lower_case = {choice.lower(): choice for choice in ordered}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower_case, count, cutoff=0.7)
    return [by_lower_case[match] for match in matches]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    return "".join(f"did you mean {match}?" for match in closest(word, choices))


def respelled(target: str, at: int, choices: Collection[str]) -> str | None:
    """`target` with the nearest choice for the name that begins at `at`.

    A choice `Class.method` is for a method that was named without its class.
    """
    name = re.split("[.:]", target[at:])[0]
    near = closest(name, (choice for choice in choices if "." not in choice))
    near += [choice for choice in choices if choice.endswith(f".{target[at:]}")]
    guesses = (target[:at] + each + target[at + len(name) :] for each in near if each != name)
    return next(guesses, None)
