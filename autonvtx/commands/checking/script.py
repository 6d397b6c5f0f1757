"""A script's outline: a module with its functions and classes, but none of its code.

The agent's own search then works on it, and the script never runs.
"""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from autonvtx.common.errors import UsageError

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_DESCRIPTORS: dict[str, Any] = {
    "staticmethod": staticmethod,
    "classmethod": classmethod,
    "property": property,
    "cached_property": property,
}


class Outline:
    def __init__(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                tree = ast.parse(file.read(), path)
            symbols = symtable.symtable(ast.unparse(tree), path, "exec").get_symbols()
        except OSError as error:
            raise UsageError(f"cannot read the script {path}: {error.strerror}") from None
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not a script for this Python: {error}") from None
        self.module = ModuleType("__main__")
        # Classes that may have more members than the outline shows.
        self._open_classes: set[type] = set()
        vars(self.module).update(self._definitions(tree, ""))
        bound = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
        self._other_names = bound - set(vars(self.module))
        self._imports_all = any(isinstance(n, ast.alias) and n.name == "*" for n in ast.walk(tree))

    def binds(self, name: str) -> bool:
        """Whether an import or an assignment gives the name a value that only a run can show."""
        return name in self._other_names

    def may_have_more(self, owner: object) -> bool:
        if isinstance(owner, type):
            return not self._open_classes.isdisjoint(owner.__mro__)
        return self._imports_all

    def _definitions(self, scope: ast.AST, prefix: str) -> Iterator[tuple[str, object]]:
        for node in ast.iter_child_nodes(scope):
            if isinstance(node, _Function):
                yield node.name, _empty_function(node)
            elif isinstance(node, ast.ClassDef):
                yield node.name, self._empty_class(node, prefix)
            elif not isinstance(node, ast.expr):  # `if`, `try`, `with` and their like
                yield from self._definitions(node, prefix)

    def _empty_class(self, node: ast.ClassDef, prefix: str) -> type:
        qualname = prefix + node.name
        named = [vars(self.module).get(ast.unparse(base)) for base in node.bases]
        bases = tuple(base for base in named if isinstance(base, type))
        members = dict(self._definitions(node, f"{qualname}."))
        members.update(__module__="__main__", __qualname__=qualname)
        try:
            cls = type(node.name, bases, members)
        except TypeError:  # It needs a base or a keyword that the outline lacks.
            cls, bases = type(node.name, (), members), ()
        assigns = any(isinstance(statement, ast.Assign) for statement in node.body)
        if len(bases) < len(named) or node.decorator_list or assigns:
            self._open_classes.add(cls)
        return cls


def _empty_function(node: _Function) -> object:
    """Has the parameters' names, and nothing that is evaluated: no default, type or decorator."""
    given = node.args
    names = [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    names += [f"*{given.vararg.arg}"] if given.vararg else []
    names += [f"**{given.kwarg.arg}"] if given.kwarg else []
    scope: dict[str, Any] = {"__name__": "__main__"}
    exec(f"def {node.name}({', '.join(names)}): pass", scope)
    for decorator in node.decorator_list:
        if descriptor := _DESCRIPTORS.get(ast.unparse(decorator).rpartition(".")[2]):
            return descriptor(scope[node.name])
    return scope[node.name]
