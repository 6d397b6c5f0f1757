"""Looks at the job's objects without running any of their code."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

MISSING: Any = object()
_IMMUTABLE_TYPE_FLAG, _HEAP_TYPE_FLAG = 1 << 8, 1 << 9


def namespace_of(owner: object) -> Mapping[str, Any]:
    if is_class(owner):
        return vars(owner)
    try:  # Not vars(): a lazy module would load itself.
        return dict.keys(object.__getattribute__(owner, "__dict__")).mapping
    except (AttributeError, TypeError):
        return {}


def is_class(value: object) -> bool:
    return issubclass(type(value), type)  # isinstance would ask a proxy for its __class__


def function_of(value: Any) -> Any:
    """The callable behind a method's or a property's descriptor."""
    kind = type(value)
    if issubclass(kind, staticmethod | classmethod):
        return value.__func__
    if issubclass(kind, property):
        return value.fget
    if issubclass(kind, functools.cached_property | functools.partialmethod):
        return value.func
    return value


def is_function(value: object) -> bool:
    return type(value) in (FunctionType, functools._lru_cache_wrapper) or is_proxy(value)


def is_proxy(value: object) -> bool:
    return type(value).__name__ == "CallableProxy" and "_self_site" in dir(type(value))


def is_callable_object(value: object) -> bool:
    """An instance such as a model, as opposed to a function's stand-in such as a decorator's."""
    owner = defining_class(type(value), "__call__")
    in_python = owner is not None and type(vars(owner)["__call__"]) is FunctionType
    is_method = defining_class(type(value), "__get__") is not None
    return in_python and not is_method


def defining_class(cls: type, name: str) -> type | None:
    return next((owner for owner in cls.__mro__ if name in vars(owner)), None)


def static_attribute(owner: Any, name: str) -> Any:
    if not is_class(owner) and name in namespace_of(owner):
        return namespace_of(owner)[name]
    if issubclass(type(owner), ModuleType):
        return MISSING
    definer = defining_class(owner if is_class(owner) else type(owner), name)
    return vars(definer)[name] if definer else MISSING


def can_patch(cls: type) -> bool:
    return cls.__flags__ & (_IMMUTABLE_TYPE_FLAG | _HEAP_TYPE_FLAG) == _HEAP_TYPE_FLAG


def subclasses_of(base: type) -> list[type]:
    seen: dict[int, type] = {}
    waiting = [base]
    while waiting:
        heirs: list[type] = type.__subclasses__(waiting.pop())
        for subclass in heirs:
            if id(subclass) not in seen:
                seen[id(subclass)] = subclass
                waiting.append(subclass)
    return list(seen.values())


def around(value: Any, function: Any) -> Any:
    """A descriptor like `value` with `function` inside it. The reverse of `function_of`."""
    kind = type(value)
    if issubclass(kind, staticmethod | classmethod):
        return kind(function)
    if issubclass(kind, property):
        return value.getter(function)
    if issubclass(kind, functools.cached_property | functools.partialmethod):
        twin = object.__new__(kind)
        vars(twin).update(vars(value), func=function)
        return twin
    return function
