"""torch.profiler's Chrome traces: one process's annotations and GPU work, not its operators."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from autonvtx.common.errors import UnreadableError
from autonvtx.report.model import GPU_OPERATION, MEMORY, NO_LAUNCH, RANGE, Label
from autonvtx.report.readers.captures import Capture, kernel_kind
from autonvtx.run_folder.layout import NO_STEP

_ANNOTATION = "user_annotation"
_CALLS = ("cuda_runtime", "cuda_driver")
_GPU_OPERATIONS = ("kernel", "gpu_memcpy", "gpu_memset")
_WANTED = {_ANNOTATION, *_CALLS, *_GPU_OPERATIONS}

Event = dict[str, Any]


def read_trace(path: Path, host: str, pid: int) -> Capture:
    try:
        text = path.read_bytes().decode(errors="replace")
        # torch does not escape control characters in names.
        trace = json.loads(text, strict=False, object_hook=_without_operators)
        events = [event for event in trace["traceEvents"] if event and event.get("ph") == "X"]
        return _capture(events, int(trace.get("baseTimeNanoseconds", 0)), host, pid)
    except OSError as error:
        raise UnreadableError(error.strerror) from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UnreadableError("it is not a whole torch.profiler trace") from None


def _without_operators(fields: Event) -> Event | None:
    """They are most of a trace, so they are dropped while it is parsed."""
    return None if "ph" in fields and fields.get("cat") not in _WANTED else fields


def _capture(events: list[Event], epoch: int, host: str, pid: int) -> Capture:
    def times(event: Event) -> tuple[int, int]:
        start = epoch + round(float(event["ts"]) * 1000)
        return start, start + max(0, round(float(event["dur"]) * 1000))

    def thread(event: Event) -> int:
        return int(event["tid"]) % 2**32

    ids: dict[str, int] = {}
    ranges = [
        (*times(event), 0, NO_STEP, thread(event), ids.setdefault(str(event["name"]), len(ids)))
        for event in events
        if event["cat"] == _ANNOTATION
    ]
    calls = {
        event["args"].get("correlation"): (times(event)[0], thread(event))
        for event in events
        if event["cat"] in _CALLS
    }
    gpu = [
        (
            *times(event),
            *calls.get(event["args"].get("correlation"), (NO_LAUNCH, 0)),
            event["args"].get("device", 0),
            kernel_kind(event["name"]) if event["cat"] == "kernel" else MEMORY,
            False,
        )
        for event in events
        if event["cat"] in _GPU_OPERATIONS
    ]
    labels = [Label("", None, name) for name in ids]
    return Capture(host, pid, labels, np.array(ranges, RANGE), np.array(gpu, GPU_OPERATION))
