"""Follows a target as far as it leads, to say what was probably meant."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

from autonvtx.agent.base.introspection import is_class, namespace_of
from autonvtx.agent.patching.targets import has_wildcard
from autonvtx.commands.checking.imports import modules_below
from autonvtx.config.nodes import closest


class DeadEnd(NamedTuple):
    owner: object  # the last thing that exists; None if not even the top-level module does
    cause: str
    guess: str | None  # a whole target

    def __str__(self) -> str:
        return f"{self.cause}; did you mean {self.guess}?" if self.guess else self.cause


def dead_end(target: str, modules: Mapping[str, object]) -> DeadEnd | None:
    """None if every name exists, as far as the first wildcard."""
    owner: object = None
    for part in re.finditer("[^.:]+", target):
        name, before = part[0], target[: max(part.start() - 1, 0)]
        if has_wildcard(name):
            return None
        wants_module = not before or ":" in target[part.end() :]
        if (module := modules.get(target[: part.end()])) is not None:
            owner = module
        elif not wants_module and name in members_of(owner):
            owner = inspect.getattr_static(owner, name)
        else:
            choices = [] if wants_module else members_of(owner)
            if ":" not in target[: part.start()] and (not before or type(owner) is ModuleType):
                choices += [below.rpartition(".")[2] for below in modules_below(before)]
            cause = f"{before} has no {name}"
            if wants_module:
                cause = f"there is no module {target[: part.end()]}"
            matches = [match for match in closest(name, choices) if match != name]
            guess = target[: part.start()] + matches[0] + target[part.end() :] if matches else None
            return DeadEnd(owner, cause, guess or _method_guess(owner, name, target, part.start()))
    return None


def members_of(owner: object) -> list[str]:
    scopes = [owner]
    if isinstance(owner, type):
        scopes = [cls for cls in owner.__mro__ if cls is not object]
    elif not isinstance(owner, ModuleType):
        scopes += type(owner).__mro__[:-1]
    return [name for scope in scopes for name in namespace_of(scope) if isinstance(name, str)]


def _method_guess(owner: object, name: str, target: str, at: int) -> str | None:
    """For a method that was named without its class."""
    if isinstance(owner, ModuleType) and target[at:] == name:
        for class_name, value in namespace_of(owner).items():
            if is_class(value) and name in vars(value):
                return f"{target[:at]}{class_name}.{name}"
    return None
