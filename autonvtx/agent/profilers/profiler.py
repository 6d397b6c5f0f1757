"""What a profiler offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Capture:
    """What lies between one start of the profilers and their stop. It makes one report."""

    windows: tuple[str, ...] = ()  # such as "10-12"; several where they overlap
    first: int = 0  # the step under way at the start
    title: str | None = None  # with `--discrete`, the worker's call
    waits_for_peers: bool = True  # for other ranks under the same nsys
    is_final: bool = False  # The process is ending.

    @property
    def keys(self) -> list[str]:
        """Names that are the same in every process that captures the same thing."""
        return list(self.windows) if self.title is None else [f"{self.first} {self.title}"]


class Profiler(ABC):
    """Made as the agent loads, so a profiler imports its library only once it is used."""

    @abstractmethod
    def start(self, capture: Capture) -> None: ...

    @abstractmethod
    def stop(self, capture: Capture) -> None: ...

    def poll(self) -> None:  # noqa: B027
        """Called as each step begins, from the first start on: a turn for what had to wait."""

    def awaits_device(self) -> bool:
        """Whether `start` found no GPU in use, and one may come. `poll` then finishes the start."""
        return False

    def enrol(self, rank: int | None, trains: bool, done: Sequence[str]) -> None:  # noqa: B027
        """Other ranks may wait for this process at any window but those that are `done`."""

    def retire(self) -> None:  # noqa: B027
        """They no longer may."""
