"""Finds Nsight Systems' command line program."""

from __future__ import annotations

import glob
import os
import re
import shutil

_PLACES = (
    "$CUDA_HOME/bin/nsys",
    "$CUDA_PATH/bin/nsys",
    "/usr/local/cuda/bin/nsys",
    "/usr/local/cuda-*/bin/nsys",
    "/opt/nvidia/nsight-systems*/*/bin/nsys",
    "/opt/nvidia/hpc_sdk/*/*/profilers/Nsight_Systems/bin/nsys",
    "/usr/lib/nsight-systems/bin/nsys",
    # Nsight Compute carries a complete copy.
    "$CONDA_PREFIX/nsight-compute*/host/target-linux-*/nsys",
    "/opt/nvidia/nsight-compute/*/host/target-linux-*/nsys",
)


def find_nsys() -> str | None:
    """The `nsys` on PATH, else the newest in the first of the usual places that has one."""
    if on_path := shutil.which("nsys"):
        return os.path.abspath(on_path)
    for place in _PLACES:
        found = [path for path in glob.glob(os.path.expandvars(place)) if shutil.which(path)]
        if found:
            return max(found, key=lambda path: [int(n) for n in re.findall(r"\d+", path)])
    return None
