"""The CUDA boundary. Nothing here initialises CUDA, or a GPU, that the job has not."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any


def is_in_use() -> bool:
    return bool(_torch_cuda() or _driver_with_context())


def may_come() -> bool:
    """Whether the job could still begin to use CUDA, as far as shows."""
    built_for = getattr(sys.modules.get("torch.version"), "cuda", None)
    return bool(built_for or _loaded_driver())


def synchronize() -> None:
    if cuda := _torch_cuda():
        devices = _devices(cuda)
        if devices is None:
            cuda.synchronize()
        elif devices and not _is_recording_graph(cuda, devices):
            for device in devices:
                cuda.synchronize(device)
    elif driver := _driver_with_context():
        driver.cuCtxSynchronize()


def start_profiler() -> None:
    _control("ProfilerStart")


def stop_profiler() -> None:
    _control("ProfilerStop")


def _control(action: str) -> None:
    status = 0
    if cuda := _torch_cuda():
        with _on_own_device(cuda, _devices(cuda)):
            status = getattr(cuda.cudart(), f"cuda{action}")()
    elif driver := _driver_with_context():
        status = getattr(driver, f"cu{action}")()
    if status is not None and int(status):
        raise RuntimeError(f"cuda{action} returned error {int(status)}")


def _torch_cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", bool)  # The module may be half imported.
    return cuda if is_initialized() and _devices(cuda) != [] else None


def _devices(cuda: Any) -> list[int] | None:
    """Those that the job uses. A script that never calls `set_device` leaves GPU 0 current."""
    has_context = getattr(sys.modules.get("torch._C"), "_cuda_hasPrimaryContext", None)
    return list(filter(has_context, range(cuda.device_count()))) if has_context else None


def _on_own_device(cuda: Any, devices: list[int] | None) -> Any:
    if not devices or cuda.current_device() in devices:
        return contextlib.nullcontext()
    return cuda.device(devices[0])


def _is_recording_graph(cuda: Any, devices: list[int]) -> bool:
    """A synchronise would spoil the job's CUDA graph."""
    with _on_own_device(cuda, devices):
        return bool(cuda.is_current_stream_capturing())


def _loaded_driver() -> Any:
    """The driver, if a library other than torch, such as CuPy, may have loaded it."""
    try:
        import ctypes

        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return None


def _driver_with_context() -> Any:
    if (driver := _loaded_driver()) is None:
        return None
    import ctypes

    context = ctypes.c_void_p()
    return driver if driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context.value else None
