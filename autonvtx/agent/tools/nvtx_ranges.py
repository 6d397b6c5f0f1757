"""Ranges through the nvtx package's domain API, with registered strings."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from threading import get_ident
from types import MethodType
from typing import Any

from autonvtx.agent import libraries
from autonvtx.agent.tools.base import STEP, Label, Pair, Tool
from autonvtx.plan import CAPTURE_RANGE, OWN_DOMAIN, UNFINISHED_STEP

_OPAQUE = 0xFF000000
_DEFAULT_COLOR = 0x76B900
_OPEN_CAPTURE = f"""
import sys
sys.path = [*filter(None, sys.path), sys.argv[1]]
import nvtx
domain = nvtx.get_domain({OWN_DOMAIN!r})
domain.start_range(domain.get_event_attributes({CAPTURE_RANGE!r}))
"""


class _WithoutNumpy:
    """An import finder that hides numpy from the thread that made it."""

    def __init__(self) -> None:
        self._thread = get_ident()

    def find_spec(self, name: str, *_: object) -> None:
        if name == "numpy" and get_ident() == self._thread:
            raise ModuleNotFoundError(name)


@functools.cache
def load_nvtx() -> Any:
    """nvtx imports numpy if it can, which would fix the thread count before the job has set it."""
    finder: Any = _WithoutNumpy()
    sys.meta_path = [finder, *sys.meta_path]  # Another thread may be walking the old list.
    try:
        return libraries.load("nvtx")
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]


def why_no_domains() -> str | None:
    if os.environ.get("NVTX_DISABLE"):
        return "NVTX_DISABLE switches the nvtx package off"
    try:
        nvtx = load_nvtx()
    except ImportError:
        return f"{sys.executable} has no nvtx package"
    except Exception as error:
        return f"the nvtx package failed to load ({error!r})"
    domain = nvtx.get_domain(OWN_DOMAIN) if hasattr(nvtx, "get_domain") else None
    if not hasattr(domain, "get_event_attributes"):
        return "the nvtx package is too old for domains"
    return None


def open_capture_in_child() -> None:
    """nsys goes on capturing after the process that started it has ended."""
    import subprocess

    home = os.path.dirname(load_nvtx().__path__[0])
    command = [sys.executable, "-S", "-c", _OPEN_CAPTURE, home]  # -S: no agent there
    quiet = subprocess.DEVNULL
    subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=60, check=True)


@functools.cache
def _calls_of(domain: Any, overlaps: bool) -> Pair:
    """All of a domain's ranges share them, so that they stay in the processor's caches."""
    if overlaps:
        return domain.start_range, domain.end_range
    # `next(pops, token)` pops and drops the token, with no Python frame as for a lambda.
    return domain.push_range, MethodType(next, iter(domain.pop_range, object()))


def _parts_of(label: Label) -> tuple[Any, Any, Callable[..., Any]]:
    """Begin, end, and what makes the attributes from a payload: None, with no profiler attached."""
    domain = load_nvtx().get_domain(label.domain)
    color = _OPAQUE | (_DEFAULT_COLOR if label.color is None else label.color)
    describe = functools.partial(domain.get_event_attributes, label.name, color, label.category)
    return *_calls_of(domain, label.overlaps), describe


class DomainRanges(Tool):
    def __init__(self) -> None:
        self._step: Any = None

    def pair(self, label: Label) -> Pair:
        begin, end, describe = _parts_of(label)
        if label.payload:
            return lambda payload: begin(describe(payload)), end
        if (attributes := describe()) is None:
            return functools.partial(begin, None), end
        return MethodType(begin, attributes), end  # lighter than a partial

    @functools.cached_property
    def _steps(self) -> tuple[Any, Any, Any]:
        """One set of attributes serves all steps, as they begin one at a time."""
        begin, end, describe = _parts_of(STEP)
        return begin, end, describe()

    def begin_step(self, number: int) -> None:
        begin, _, attributes = self._steps
        if attributes is not None:
            attributes.payload = number
        self._step = begin(attributes)

    def end_step(self, number: int, finished: bool) -> None:
        if not finished:
            self._mark(UNFINISHED_STEP, number)
        self._steps[1](self._step)

    def identify(self, rank: int | None, role: str | None) -> None:
        if rank is not None:
            self._mark("rank", rank)
        if role is not None:
            self._mark(f"role {role}")

    def _mark(self, message: str, payload: int | None = None) -> None:
        domain = load_nvtx().get_domain(OWN_DOMAIN)
        domain.mark(domain.get_event_attributes(message, None, None, payload))
