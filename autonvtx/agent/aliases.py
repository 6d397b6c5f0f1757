"""Points a function's other holders at its wrapper.

A table filled at import, a `from a import f` that ran earlier, or a `partial(f)` would otherwise go
round the wrapper, compare unequal to it, and fail to pickle as "not the same object".
"""

from __future__ import annotations

import functools
import gc
import sys
from collections import OrderedDict
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

from autonvtx.agent import wrappers
from autonvtx.agent.targets import is_class, namespace_of

_MOST_LEVELS = 4
_MOST_FOR_REFERRERS = 40  # gc.get_referrers compares every reference with each of its arguments


class Swaps:
    """Old objects and their replacements."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
        self.pairs = {id(old): (old, new) for old, new in pairs}

    def add(self, old: Any, new: Any) -> None:
        self.pairs[id(old)] = old, new

    def __call__(self, value: Any) -> Any:
        pair = self.pairs.get(id(value))
        return pair[1] if pair else value

    def touches(self, values: Iterable[Any]) -> bool:
        return not self.pairs.keys().isdisjoint(map(id, values))


def rebind_names(owner: Any, swaps: Swaps) -> None:
    """A module's or class's own aliases, such as `__call__ = forward`."""
    for name, value in list(namespace_of(owner).items()):
        if id(value) in swaps.pairs:
            store(owner, name, swaps(value))


def store(owner: Any, name: str, value: Any) -> None:
    # Round any __setattr__ of the owner's own, which may refuse or have effects.
    if is_class(owner):
        try:
            type.__setattr__(owner, name, value)
        except TypeError:  # a metaclass written in C
            setattr(owner, name, value)
    else:
        object.__getattribute__(owner, "__dict__")[name] = value


def rebind_everywhere(swaps: Swaps, always: bool = False) -> None:
    """Searches the heap, but only for the objects whose reference count shows another holder."""
    usual = 0 if always else _usual_references()
    held = Swaps(pair for pair in swaps.pairs.values() if _references(pair) > usual)
    # C code compares builtins by identity, so only their copies by `from a import f` may change.
    others = Swaps(pair for pair in held.pairs.values() if not _are_functions(pair))
    if others.pairs:
        for name, module in list(sys.modules.items()):
            if not _is_ours(name) and others.touches(list(namespace_of(module).values())):
                rebind_names(module, others)
    level = Swaps(pair for pair in held.pairs.values() if _are_functions(pair))
    ours = {id(pair) for each in (swaps, held, level) for pair in each.pairs.values()}
    for _ in range(_MOST_LEVELS):
        if level.pairs:
            level = _rebind_holders(level, ours)
            ours |= {id(pair) for pair in level.pairs.values()}


def _are_functions(pair: tuple[Any, Any]) -> bool:
    return type(pair[0]) is FunctionType and type(pair[1]) is FunctionType


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in ("autonvtx", "wrapt")


def _references(pair: tuple[Any, Any]) -> int:
    return sys.getrefcount(pair[0])


@functools.cache
def _usual_references() -> int:
    """Those of a function that only our pair, its wrapper and its site hold."""
    return _references((lambda: None, None)) + 2


def _rebind_holders(swaps: Swaps, ours: set[int]) -> Swaps:
    """Changes the holders that can be changed, and returns replacements for those that cannot."""
    olds = tuple(old for old, _ in swaps.pairs.values())
    if len(olds) <= _MOST_FOR_REFERRERS:
        holders = gc.get_referrers(*olds)
    else:
        holders = [each for each in gc.get_objects() if swaps.touches(gc.get_referents(each))]
    own_cells = (wrappers.cell_of(new, wrappers.ORIGINAL) for _, new in swaps.pairs.values())
    skipped = {id(olds), id(holders), *ours, *map(id, own_cells)}
    rebuilt = Swaps()
    for holder in holders:
        if id(holder) not in skipped and not _is_ours(type(holder).__module__):
            new = _rebind(holder, swaps)
            if new is not None:
                rebuilt.add(holder, new)
    return rebuilt


def _rebind(holder: Any, swaps: Swaps) -> Any:
    kind = type(holder)
    if kind in (tuple, frozenset):
        return kind(map(swaps, holder))
    if kind in (staticmethod, classmethod):
        return kind(swaps(holder.__func__))
    if kind is MethodType:
        return MethodType(swaps(holder.__func__), holder.__self__)
    if kind is property:
        return property(swaps(holder.fget), swaps(holder.fset), swaps(holder.fdel), holder.__doc__)
    if kind is CellType:
        holder.cell_contents = swaps(holder.cell_contents)
    elif kind is FunctionType:
        holder.__defaults__ = swaps(holder.__defaults__)
    elif kind is functools.partial:
        state = swaps(holder.func), swaps(holder.args), holder.keywords, holder.__dict__
        holder.__setstate__(state)
    elif issubclass(kind, list):
        for index, item in enumerate(list.copy(holder)):
            list.__setitem__(holder, index, swaps(item))
    elif kind is set:
        stale = [item for item in holder if id(item) in swaps.pairs]
        holder.difference_update(stale)
        holder.update(map(swaps, stale))
    elif issubclass(kind, dict):
        _rebind_dict(holder, swaps)
    elif not is_class(holder):
        rebind_names(holder, swaps)
    return None


def _rebind_dict(table: dict[Any, Any], swaps: Swaps) -> None:
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    items = list(base.items(table))
    if _is_ours(dict.get(table, "__name__")) and "__spec__" in table:
        return
    if "__module__" in table and (owner := _class_with(table)):
        rebind_names(owner, swaps)  # Through the class, or its method cache would go stale.
        return
    if swaps.touches(key for key, _ in items):
        base.clear(table)  # to keep the order
    for key, value in items:
        if id(value) in swaps.pairs or not base.__contains__(table, swaps(key)):
            base.__setitem__(table, swaps(key), swaps(value))


def _class_with(namespace: dict[str, Any]) -> type | None:
    return next(filter(is_class, gc.get_referrers(namespace)), None)
