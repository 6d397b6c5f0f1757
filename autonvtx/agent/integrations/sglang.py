"""SGLang: life beside its own profiler, which a request switches on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autonvtx.agent.integrations.own_profilers import give_way, rivals
from autonvtx.agent.interface import Args, Core, Kwargs


def give_way_to_profiler(core: Core, module: Any) -> None:
    def configure(original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        answer = original(*args, **kwargs)
        if getattr(answer, "success", False):
            asked = getattr(args[0], "profiler_activities", None) or ("CPU",)
            is_rival = rivals(core, "CPU" in asked or "GPU" in asked, "CUDA_PROFILER" in asked)
            give_way(core, "SGLang", "start_profile", "send no such request", is_rival)
        return answer

    cls = getattr(module, "SchedulerProfilerManager", None)
    if cls and "_init_profile" in vars(cls):
        core.patches.intercept(cls, "_init_profile", configure)
