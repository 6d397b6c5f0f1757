"""The patches that integrations make for their own ends, apart from any rule, and their undoing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from autonvtx.agent.base.introspection import MISSING, namespace_of
from autonvtx.agent.patching import aliases
from autonvtx.agent.probes import Args, Kwargs

# Given the original function and a call's arguments. It makes the call, and returns its result.
Hook = Callable[[Callable[..., Any], Args, Kwargs], Any]


class Hooks:
    def __init__(self) -> None:
        # By the owner's id and the name: the owner, what it had before, and what we put there.
        self._changed: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        self._active = True

    def intercept(self, owner: Any, name: str, hook: Hook, also_in: Iterable[Any] = ()) -> None:
        original = vars(owner)[name]

        # A real function, as wrapt's own wrapper cannot be pickled.
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, args, kwargs) if self._active else original(*args, **kwargs)

        self.set_attribute(owner, name, hooked)
        for other in also_in:
            for alias in [key for key, value in namespace_of(other).items() if value is original]:
                self.set_attribute(other, alias, hooked)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        earlier = self._changed.get((id(owner), name))
        before = earlier[1] if earlier else namespace_of(owner).get(name, MISSING)
        self._changed[id(owner), name] = owner, before, value
        aliases.apply_patch(owner, name, value)

    def restore(self) -> None:
        """Undoes the patches. A hook that the job still holds just calls the original from now."""
        self._active, originals = False, aliases.Swaps()
        while self._changed:
            (_, name), (owner, before, ours) = self._changed.popitem()
            if namespace_of(owner).get(name) is ours:
                if before is MISSING:
                    delattr(owner, name)
                else:
                    aliases.store(owner, name, before)
            if callable(ours) and before is not MISSING:
                originals.add(ours, before)
        aliases.rebind_imported_names(originals)
