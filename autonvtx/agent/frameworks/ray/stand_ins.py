"""Lets a rule see through what `@ray.remote` puts in a definition's place."""

from __future__ import annotations

from autonvtx.agent import targets
from autonvtx.agent.introspection import is_class, namespace_of


def register() -> None:
    if actor_class not in targets.STAND_INS:
        targets.STAND_INS.append(actor_class)
        targets.FUNCTION_HOLDERS.append(task_function)


def actor_class(value: object) -> object | None:
    if not _derives_from(value, "ray.actor", "ActorClass"):
        return None
    metadata = namespace_of(value).get("__ray_metadata__")
    return getattr(getattr(metadata, "modified_class", None), "__ray_actor_class__", None)


def task_function(value: object) -> str | None:
    is_task = _derives_from(value, "ray.remote_function", "RemoteFunction")
    return "_function" if is_task and "_function" in namespace_of(value) else None


def _derives_from(value: object, module: str, name: str) -> bool:
    bases = type.mro(type(value)) if not is_class(value) else ()
    return any(base.__name__ == name and base.__module__ == module for base in bases)
