"""What to do when a framework's own profiler switch is on as well."""

from __future__ import annotations

import os

from autonvtx.agent.interface import Core
from autonvtx.nsys.environment import OUTPUT_VARIABLE


def rivals(core: Core, uses_torch: bool, triggers_nsys: bool) -> bool:
    """Whether it starts the very profiler that a window would. Any other leaves ours to us."""
    return uses_torch if core.plan.settings.tool == "torch" else triggers_nsys


def give_way(core: Core, framework: str, theirs: str, switch_off: str, is_rival: bool) -> None:
    if core.is_closed:
        return
    text = f"{framework}'s own profiler ({theirs}) is on too"
    # An nsys that autonvtx started waits for our own trigger, so theirs is not in its way.
    if is_rival and OUTPUT_VARIABLE not in os.environ and core.profilers.give_way():
        text += ", so it alone starts and stops the profiler, and --steps only chooses the ranges"
    core.journal.note(framework.lower(), f"{text}; {switch_off} to leave that to autonvtx")
