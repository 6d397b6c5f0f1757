"""Pickles that find the agent where there is one, and still load where there is none.

They may name only the standard library. So the agent leaves a function as an attribute of `sys`,
and the pickle looks it up there.
"""

import importlib
from typing import Any


class CallOnLoad:
    """Is unpickled as the result of `function(*args)`."""

    def __init__(self, function: object, *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def __call__(self) -> None:  # pickle wants a callable wherever it stands for one.
        raise TypeError("only callable once unpickled")


def attribute_of_sys(name: str, default: object) -> CallOnLoad:
    """Is unpickled as `getattr(sys, name, default)`."""
    return CallOnLoad(getattr, CallOnLoad(importlib.import_module, "sys"), name, default)
