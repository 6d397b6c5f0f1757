"""What every tool offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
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


STEP = Label(OWN_DOMAIN, None, STEP_RANGE, 0x808080, overlaps=True, payload="int")

# `begin()`, or `begin(payload)` if the label has one, returns the token for `end(token)`. These run
# on every call and must not raise, even when a range outlives its window.
Pair = tuple[Callable[..., Any], Callable[[Any], object]]


class Tool(ABC):
    """Made as the agent loads, so a tool imports its library only once it is used."""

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

    def start(self) -> None:  # noqa: B027
        """A window opens."""

    def drain(self) -> None:  # noqa: B027
        """Waits for the device's queued work, before a window opens or closes."""

    def stop(self) -> None:  # noqa: B027
        """A window closes."""

    def abandon(self) -> None:  # noqa: B027
        """This is a forked child, and the tool belongs to its parent."""
