"""The backward passes under way, with their open ranges."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_NO_PASS = -1
# For each open range, outermost first: the module's call, the range's end, and its token.
Running = list[tuple[Any, Callable[[Any], object], Any]]


class Passes:
    def __init__(self, torch: Any) -> None:
        self._engine = torch.autograd.Variable._execution_engine
        self.current_id = torch._C._current_graph_task_id
        self.running: dict[int, Running] = {}

    def begins(self, pass_id: int) -> Running:
        running = self.running[pass_id] = []
        self._engine.queue_callback(functools.partial(self._ends, pass_id))
        return running

    def end_failed(self) -> None:
        """A backward that raises never runs its callbacks."""
        if self.running and self.current_id() == _NO_PASS:
            for failed in list(self.running):
                self._ends(failed)

    def _ends(self, pass_id: int) -> None:
        for _, end, token in reversed(self.running.pop(pass_id, [])):
            end(token)
