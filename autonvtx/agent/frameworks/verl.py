"""verl: its roles, the names of worker-group calls, and life beside its own profiler."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autonvtx.agent.patcher import site_of
from autonvtx.agent.probes import Args, Kwargs
from autonvtx.run_folder.report_names import NSYS_OUTPUT_VARIABLE

if TYPE_CHECKING:
    from autonvtx.agent.runtime import Agent

_TIMELINE_TOOLS = ("nsys", "torch", "npu")


def role_of(cls: type) -> str | None:
    """Of an actor's class. Colocated workers have all their roles, as in `actor_rollout+critic`."""
    if "verl" not in sys.modules:
        return None
    if "TaskRunner" in cls.__name__:
        return "controller"
    workers = getattr(cls, "raw_cls_dict", None)
    if cls.__name__ == "WorkerDict":
        constructor = inspect.unwrap(inspect.getattr_static(cls, "__init__"))
        workers = inspect.getclosurevars(constructor).nonlocals.get("cls_dict")
    return "+".join(workers) if isinstance(workers, dict) else None


def name_group_calls(agent: Agent, base: Any) -> None:
    """`func_generator` makes a class for each method of a group, and names it after the method."""
    factory = site_of(getattr(base, "func_generator", None))
    if factory is None:
        return

    def adopt(call: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            cls = type(call)
            if cls.__base__ and cls.__base__.__name__ == "Functor":
                cls.__call__ = wrapper = agent.patcher.wrap(cls.__call__)
                site: Any = site_of(wrapper)
                site.bindings = [replace(b, qualname=cls.__name__) for _, b in factory.selected()]
        except Exception as error:
            agent.session.journal.error("naming a worker group's call", error)
        return call

    factory.adopt = adopt


def give_way_to_profiler(agent: Agent, module: Any) -> None:
    original = module.DistProfiler.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        tool = getattr(self, "_tool", None)
        is_on = all(getattr(self, name, False) for name in ("_enable", "_this_rank"))
        if is_on and tool in _TIMELINE_TOOLS and not agent.session.counter.retired:
            _give_way(agent, tool)

    module.DistProfiler.__init__ = __init__


def _give_way(agent: Agent, theirs: str) -> None:
    session = agent.session
    text = f"verl's own profiler ({theirs}) is on too"
    # The recorder, and an nsys that waits for our own trigger, are not in its way.
    is_apart = not session.tool.has_reports or NSYS_OUTPUT_VARIABLE in os.environ
    if not is_apart and session.capture.schedule and session.identity.selected:
        session.capture.drives_profiler = False
        text += ", so it alone starts and stops the profiler, and --steps only chooses the ranges"
    session.journal.note("verl", f"{text}; set its `enable` to False to leave that to autonvtx")
