"""What a process under nsys can tell from its environment."""

from __future__ import annotations

import os

SESSION_VARIABLE = "NSYS_PROFILING_SESSION_ID"
# The pid of the `nsys` command. NVIDIA does not document it.
AGENT_VARIABLE = "QUADD_AGENT_PID"
# Set by --trace-fork-before-exec=true, and as little documented.
FORKS_VARIABLE = "QUADD_FORK_UNSAFE"
# Under an nsys that autonvtx started: the name of its output, which `capture` events repeat.
OUTPUT_VARIABLE = "PYTHON_AUTONVTX_NSYS_OUTPUT"
# `--nsys-args` as a JSON list, for the nsys of a worker on another node.
EXTRA_OPTIONS_VARIABLE = "PYTHON_AUTONVTX_NSYS_ARGS"

# The two values of --capture-range that a window can trigger.
NVTX_TRIGGER = "nvtx"
CUDA_TRIGGER = "cudaProfilerApi"


def attached_profiler() -> str | None:
    """The session of the NVTX profiler around this process, found without importing nvtx."""
    library = os.environ.get("NVTX_INJECTION64_PATH")
    # verl switches NVTX off by naming a file that is not there.
    if not library or (os.sep in library and not os.path.exists(library)):
        return None
    # Images name CUPTI for tools that may come. By itself it keeps no range.
    if os.path.basename(os.path.realpath(library)).startswith("libcupti"):
        return None
    return os.environ.get(SESSION_VARIABLE) or "unknown"
