"""Lets a rule see through the object that `@ray.remote` puts in a definition's place.

Ray's classes are known by name, so this imports nothing and also serves `autonvtx check`.
"""

from __future__ import annotations

from autonvtx.agent.base.introspection import is_class, namespace_of


def actor_class(value: object) -> object | None:
    """The user's class behind a remote class, or None for anything else."""
    if not _derives_from(value, "ray.actor", "ActorClass"):
        return None
    metadata = namespace_of(value).get("__ray_metadata__")
    return getattr(getattr(metadata, "modified_class", None), "__ray_actor_class__", None)


def task_function(value: object) -> str | None:
    """The attribute in which a remote function keeps the user's, or None for anything else."""
    is_task = _derives_from(value, "ray.remote_function", "RemoteFunction")
    return "_function" if is_task and "_function" in namespace_of(value) else None


def _derives_from(value: object, module: str, name: str) -> bool:
    bases = type.mro(type(value)) if not is_class(value) else ()
    return any(base.__name__ == name and base.__module__ == module for base in bases)
