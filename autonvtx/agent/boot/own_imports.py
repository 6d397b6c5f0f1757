"""Keeps the agent's imports and the job's apart, where the job has a `select.py` or a `token.py`.

On the start-up path: see `boot` for what may be imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_shadows: "list[tuple[str, frozenset[str]]]" = []


def _shadowed() -> "tuple[str, frozenset[str]]":
    """The script's folder, and the standard modules that files in it hide."""
    if not _shadows:
        program = sys.argv[0] if sys.argv else ""
        try:
            is_script = os.path.isfile(program) and "-m" not in sys.orig_argv[: -len(sys.argv) or 1]
            folder = os.path.dirname(os.path.realpath(program)) if is_script else os.getcwd()
            names = {entry.removesuffix(".py") for entry in os.listdir(folder)}
        except OSError:
            folder, names = "", set()
        hidden = frozenset(
            name
            for name in names & sys.stdlib_module_names
            if any(os.path.isfile(f"{folder}/{name}{end}") for end in (".py", "/__init__.py"))
        )
        _shadows.append((folder, hidden))
    return _shadows[0]


class OwnImports:
    """Inside this block, standard modules win over the job's files of the same names."""

    def __enter__(self) -> None:
        folder, self._names = _shadowed()
        if self._names:
            self._path = sys.path
            sys.path = [entry for entry in sys.path if os.path.realpath(entry) != folder]
            self._before = self._modules()
            for name, module in self._before.items():
                file = str(getattr(module, "__file__", ""))
                if file.startswith(f"{folder}/{name.partition('.')[0]}"):
                    del sys.modules[name]

    def __exit__(self, *exception: object) -> None:
        if self._names:
            sys.path = self._path
            for name in self._modules():
                del sys.modules[name]
            sys.modules.update(self._before)

    def _modules(self) -> "dict[str, Any]":
        loaded = list(sys.modules.items())
        return {name: module for name, module in loaded if name.partition(".")[0] in self._names}
