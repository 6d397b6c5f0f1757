"""A value in a rule file, with its place. Scalars stay text until a key says what they mean."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar

from autonvtx.common.errors import UsageError
from autonvtx.common.spelling import did_you_mean

T = TypeVar("T")

LONGEST_TEXT = 10_000
_NULLS = ("~", "null", "Null", "NULL")
# What people reach for, where no spelling would lead to the key.
_SYNONYMS = {
    "function": "target",
    "functions": "target",
    "func": "target",
    "module": "target",
    "label": "name",
    "message": "name",
    "phase": "category",
    "disabled": "enabled",
}


class RuleFileError(UsageError):
    """An error that already names its file and line."""


class Node:
    def __init__(self, file: str, line: int, value: str | list[Node] | dict[str, Node]) -> None:
        self.file = file
        self.line = line
        self.value = value
        self.key = ""  # the key that holds it, or that holds its list
        self.plain = False  # a scalar without quotes, or a mapping in braces
        self.comment = ""  # what follows a plain scalar on its line

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_empty(self) -> bool:
        return self.plain and self.value == ""

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in _NULLS

    def error(self, cause: str) -> RuleFileError:
        return RuleFileError(f"{self.origin}: {cause}")

    def text(self) -> str:
        if isinstance(self.value, dict) and self.plain:
            raise self.error(
                f"{self.key} must be text, but YAML reads {{...}} as a mapping; put it in quotes"
            )
        if not isinstance(self.value, str):
            raise self.error(f"{self.key} must be text, not {self._shape()}")
        if self.is_empty and self.comment[1:2].strip():
            word = self.comment.split()[0]
            raise self.error(
                f'{self.key} has no value, because # starts a comment; write "{word}" in quotes'
            )
        if not self.value.strip() or self.is_null:
            raise self.error(f"{self.key} has no value; give one, or remove it")
        if len(self.value) > LONGEST_TEXT:
            raise self.error(f"{self.key} is longer than {LONGEST_TEXT:,} characters; shorten it")
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in self.value):
            raise self.error(f"{self.key} holds a NUL or half a character; remove that escape")
        return self.value.rstrip("\n")

    def read(self, parse: Callable[[str], T]) -> T:
        """`parse` of this scalar, with its complaint put at this place."""
        text = self.text()
        try:
            return parse(text)
        except UsageError as error:
            raise self.error(f"{self.key}: {error}") from None

    def items(self) -> list[Node]:
        """The entries of a list. Anything else stands for a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self, what: str) -> dict[str, Node]:
        if not isinstance(self.value, dict):
            raise self.error(f"{what} must be `key: value` lines, not {self._shape()}")
        return self.value

    def fields(self, what: str, known: Collection[str]) -> dict[str, Node]:
        """The entries of a mapping, all of them known, less those that are null."""
        entries = self.mapping(what)
        for key, node in entries.items():
            if key not in known:
                meant = _SYNONYMS[key] if _SYNONYMS.get(key) in known else key
                fix = did_you_mean(meant, known) or f"the keys are {', '.join(known)}"
                raise node.error(f"unknown key {quoted(key)} in {what}; {fix}")
        return {key: node for key, node in entries.items() if not node.is_null}

    def _shape(self) -> str:
        if isinstance(self.value, str):
            return quoted(self.value) if self.value else "nothing"
        return "a list" if isinstance(self.value, list) else "a mapping"


def optional(fields: dict[str, Node], key: str, parse: Callable[[str], T]) -> T | None:
    return fields[key].read(parse) if key in fields else None


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
