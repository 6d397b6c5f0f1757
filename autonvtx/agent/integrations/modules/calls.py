"""What is remembered of one forward of one module, until its backward has run."""

from __future__ import annotations

from typing import Any

from autonvtx.agent.integrations.modules.paths import Place


class Call:
    __slots__ = ("end", "first", "parent", "past", "place", "thread", "token")
    place: Place
    parent: Call | None
    first: int  # The sequence numbers of its nodes run from `first` to just before `past`.
    past: int
    thread: Any  # the state of the thread that it runs on; None once it has ended
    end: Any  # `end(token)` ends its forward range
    token: Any
