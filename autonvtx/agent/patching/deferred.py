"""Times work that a call only sets up: a generator's resumptions, and a returned coroutine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from inspect import GEN_CREATED, getgeneratorstate
from types import CoroutineType, GeneratorType
from typing import Any

from autonvtx.agent import probes
from autonvtx.agent.probes import Args, Entered, Kwargs
from autonvtx.agent.probes.sites import Site

# For these, `Site.adopt` is given the function to call in place of its result.
DELEGATING_SHAPES = ("returns coroutine", "returns generator")


class Resumptions:
    """Gives each resumption of a generator a range. The wrapper does `yield from` this.

    The probe is read anew each time, because a data loader's generator outlives many windows.
    """

    __slots__ = ("_args", "_generator", "_kwargs", "_site")

    def __init__(
        self, site: Site, generator: Generator[Any, Any, Any], args: Args, kwargs: Kwargs
    ) -> None:
        self._site, self._generator, self._args, self._kwargs = site, generator, args, kwargs

    def __iter__(self) -> Resumptions:
        return self

    def __next__(self) -> Any:
        if self._site.probe is None:
            return next(self._generator)
        return self._resume(self._generator.send, None)

    def send(self, value: object) -> Any:
        return self._resume(self._generator.send, value)

    def throw(self, *exception: Any) -> Any:
        return self._resume(self._generator.throw, *exception)

    def close(self) -> Any:
        return self._resume(self._generator.close)

    def _resume(self, method: Callable[..., Any], *values: object) -> Any:
        entered = probes.enter(self._site.probe, self._args, self._kwargs)
        try:
            item = method(*values)
        except BaseException:
            probes.fail(entered)
            raise
        probes.leave(entered)
        return item


async def _awaited(awaitable: Awaitable[Any], entered: Entered) -> Any:
    try:
        result = await awaitable
    except BaseException:
        probes.fail(entered)
        raise
    probes.leave(entered)
    return result


def async_resumption(site: Site, resumption: Awaitable[Any], args: Args, kwargs: Kwargs) -> Any:
    if site.probe is None:
        return resumption
    return _awaited(resumption, probes.enter(site.probe, args, kwargs))


def _call(site: Site, function: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Entered]:
    entered = probes.enter(site.probe, args, kwargs)
    try:
        return function(*args, **kwargs), entered
    except BaseException:
        probes.fail(entered)
        raise


def call_for_coroutine(site: Site, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """One range, from the call to the end of any coroutine that it returns."""
    result, entered = _call(site, function, args, kwargs)
    if entered is None or type(result) is not CoroutineType:
        probes.leave(entered)
        return result
    return _named_like(result, _awaited(result, entered))


def call_for_generator(site: Site, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A range for the call, and one for each resumption of any fresh generator that it returns."""
    result, entered = _call(site, function, args, kwargs)
    probes.leave(entered)
    if type(result) is not GeneratorType or getgeneratorstate(result) != GEN_CREATED:
        return result
    return _named_like(result, _resumed(Resumptions(site, result, args, kwargs)))


def _resumed(resumptions: Resumptions) -> Generator[Any, Any, Any]:
    return (yield from resumptions)


def _named_like(result: Any, timed: Any) -> Any:
    timed.__name__, timed.__qualname__ = result.__name__, result.__qualname__
    return timed
