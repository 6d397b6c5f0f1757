"""The CUDA boundary. Nothing here initialises CUDA in a process that has not."""

from __future__ import annotations

import sys
from typing import Any


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def synchronize() -> None:
    if cuda := _cuda():
        cuda.synchronize()


def start_profiler() -> None:
    if cuda := _cuda():
        cuda.cudart().cudaProfilerStart()


def stop_profiler() -> None:
    if cuda := _cuda():
        cuda.cudart().cudaProfilerStop()
