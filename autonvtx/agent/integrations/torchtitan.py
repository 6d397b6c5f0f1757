"""torchtitan: life beside its own profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autonvtx.agent.interface import Args, Core, Kwargs


def give_way_to_profiler(core: Core, module: Any) -> None:
    def build(original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        profiler = original(*args, **kwargs)
        if profiler is not None and not core.is_closed:
            _give_way(core)
        return profiler

    if hasattr(getattr(module, "Profiler", None), "build_torch_profiler"):
        core.patches.intercept(module.Profiler, "build_torch_profiler", build)


def _give_way(core: Core) -> None:
    text = "torchtitan's own profiler (torch) is on too"
    # It gives nsys no trigger, so with any other tool ours must stay.
    if core.plan.settings.tool == "torch" and core.profilers.give_way():
        text += ", so it alone starts and stops the profiler, and --steps only chooses the ranges"
    advice = "set `profiler.enable_profiling` to False to leave that to autonvtx"
    core.journal.note("torchtitan", f"{text}; {advice}")
