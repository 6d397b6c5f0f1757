"""verl: its roles, the names of worker-group calls, and life beside its own profiler."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from autonvtx.agent.integrations.own_profilers import give_way
from autonvtx.agent.interface import Args, Core, Kwargs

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


def name_group_calls(core: Core, base: Any) -> None:
    """`func_generator` makes a class for each method of a group, and names it after the method."""
    factory = getattr(base, "func_generator", None)

    def name_call(call: object) -> None:
        try:
            cls = type(call)
            if cls.__base__ and cls.__base__.__name__ == "Functor":
                rules = core.patches.rules_of(factory)
                core.patches.apply_rules(rules, cls, "__call__", cls.__name__)
        except Exception as error:
            core.journal.error("naming a worker group's call", error)

    core.patches.handle_products(factory, name_call)


def warn_of_later_nodes(core: Core, module: Any) -> None:
    """A server learns the step from calls, and only a replica's first node gets requests."""

    def construct(original: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
        original(*args, **kwargs)
        if getattr(args[0], "node_rank", 0):
            text = "a rollout replica spans nodes; windows catch its batches only on the first"
            core.journal.note("verl", text)

    if cls := vars(module).get("vLLMHttpServer") or vars(module).get("SGLangHttpServer"):
        core.patches.intercept(cls, "__init__", construct)


def give_way_to_profiler(core: Core, module: Any) -> None:
    def construct(original: Callable[..., None], args: Args, kwargs: Kwargs) -> None:
        original(*args, **kwargs)
        tool = getattr(args[0], "_tool", None)
        is_on = all(getattr(args[0], name, False) for name in ("_enable", "_this_rank"))
        if is_on and tool in _TIMELINE_TOOLS:
            give_way(core, "verl", tool, "set its `enable` to False", is_rival=True)

    core.patches.intercept(module.DistProfiler, "__init__", construct)
