"""A site is one wrapper's view of the gate. The switchboard flips all sites at once."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from autonvtx.agent import probes
from autonvtx.agent.boot import REVIVER
from autonvtx.agent.probes import Args, Kwargs, Probe

if TYPE_CHECKING:
    from autonvtx.agent.sleeper import Sleeper
    from autonvtx.agent.tally import Tally

Watcher = Callable[["Site"], None]


@dataclass(frozen=True, eq=False)
class Binding:
    """A selector that applies to a site."""

    selector: int | None  # its place in `Plan.selectors()`
    target: str
    qualname: str
    receiver: Any = None  # see `Found`
    # In place of a selector: a framework's own probe, made from the process's session.
    make_probe: Callable[[Any], Probe | None] | None = None


class Maker(Protocol):
    def step_probes(self, site: Site) -> list[Probe]:
        """Each of these reads arguments. Also sets `site.tally`."""

    def range_probe(self, site: Site) -> Probe | None: ...
    def error(self, error: Exception) -> None: ...


class Site:
    """`probe` is None when a call costs nothing more, and the site itself when it needs thought."""

    __slots__ = (
        "__weakref__",
        "adopt",
        "bindings",
        "board",
        "code",
        "compiling",
        "function",
        "idle",
        "marks",
        "probe",
        "ranged",
        "shape",
        "sleeper",
        "tally",
    )
    reads_arguments, is_nested = True, None

    def __init__(self, board: Switchboard, shape: str, function: Any) -> None:
        self.board = board
        self.shape = shape
        self.function = function  # gives the names of the arguments
        self.bindings: list[Binding] = []
        self.code: CodeType | None = None  # the wrapper's
        self.compiling = board.compiling
        # Takes over a call's result when the time is spent later, as in a generator.
        self.adopt: Callable[[Any, Args, Kwargs], Any] | None = None
        self.sleeper: Sleeper | None = None
        self.forget()
        board.add(self)

    def selected(self) -> list[tuple[int, Binding]]:
        return [(each.selector, each) for each in self.bindings if each.selector is not None]

    def forget(self) -> None:
        self.marks: list[Probe] | None = None
        self.ranged: list[Probe | None] = []  # the range's probe, once it is made
        self.idle = False
        self.tally: Tally | None = None  # the short way, if its one mark has one
        self._set_probe(self if self.board.maker else None)

    def choose_probe(self) -> None:
        board = self.board
        emitting = None
        while emitting is not board.emitting:  # Another thread may flip the gate meanwhile.
            emitting = board.emitting
            if not (self.idle or self.tally) or board.watchers or (emitting and not self.ranged):
                self._set_probe(self if board.maker else None)
            elif tally := self.tally:
                tally.ranged = self.ranged[0] if emitting else None
                self._set_probe(tally)
            else:
                self._set_probe(self.ranged[0] if emitting else None)

    def _set_probe(self, probe: Any) -> None:
        self.probe = probe
        if self.sleeper:  # Once a compiler has seen the code, changing it would recompile.
            self.sleeper.set_awake(probe is not None or self.compiling is not bool)

    def enter(self, args: Args, kwargs: Kwargs) -> list[tuple[Probe, Any]]:
        entered: list[tuple[Probe, Any]] = []
        board, thread = self.board, get_ident()
        maker = board.maker
        # A rule may be on something that we call ourselves, such as json.dumps.
        if maker is None or thread in board.busy:
            return entered
        board.busy.add(thread)
        try:
            for watcher in board.watchers:
                watcher(self)
            if (marks := self.marks) is None:
                marks = self.marks = maker.step_probes(self)
                self.idle = not marks
            # Marks come first: one may open the window that this very call belongs in.
            for mark in marks:
                entered.append((mark, mark.enter(args, kwargs)))
            if board.emitting:
                if not (ranged := self.ranged):
                    ranged = self.ranged = [maker.range_probe(self)]
                if begun := probes.enter(ranged[0], args, kwargs):
                    entered.append(begun)
        except RecursionError:
            pass  # The job's own call is about to meet the same limit.
        except Exception as error:
            self.marks, self.ranged = self.marks or [], [None]
            self.idle = not self.marks
            maker.error(error)
        finally:
            board.busy.discard(thread)
        if self.idle or self.tally:
            self.choose_probe()
        return entered

    def leave(self, entered: list[tuple[Probe, Any]]) -> None:
        while entered:
            probe, token = entered.pop()
            probe.leave(token)

    def returned(self, entered: list[tuple[Probe, Any]], result: object) -> None:
        while entered:
            probes.returned(entered.pop(), result)

    def fail(self, entered: list[tuple[Probe, Any]]) -> None:
        while entered:
            probe, token = entered.pop()
            probe.fail(token)

    def __reduce__(self) -> Any:
        """Wrappers in `__main__` are pickled by value, to places that may lack autonvtx.

        So the pickle names only the standard library: it calls the agent's reviver if there is one,
        and else makes a site that is always closed.
        """
        bindings = [(at, b.target, b.qualname) for at, b in self.selected() if b.receiver is None]
        reviver = _Call(getattr, _Call(importlib.import_module, "sys"), REVIVER, SimpleNamespace)
        closed = {"compiling": bool, "probe": None, "adopt": None}
        details = {"shape": self.shape, "bindings": bindings}
        return functools.partial(reviver, **closed, **details), (), {"function": self.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.function = state["function"]


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced

    def __call__(self) -> None:
        raise TypeError("only callable once unpickled")


class Switchboard:
    def __init__(self) -> None:
        self.emitting = False
        self.maker: Maker | None = None  # None: every site is closed for good
        self.compiling: Callable[[], bool] = bool
        self.exempt: Callable[[CodeType], object] = id
        # While there is one, every call goes the slow way and is shown to it first.
        self.watchers: tuple[Watcher, ...] = ()
        self.busy: set[int] = set()  # threads that are in the agent's own code
        self._sites: set[weakref.ref[Site]] = set()

    def add(self, site: Site) -> None:
        self._sites.add(weakref.ref(site, self._sites.discard))

    def sites(self) -> list[Site]:
        return [site for reference in self._sites.copy() if (site := reference())]

    def set_emitting(self, emitting: bool) -> None:
        if emitting is not self.emitting:
            self.emitting = emitting
            self._choose_probes()

    def watch(self, watcher: Watcher) -> None:
        if watcher not in self.watchers:
            self.watchers = (*self.watchers, watcher)
            self._choose_probes()

    def unwatch(self, watcher: Watcher) -> None:
        # Each site finds its own way back to the fast path, at its next call.
        if watcher in self.watchers:
            self.watchers = tuple(each for each in self.watchers if each != watcher)

    def compiler_loaded(self, exempt: Callable[[CodeType], None]) -> None:
        """A wrapper that the compiler meets as a frame just runs."""
        self.exempt = exempt
        for site in self.sites():
            if site.code:
                exempt(site.code)

    def compiler_used(self, compiling: Callable[[], bool]) -> None:
        """A wrapper that it inlines is silent."""
        if compiling is not self.compiling:
            self.compiling = compiling
            for site in self.sites():
                site.compiling = compiling
                site.choose_probe()

    def reset(self, maker: Maker | None) -> None:
        self.maker, self.emitting, self.watchers = maker, False, ()
        self.busy.clear()
        for site in self.sites():
            site.forget()

    def _choose_probes(self) -> None:
        for site in self.sites():
            site.choose_probe()


# One for the process, as the sites of `autonvtx.annotate` outlive any one `install()`.
BOARD = Switchboard()
