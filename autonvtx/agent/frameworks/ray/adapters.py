"""What happens as Ray's modules are imported."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from autonvtx.agent import boot
from autonvtx.agent.frameworks.ray import stand_ins
from autonvtx.agent.identity import rank_from_variables

if TYPE_CHECKING:
    from autonvtx.agent.runtime import Agent

_SERVICES = ("_private", "autoscaler", "dashboard")


def process_starts(agent: Agent, version_module: Any) -> None:
    """Ray has barely begun to load."""
    script, home = sys.argv[0] if sys.argv else "", os.path.dirname(version_module.__file__)
    is_rays = script.startswith(tuple(os.path.join(home, each, "") for each in _SERVICES))
    if is_rays and os.path.basename(script) != "default_worker.py":
        boot.detach()  # Ray's own services run none of the job's code.
        return
    stand_ins.register()
    is_for_calls = not any(word.endswith(("SPILL_WORKER", "RESTORE_WORKER")) for word in sys.argv)
    if is_rays and is_for_calls and agent.plan.settings.tool == "nsys":
        from autonvtx.agent.frameworks.ray import worker_nsys

        worker_nsys.enter(agent.plan, agent.session.journal)


def ask_collective_for_rank(agent: Agent, collective: Any) -> None:
    """The rank in the first group that it joined, unless a launcher has given it one."""

    def rank() -> int | None:
        manager = getattr(collective, "_group_mgr", None)
        groups = list(getattr(manager, "_name_group_map", {}).values())
        return groups[0].rank if groups and rank_from_variables(os.environ) is None else None

    agent.rank_finders.append(rank)
