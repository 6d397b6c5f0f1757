"""PyTorch: the rank, `--modules`, optimizers made before us, and life beside torch.compile."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from autonvtx.agent import aliases
from autonvtx.agent.introspection import subclasses_of
from autonvtx.agent.patcher import site_of
from autonvtx.agent.probes import Args, Kwargs
from autonvtx.agent.sites import Binding, Site
from autonvtx.agent.steps import UNKNOWN
from autonvtx.agent.targets import Found

if TYPE_CHECKING:
    from autonvtx.agent.runtime import Agent


def ask_process_group_for_rank(agent: Agent, c10d: Any) -> None:
    agent.rank_finders.append(lambda: c10d.get_rank() if c10d.is_initialized() else None)


def follow_modules(agent: Agent, module: Any) -> None:
    if agent.plan.settings.modules:
        _name_modules(agent, module)
    # A step calls each of the pack's other targets a few times, and this one for every module.
    agent.patcher.let_sleep(module.Module, "__call__")


def _name_modules(agent: Agent, module: Any) -> None:
    from autonvtx.agent.frameworks.modules.ranges import DOMAIN, ModuleRanges

    found = Found(module.Module, "__call__", module.Module.__call__, DOMAIN)
    binding = Binding(None, "", DOMAIN, make_probe=lambda session: ModuleRanges(session).probe())
    agent.patcher.patch(found, binding, "call", swaps := aliases.Swaps())
    agent.patcher.reach_other_holders([module.Module], swaps)


def keep_out_of_compiled_autograd(agent: Agent, module: Any) -> None:
    """It may be switched on between a forward and its backward, and can fail on a hooked node."""
    if agent.plan.settings.modules and hasattr(module, "_enable"):
        from autonvtx.agent.frameworks.modules.hooks import withdraw_hooks

        _after_each_call(agent, module, "_enable", withdraw_hooks)


def reach_existing_optimizers(agent: Agent, module: Any) -> None:
    """Before a late `install()`, torch may have decorated `step` without our seeing it."""
    factory = site_of(module.Optimizer.profile_hook_step)
    if factory is None or factory.adopt is None:
        return
    steps = [vars(optimizer).get("step") for optimizer in subclasses_of(module.Optimizer)]
    hooked: list[Any] = [step for step in steps if getattr(step, "hooked", False)]
    for step in hooked:
        wrapper = factory.adopt(step, (getattr(step, "__wrapped__", None),), {})
        if wrapper is not step and type(step) is FunctionType:
            agent.patcher.move_into(step, wrapper)  # A scheduler may hold it.
    if hooked:
        counter = agent.session.counter
        for source in agent.plan.step_sources:
            if source.marks[0].selector.pack == "torch" and counter.claim(source):
                counter.armed = lambda: UNKNOWN
                agent.session.steps_changed()


def keep_out_of_dynamo(agent: Agent, dynamo: Any) -> None:
    """After a graph break dynamo looks at every new frame, and would try to compile ours."""
    agent.board.compiler_loaded(sys.modules["torch._dynamo.eval_frame"].skip_code)
    # Every optimizer imports dynamo, so wrappers do their part only once it has begun a graph.
    is_compiling = sys.modules["torch.compiler"].is_dynamo_compiling
    used = functools.partial(agent.board.compiler_used, is_compiling)
    graph = getattr(sys.modules.get("torch._dynamo.output_graph"), "OutputGraph", None)
    is_unused = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 1) == 0
    if is_unused and graph and "__init__" in vars(graph):
        _after_each_call(agent, graph, "__init__", used)
    else:
        used()
    sys.modules["torch._dynamo.trace_rules"].add("autonvtx")
    # A method of an object made inside compiled code has no source, and neither has its site.
    builder = sys.modules["torch._dynamo.variables.builder"].SourcelessBuilder
    as_object = dynamo.variables.UserDefinedObjectVariable
    getattr(builder, "_type_handlers", {})[Site] = lambda _, site: as_object(site)
    agent.before_exit.append(lambda: _note_compiled_code(agent))


def _after_each_call(agent: Agent, owner: Any, name: str, action: Callable[[], None]) -> None:
    """Outside windows too, unlike a probe."""

    def adopt(result: Any, args: Args, kwargs: Kwargs) -> Any:
        action()
        return result

    found = Found(owner, name, vars(owner)[name], name)
    agent.patcher.patch(found, Binding(None, "", name), "factory", aliases.Swaps())
    site: Any = site_of(vars(owner)[name])
    site.adopt = adopt


def _note_compiled_code(agent: Agent) -> None:
    counters = sys.modules["torch._dynamo.utils"].counters
    if counters.get("stats", {}).get("unique_graphs") and agent.session.journal.is_open:
        agent.session.journal.note(
            "compiled", "torch.compile was used: calls inside compiled code have no ranges"
        )
