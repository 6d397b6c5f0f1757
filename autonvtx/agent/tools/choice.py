"""Picks the tool for this process."""

from __future__ import annotations

import os

from autonvtx.agent.journal import Journal
from autonvtx.agent.tools.base import Tool
from autonvtx.plan import Settings


def attached_profiler() -> str | None:
    """The session of the NVTX profiler around this process, found without importing nvtx."""
    library = os.environ.get("NVTX_INJECTION64_PATH")
    # verl switches NVTX off by naming a file that is not there.
    if not library or (os.sep in library and not os.path.exists(library)):
        return None
    return os.environ.get("NSYS_PROFILING_SESSION_ID") or "unknown"


def tool_name(settings: Settings) -> str:
    if settings.tool == "auto":
        return "nvtx" if attached_profiler() else "record"
    return settings.tool


def make_tool(name: str, settings: Settings, journal: Journal) -> Tool:
    if name == "record":
        from autonvtx.agent.tools.recorder.tool import Recorder

        return Recorder(journal, settings.record_limit_mb)
    if name == "torch":
        from autonvtx.agent.tools.torch_profiler import TorchProfilerTool

        return TorchProfilerTool(journal, settings.shapes, attached_profiler() is not None)
    if name == "accelerator":
        from autonvtx.agent.tools.accelerator import AcceleratorTool

        return AcceleratorTool(journal)
    from autonvtx.agent.tools.nvtx_tool import NvtxTool

    return NvtxTool(journal, settings.shapes, attached_profiler() is not None)
