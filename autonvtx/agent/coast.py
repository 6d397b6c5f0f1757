"""A stretch of steps in which no window opens or closes, so that they need only be counted.

A step leaves the caches cold, and each kind of operation then costs microseconds. So a turn takes
no lock and sets only the progress file. The counter and the capture catch up when the coast stops.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic_ns

from autonvtx.run_folder.layout import Progress

_MOST_STEPS = 512  # `stop` runs through those that are left.
_FINISHED, _LAST, _CURRENT, _START = map(
    Progress._fields.index, ("finished", "last", "current", "current_start_ns")
)

Lock = AbstractContextManager[object]


class Coast:
    """Lasts for `steps` turns from step `number`, or until it is stopped.

    After `until_ns`, `renew` is given the time and answers with a new limit, or 0 to end it.
    `fields` are the numbers of the mapped progress file. `between` is called under `lock` with the
    number of the step that ends, and `on_stop` with how many have ended and when the last did.
    """

    __slots__ = (
        "_before",
        "_between",
        "_ending",
        "_fields",
        "_lock",
        "_numbers",
        "_on_stop",
        "_renew",
        "_until_ns",
    )

    def __init__(
        self,
        number: int,
        steps: int,
        until_ns: int,
        renew: Callable[[int], int],
        fields: memoryview,
        lock: Lock,
        between: Callable[[int], None] | None,
        on_stop: Callable[[int, int], None],
    ) -> None:
        self._numbers = range(number, number + min(steps, _MOST_STEPS))
        self._ending = iter(self._numbers)  # Taking from it is atomic.
        self._until_ns, self._fields, self._lock = until_ns, fields, lock
        self._renew, self._between, self._on_stop = renew, between, on_stop
        self._before = number - 1 - fields[_FINISHED]  # steps that this launch has not finished

    def turn(self) -> bool:
        """Ends a step and begins the next, unless the coast is over. Returns whether it did."""
        if (now := monotonic_ns()) >= self._until_ns:
            self._until_ns = until_ns = self._renew(now)
            if not until_ns:
                return False
        if self._between is None:
            number = next(self._ending, None)
        else:
            with self._lock:
                if (number := next(self._ending, None)) is not None:
                    self._between(number)
            now = monotonic_ns()
        if number is None:
            return False
        fields = self._fields
        fields[_START], fields[_CURRENT] = now, number + 1
        fields[_LAST], fields[_FINISHED] = number, number - self._before
        return True

    def stop(self) -> int:
        """Returns how many turns there were."""
        # One call that takes all that are left, as another thread may be about to take one.
        turns = min(self._ending, default=self._numbers.stop) - self._numbers.start
        if turns:
            self._on_stop(turns, self._fields[_START])
        return turns
