"""torchtitan: life beside its own profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autonvtx.agent.integrations.own_profilers import give_way, rivals
from autonvtx.agent.interface import Args, Core, Kwargs


def give_way_to_profiler(core: Core, module: Any) -> None:
    def build(original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        profiler = original(*args, **kwargs)
        if profiler is not None:
            switch_off = "set `profiler.enable_profiling` to False"
            is_rival = rivals(core, uses_torch=True, triggers_nsys=False)
            give_way(core, "torchtitan", "torch", switch_off, is_rival)
        return profiler

    if hasattr(getattr(module, "Profiler", None), "build_torch_profiler"):
        core.patches.intercept(module.Profiler, "build_torch_profiler", build)
