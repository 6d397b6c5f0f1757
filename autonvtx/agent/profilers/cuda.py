"""All calls to CUDA, through torch or the driver. None initialises a GPU that the job has not."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from threading import get_ident
from typing import Any

_PATIENCE_SECONDS = 5.0
_NOT_READY = 600  # CUDA_ERROR_NOT_READY


def is_in_use() -> bool:
    return bool(_torch_cuda() or _driver_with_context())


def may_come() -> bool:
    """Whether the job may use CUDA later: torch is built for it, or the driver is loaded."""
    built_for = getattr(sys.modules.get("torch.version"), "cuda", None)
    return bool(built_for or _loaded_driver())


def torch_and_own_device() -> tuple[Any, int] | None:
    """torch.cuda, and the current GPU or else the first one on which the job has a context."""
    if (cuda := _torch_cuda()) is None:
        return None
    devices, current = _devices(cuda), cuda.current_device()
    return cuda, current if not devices or current in devices else devices[0]


def is_capturing(cuda: Any) -> bool:
    return not _devices_to_wait_for(cuda)


def wait(is_ending: bool = False) -> bool:
    """Lets queued work finish. Returns False if it gave up."""
    # After a crash a GPU may be stuck in a collective whose peer has died. A crash that the script
    # catches and turns into `sys.exit(1)` looks like any other ending, so no ending is trusted.
    if not is_ending and sys.exc_info()[1] is None:
        _synchronize()
        return True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_busy():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


@contextlib.contextmanager
def without_torchs_synchronize() -> Iterator[None]:
    """Around our starts and stops of torch's profilers. They synchronise the current device, even
    where `wait` would not. Every other caller, on this thread too, still gets the real function.
    """
    cuda, thread = vars(sys.modules["torch.cuda"]), get_ident()
    original = cuda["synchronize"]

    def synchronize(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")
        if get_ident() == thread and caller == "torch.autograd.profiler":
            return None
        return original(*args, **kwargs)

    cuda["synchronize"] = synchronize
    try:
        yield
    finally:
        if cuda["synchronize"] is synchronize:
            cuda["synchronize"] = original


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


def _synchronize() -> None:
    if cuda := _torch_cuda():
        for device in _devices_to_wait_for(cuda):
            cuda.synchronize(device)
    elif driver := _driver_with_context():
        driver.cuCtxSynchronize()


def _is_busy() -> bool:
    """Asks without blocking, which can be done only stream by stream: it asks the current ones."""
    if cuda := _torch_cuda():
        try:
            return not all(cuda.current_stream(d).query() for d in _devices_to_wait_for(cuda))
        except RuntimeError:  # A kernel has failed, and nothing more will run.
            return False
    driver = _driver_with_context()
    return bool(driver and driver.cuStreamQuery(None) == _NOT_READY)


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


def _devices_to_wait_for(cuda: Any) -> list[int]:
    """No device while the job captures a CUDA graph, which any wait would invalidate."""
    devices = _devices(cuda) or [cuda.current_device()]
    streams = [cuda.current_stream(device) for device in devices]
    # `torch.cuda.graph` captures on this one by default, and may be doing so on another thread.
    if (usual := getattr(cuda.graph, "default_capture_stream", None)) is not None:
        streams.append(usual)
    for stream in streams:
        # The device first: leaving `stream` alone would make a context on the one current before.
        with cuda.device(stream.device), cuda.stream(stream):
            if cuda.is_current_stream_capturing():
                return []
    return devices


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
