"""Imports the modules that a target could lie in, as a job would sooner or later."""

from __future__ import annotations

import fnmatch
import importlib
import importlib.util
import itertools
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator

from autonvtx.agent.patching.targets import Target, has_wildcard

_DEEPEST_PACKAGE = 12  # A link may lead a package back into itself.


class Importer:
    def __init__(self, script: str | None) -> None:
        self._script = script and os.path.realpath(script)
        self._errors: dict[str, BaseException | None] = {}
        self.script_names = {"__main__"}  # Rules may also name the script as a module.

    def load(self, target: Target) -> dict[str, BaseException]:
        """Returns the modules that exist but cannot be imported, with why."""
        errors = {}
        for pattern, qualname in target.splits:
            for name in self._names(pattern):
                error = self._import(name)
                if error is None:
                    _wake(sys.modules.get(name), qualname)
                elif not _is_absent(name, error):
                    errors[name] = error
        # A package's failure is that of everything in it.
        return {
            name: error
            for name, error in errors.items()
            if _parent(name) not in errors and name not in self.script_names
        }

    def _names(self, pattern: str) -> list[str]:
        if not has_wildcard(pattern):
            return [pattern]
        parts = itertools.takewhile(lambda part: not has_wildcard(part), pattern.split("."))
        package = ".".join(parts)
        if self._import(package) is not None:
            return [package]
        folders = getattr(sys.modules.get(package), "__path__", ())
        below = sorted(set(_walk(package, folders, _DEEPEST_PACKAGE)))
        return [name for name in below if fnmatch.fnmatchcase(name, pattern)]

    def _import(self, name: str) -> BaseException | None:
        if name not in self._errors:
            self._errors[name] = (self._import(_parent(name)) if "." in name else None) or (
                self._try_import(name)
            )
        return self._errors[name]

    def _try_import(self, name: str) -> BaseException | None:
        try:
            if name not in sys.modules and self._is_a_script(name):
                return IsAScript(name)
            importlib.import_module(name)
        except BaseException as error:  # SystemExit too, as from argparse at a module's top level
            return error
        return None

    def _is_a_script(self, name: str) -> bool:
        spec = importlib.util.find_spec(name)
        origin = spec and spec.origin and os.path.realpath(spec.origin)
        if origin and origin == self._script:
            self.script_names.add(name)
        return name in self.script_names or bool(origin and name.endswith(".__main__"))


class IsAScript(Exception):
    """Importing the module would run the job."""


def is_installed(package: str) -> bool:
    try:
        return package in sys.modules or importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def names_below(package: object) -> list[str]:
    """The names of a package's modules, or the top-level ones for None. Imports nothing."""
    if package is None:
        return [module.name for module in pkgutil.iter_modules()]
    return sorted({name[1:] for name in _walk("", getattr(package, "__path__", ()), 1)})


def _walk(package: str, folders: Iterable[str], depth: int) -> Iterator[str]:
    for folder in folders:
        names = {module.name for module in pkgutil.iter_modules([folder])}
        # pkgutil passes over folders with no __init__.py, which import all the same.
        inner = [name for name in next(os.walk(folder), ("", [], []))[1] if name.isidentifier()]
        for name in (names | set(inner)) - {"__main__", "__pycache__"}:
            yield f"{package}.{name}"
            if name in inner and depth > 1:
                yield from _walk(f"{package}.{name}", [os.path.join(folder, name)], depth - 1)


def _wake(module: object, qualname: str) -> None:
    """Makes a lazy package import what defines the name."""
    try:
        getattr(module, qualname.partition(".")[0])
    except (Exception, SystemExit):
        pass  # The search says what is missing.


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_absent(name: str, error: BaseException) -> bool:
    return isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
