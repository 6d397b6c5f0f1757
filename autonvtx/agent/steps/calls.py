"""Tells whether code runs inside some kind of call, such as a backward pass."""

from __future__ import annotations

import threading
from threading import get_ident


class OpenCalls(list[int]):
    """The thread of each such call that is under way. A list, so that `if calls` costs nothing."""

    def enclose_this_thread(self) -> bool:
        """On a GPU, autograd runs hooks on threads of its own while the caller waits."""
        if not self:
            return False
        thread = get_ident()
        return thread in self or not any(
            each.ident == thread and type(each).__name__ != "_DummyThread"
            for each in threading.enumerate()
        )
