"""The syntax of argument paths (`batch['x'].shape[0]`) and of names that hold them in braces.

Nothing here is ever evaluated as code.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from autonvtx.common.errors import UsageError

_NAME = r"[^\W\d]\w*"
_LOOKUP = re.compile(
    rf"""\.(?P<attribute>{_NAME})
       | \[(?: (?P<index>-?\d{{1,18}}) | '(?P<single>[^']*)' | "(?P<double>[^"]*)"
             | (?P<bare>{_NAME}) )\]""",
    re.VERBOSE,
)
_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")
_ALLOWED_DUNDERS = ("__class__", "__name__", "__qualname__")


class Lookup(NamedTuple):
    key: str | int
    is_item: bool


class ArgumentPath(NamedTuple):
    argument: str
    lookups: tuple[Lookup, ...]


def parse_path(text: str) -> ArgumentPath:
    root = re.match(_NAME, text)
    if root is None:
        raise _not_a_path(text)
    lookups, at = [], root.end()
    while at < len(text):
        match = _LOOKUP.match(text, at)
        if match is None:
            raise _not_a_path(text)
        form = str(match.lastgroup)
        key = match[form]
        if form == "attribute" and key.startswith("__") and key not in _ALLOWED_DUNDERS:
            allowed = ", ".join(_ALLOWED_DUNDERS)
            raise UsageError(f"{text!r} reads {key}; of such names only {allowed} may be read")
        lookups.append(Lookup(int(key) if form == "index" else key, form != "attribute"))
        at = match.end()
    return ArgumentPath(root[0], tuple(lookups))


def parse_template(text: str) -> tuple[str | ArgumentPath, ...]:
    pieces: list[str | ArgumentPath] = []
    for match in _PIECE.finditer(text):
        if match[1] is not None:
            pieces.append(parse_path(match[1].strip()))
        elif match[0] in ("{", "}"):
            raise UsageError(f"{text!r} has a lone {match[0]}; write {match[0] * 2} for a brace")
        else:
            pieces.append(match[0][0] if match[0] in ("{{", "}}") else match[0])
    return tuple(pieces)


def literal_template(text: str) -> str:
    """The template that gives exactly `text`."""
    return text.replace("{", "{{").replace("}", "}}")


def _not_a_path(text: str) -> UsageError:
    return UsageError(
        f"{text!r} is not an argument with attributes or items, such as batch.shape[0] or "
        "config['lr']; calls, operators and format specs are not evaluated"
    )
