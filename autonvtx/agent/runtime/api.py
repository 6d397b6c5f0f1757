"""The Python API, for notebooks: `install`, `uninstall` and `annotate`."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from autonvtx.agent import boot
from autonvtx.agent.boot import ownership
from autonvtx.agent.patching.main_tracing import MAIN_MODULES
from autonvtx.agent.runtime.annotation import annotate
from autonvtx.common import variables
from autonvtx.common.messages import say
from autonvtx.config.resolve import resolve_plan
from autonvtx.nsys.environment import attached_profiler
from autonvtx.plan import Plan, transport

__all__ = ["annotate", "install", "uninstall"]

_installed: Plan | None = None


def install(
    rules: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    *,
    builtin: bool | None = None,
    steps: str | int | None = None,
    ranks: str | int | Iterable[int] | None = None,
    roles: str | Iterable[str] | None = None,
    discrete: bool | None = None,
    modules: bool | int | None = None,
    shapes: bool | None = None,
    sample: bool | None = None,
    watch: bool | None = None,
    stall_after: float | None = None,
    tool: str | None = None,
    out: str | os.PathLike[str] | None = None,
    gpu_time: bool | None = None,
) -> Path | None:
    """Instruments this process from now on, with the options of `autonvtx run`.

    Returns the run folder, or None if autonvtx is disabled. Ends any earlier `install()` first.
    Raises ValueError for bad rules or options, and then changes nothing.
    """
    global _installed
    flags = dict(locals())
    if boot.is_disabled():
        return None
    if boot.current and not _installed:
        say("install() is ignored: the command line or the environment has already set up this job")
        return Path(str(transport.from_variables(os.environ).settings.out))
    plan = resolve_plan(flags, os.environ, bool(attached_profiler()))
    uninstall()
    _installed = plan = ownership.publish(plan)
    os.environ[variables.OWNED] = "1"
    if agent := boot.attach(transport.to_variables(plan)).agent():
        if main := sys.modules.get("__main__"):
            agent.main_defined(vars(main), None)
        if frame := _main_frame():
            agent.main_starts(frame.f_code, running=frame)
    atexit.register(uninstall)
    return Path(str(plan.settings.out))


def uninstall() -> None:
    """Closes any open window, puts the original functions back and gives the closing account."""
    global _installed
    plan, _installed = _installed, None
    boot.detach()
    for name in list(os.environ):
        if name.startswith(variables.PLAN) or (plan and name == variables.OWNED):
            del os.environ[name]
    if plan:
        atexit.unregister(uninstall)
        ownership.give_account(plan)


def _main_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in MAIN_MODULES
    ):
        frame = frame.f_back
    return frame
