"""Times work that a call only sets up: a generator's resumptions, and a returned coroutine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from types import CoroutineType
from typing import Any

from autonvtx.agent import probes
from autonvtx.agent.probes import Args, Kwargs
from autonvtx.agent.sites import Site


class Resumptions:
    """For `yield from`. The gate is read at each resumption: a loader outlives many windows."""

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


async def _awaited(site: Site, awaitable: Awaitable[Any], args: Args, kwargs: Kwargs) -> Any:
    entered = probes.enter(site.probe, args, kwargs)
    try:
        result = await awaitable
    except BaseException:
        probes.fail(entered)
        raise
    probes.leave(entered)
    return result


def async_resumption(site: Site, resumption: Awaitable[Any], args: Args, kwargs: Kwargs) -> Any:
    return resumption if site.probe is None else _awaited(site, resumption, args, kwargs)


def returned_coroutine(site: Site, result: Any, args: Args, kwargs: Kwargs) -> Any:
    if site.probe is None or type(result) is not CoroutineType:
        return result
    timed: Any = _awaited(site, result, args, kwargs)
    timed.__name__, timed.__qualname__ = result.__name__, result.__qualname__
    return timed
