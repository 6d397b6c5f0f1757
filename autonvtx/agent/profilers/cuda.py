"""All calls to CUDA, through torch or the driver. None initialises a GPU that the job has not."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any


def is_in_use() -> bool:
    return bool(_torch_cuda() or _driver_with_context())


def may_come() -> bool:
    """Whether the job may use CUDA later: torch is built for it, or the driver is loaded."""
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
    """The GPUs on which the job has a context, or None if this torch cannot say.

    The current device will not do: it stays 0 in a script that uses `cuda:1` without `set_device`.
    """
    has_context = getattr(sys.modules.get("torch._C"), "_cuda_hasPrimaryContext", None)
    return list(filter(has_context, range(cuda.device_count()))) if has_context else None


def _on_own_device(cuda: Any, devices: list[int] | None) -> Any:
    """Makes a GPU of the job's current, as a CUDA call on another would create a context there."""
    if not devices or cuda.current_device() in devices:
        return contextlib.nullcontext()
    return cuda.device(devices[0])


def _is_recording_graph(cuda: Any, devices: list[int]) -> bool:
    """Whether the job is capturing a CUDA graph, which a synchronise would invalidate."""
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
