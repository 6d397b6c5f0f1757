"""wrapt proxies, for what is not a Python function: builtins, cached and partial callables, and the
object behind a `with` block."""

from __future__ import annotations

from types import MethodType
from typing import Any

from autonvtx.agent import libraries, probes
from autonvtx.agent.probes import Args, Entered, Kwargs
from autonvtx.agent.sites import Site

_wrapt = libraries.load("wrapt")
# Since wrapt 2, ObjectProxy makes everything look iterable.
_Proxy: Any = getattr(_wrapt, "BaseObjectProxy", _wrapt.ObjectProxy)


class CallableProxy(_Proxy):  # type: ignore[misc]
    _self_site: Any = None

    def __init__(self, wrapped: Any, site: Site) -> None:
        super().__init__(wrapped)
        self._self_site = site

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        site = self._self_site
        if site.adopt is not None:
            return site.adopt(self.__wrapped__(*args, **kwargs), args, kwargs)
        entered = probes.enter(site.probe, args, kwargs)
        try:
            result = self.__wrapped__(*args, **kwargs)
        except BaseException:
            probes.fail(entered)
            raise
        probes.leave(entered)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds and self.__class__ is not MethodType else self

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Either a name, under which this proxy is now found, or a recipe for the bare callable.
        return self.__wrapped__.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


class _Block(_Proxy):  # type: ignore[misc]
    def __init__(self, wrapped: Any, site: Site, args: Args, kwargs: Kwargs) -> None:
        super().__init__(wrapped)
        self._self_call = site, args, kwargs
        self._self_open: list[Entered] = []

    def _self_begin(self) -> None:
        site, args, kwargs = self._self_call
        self._self_open.append(probes.enter(site.probe, args, kwargs))

    def _self_end(self, failed: bool) -> None:
        if self._self_open:
            (probes.fail if failed else probes.leave)(self._self_open.pop())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)  # contextlib's managers are decorators too

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __enter__(self) -> Any:
        self._self_begin()
        try:
            return self.__wrapped__.__enter__()
        except BaseException:
            self._self_end(failed=True)
            raise

    def __exit__(self, *exception: Any) -> Any:
        try:
            return self.__wrapped__.__exit__(*exception)
        finally:
            self._self_end(exception[0] is not None)

    async def __aenter__(self) -> Any:
        self._self_begin()
        try:
            return await self.__wrapped__.__aenter__()
        except BaseException:
            self._self_end(failed=True)
            raise

    async def __aexit__(self, *exception: Any) -> Any:
        try:
            return await self.__wrapped__.__aexit__(*exception)
        finally:
            self._self_end(exception[0] is not None)


def timed_block(site: Site, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    is_manager = hasattr(type(manager), "__enter__") or hasattr(type(manager), "__aenter__")
    # One that can also be awaited is left alone, as the proxy could not be.
    if site.probe is None or not is_manager or hasattr(type(manager), "__await__"):
        return manager
    return _Block(manager, site, args, kwargs)
