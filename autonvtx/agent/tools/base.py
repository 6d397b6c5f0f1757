"""What every tool offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autonvtx.plan import OWN_DOMAIN, STEP_RANGE


@dataclass(frozen=True)
class Label:
    domain: str
    category: str | None
    name: str
    color: int | None = None  # 0xRRGGBB
    # The range may end on another thread, or after one that began later.
    overlaps: bool = False
    payload: str | None = None  # "int" or "float"


@dataclass(frozen=True)
class Stretch:
    """What lies between one start of a tool and its stop."""

    windows: tuple[str, ...] = ()
    first: int = 0  # the step under way at the start
    title: str | None = None  # with `--discrete`, the worker call
    waits_for_peers: bool = True
    is_final: bool = False  # The process is ending.

    @property
    def keys(self) -> list[str]:
        """The same in every process that captures the same thing."""
        return list(self.windows) if self.title is None else [f"{self.first} {self.title}"]


STEP = Label(OWN_DOMAIN, None, STEP_RANGE, 0x808080, overlaps=True, payload="int")

# `begin()`, or `begin(payload)` if the label has one, returns the token for `end(token)`. These run
# on every call and must not raise, even when a range outlives its window.
Pair = tuple[Callable[..., Any], Callable[[Any], object]]


class Tool(ABC):
    """Made as the agent loads, so a tool imports its library only once it is used."""

    has_reports = False  # Each start and stop makes a profiler's report.
    stretch = Stretch()  # set before `start`, and again before `stop`

    @abstractmethod
    def pair(self, label: Label) -> Pair: ...

    @abstractmethod
    def begin_step(self, number: int) -> None: ...

    @abstractmethod
    def end_step(self, number: int, finished: bool) -> None:
        """`number` is the one that the step turned out to have."""

    def follow_step(self, number: int) -> None:  # noqa: B027
        """This is a helper process, and its parent is now in that step."""

    def identify(self, rank: int | None, role: str | None) -> None:  # noqa: B027
        """Called before the first step of each capture, for reports that have no run folder."""

    def enrol(self, rank: int | None, done: Sequence[str]) -> None:  # noqa: B027
        """This process is selected and counts steps, but will not enter the windows `done`."""

    def start(self) -> None:  # noqa: B027
        """A window opens."""

    def awaits_device(self) -> bool:
        """Whether `start` found no device, and one may come. `poll` then finishes the start."""
        return False

    def poll(self) -> None:  # noqa: B027
        """Called as steps begin, once the tool has been started: a turn for what had to wait."""

    def drain(self) -> None:  # noqa: B027
        """Waits for the device's queued work, before a window opens or closes."""

    def stop(self) -> None:  # noqa: B027
        """A window closes."""

    def retire(self) -> None:  # noqa: B027
        """A process that has enrolled will enter no more windows."""

    def abandon(self) -> None:  # noqa: B027
        """This is a forked child, and the tool belongs to its parent."""
