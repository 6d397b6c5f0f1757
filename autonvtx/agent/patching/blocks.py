"""Pairs the end of a `with` block with its beginning, where one manager is in several at once."""

from __future__ import annotations

import sys
from threading import get_ident

from autonvtx.agent import probes
from autonvtx.agent.probes import Entered

Visit = tuple[int, int, int]  # the ids of a manager, a thread and an asyncio task


def visit_to(manager: object) -> Visit:
    asyncio = sys.modules.get("asyncio")
    try:
        loop = asyncio and asyncio._get_running_loop()
        task = asyncio.current_task(loop) if asyncio and loop else None
    except AttributeError:  # It is being imported, or is the job's own module of that name.
        task = None
    return id(manager), get_ident(), id(task)


class OpenBlocks:
    """Has no lock, which a fork or a signal handler could find taken."""

    def __init__(self) -> None:
        self._stacks: dict[Visit, list[Entered]] = {}

    def begin(self, manager: object, entered: Entered) -> None:
        """Also for a block with no range, whose end must not be taken for another's."""
        visit = visit_to(manager)
        stack = self._stacks.get(visit, [])
        stack.append(entered)
        self._stacks[visit] = stack

    def end(self, manager: object, failed: bool) -> None:
        if not self._stacks:
            return
        visit = visit_to(manager)
        if visit not in self._stacks:
            # The block was handed over: by a task of this thread if possible, else by any.
            others = [each for each in list(self._stacks) if each[0] == visit[0]]
            visit = min(others, key=lambda each: each[1] != get_ident(), default=visit)
        stack = self._stacks.get(visit, [])
        try:
            entered = stack.pop()
        except IndexError:
            return
        if not stack:
            self._stacks.pop(visit, None)
        (probes.fail if failed else probes.leave)(entered)
