"""Starts and stops an outside profiler, alone or together with the other ranks under one nsys.

nsys has one capture for all its processes, and obeys any of them. The first stop cuts the others'
steps short, and with `--capture-range-end=repeat` a second stop ends the session and the job. So
the first process to arrive starts the capture and holds it until the last has finished.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from threading import main_thread
from typing import NamedTuple

from autonvtx.agent.journal import Journal
from autonvtx.agent.tools.base import Stretch
from autonvtx.agent.tools.session_state import POLL_SECONDS, Collection, Peer, SessionState
from autonvtx.run_folder.report_names import NSYS_OUTPUT_VARIABLE

# How long a process stands still for another. After that it goes on and looks again at each step.
_PAUSE_SECONDS = 10.0
# How long a capture stays open for a rank that has not reached the window, and for one inside it.
_DUE_SECONDS = 120.0
_INSIDE_SECONDS = 900.0
# How long nsys may take over another process's start or stop.
_LOCK_SECONDS = 120.0


class Trigger(NamedTuple):
    name: str  # as nsys's --capture-range spells it
    is_ready: Callable[[], bool]
    start: Callable[[], None]
    stop: Callable[[], None]


class Triggers:
    """For a process with a profiler to itself. Starts go in order, and stops in reverse."""

    def __init__(self, triggers: Sequence[Trigger], journal: Journal) -> None:
        self._triggers, self._journal = triggers, journal
        self._stretch: Stretch | None = None
        self._joined: list[Trigger] = []

    def enrol(self, rank: int | None, done: Sequence[str]) -> None:
        """This process is selected and counts steps, and will not enter the windows `done`."""

    def enter(self, stretch: Stretch) -> None:
        self._stretch, self._joined = stretch, []
        self.poll()

    def poll(self) -> None:
        """Starts what has become ready since, such as CUDA in the first step."""
        if self._stretch:
            for trigger in self._triggers:
                if trigger not in self._joined and trigger.is_ready():
                    self._joined.append(trigger)
                    self._join(trigger, self._stretch)

    def leave(self, stretch: Stretch) -> None:
        self._stretch = None
        while self._joined:
            self._fire(self._joined.pop().stop)

    def retire(self) -> None:
        """This process will enter no more windows."""

    def _join(self, trigger: Trigger, stretch: Stretch) -> None:
        self._fire(trigger.start)

    def _fire(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # The other trigger may be the one that counts.
            self._journal.note("trigger", f"the profiler may have missed a window: {error}", True)


class SharedTriggers(Triggers):
    def __init__(self, triggers: Sequence[Trigger], journal: Journal, state: SessionState) -> None:
        super().__init__(triggers, journal)
        self._state = state
        self._me = Peer(os.getpid(), time.time_ns())
        self._held: list[Trigger] = []
        # Captures that this process has left and that still run, by trigger.
        self._unfinished: dict[Trigger, int] = {}
        self._left = Stretch()
        self._left_at = 0.0
        self._expected: set[int] = set()

    def enrol(self, rank: int | None, done: Sequence[str]) -> None:
        self._me.rank, self._me.gone = rank, False
        self._me.done += done
        self._state.publish(self._me)

    def enter(self, stretch: Stretch) -> None:
        if stretch.waits_for_peers:
            self._pause_until(self._earlier_capture_has_ended)
        self._me.inside = stretch.keys
        self._state.publish(self._me)
        super().enter(stretch)

    def poll(self) -> None:
        super().poll()
        if self._stretch is None:
            self._settle(0)

    def leave(self, stretch: Stretch) -> None:
        self._stretch, self._joined = None, []
        self._left, self._left_at = stretch, time.monotonic()
        self._me.inside = []
        if stretch.title is None:
            self._me.done += stretch.windows
        self._state.publish(self._me)
        self._expected = self._selected_ranks() if stretch.waits_for_peers else set()
        if self._held and stretch.waits_for_peers and not stretch.is_final:
            self._pause_until(lambda: not self._lagging())
        self._settle(_LOCK_SECONDS)

    def retire(self) -> None:
        self._settle(_LOCK_SECONDS)
        # A capture that it still holds passes on only if it will never need its trigger again.
        self._me.gone = not self._held or not main_thread().is_alive()
        self._state.publish(self._me)

    def _join(self, trigger: Trigger, stretch: Stretch) -> None:
        with self._state.locked(_LOCK_SECONDS) as held:
            if not held:
                self._give_up_on("nsys to start or stop for another process")
                return
            collection = self._state.collection(trigger.name)
            if not collection.running:
                collection = Collection(collection.number + 1, True, 0, stretch.keys)
            self._hold_if_free(trigger, collection)
        self._unfinished[trigger] = collection.number
        self._journal.event(
            "capture",
            trigger=trigger.name,
            number=collection.number,
            output=os.environ.get(NSYS_OUTPUT_VARIABLE),
            step=stretch.first,
            title=stretch.title,
        )

    def _hold_if_free(self, trigger: Trigger, collection: Collection) -> None:
        """A start during a capture does nothing, but lets this process give the stop."""
        holder = self._state.peers().get(collection.holder)
        if trigger not in self._held and not (holder and holder.is_present()):
            collection.holder = self._me.pid
            self._state.set_collection(trigger.name, collection)
            self._held.append(trigger)
            self._fire(trigger.start)

    def _settle(self, patience: float) -> None:
        """Stops the captures that this process holds, or can take over, once no one needs them."""
        if not self._unfinished:
            return
        with self._state.locked(patience if self._held else min(patience, 1)) as held:
            for trigger, number in reversed(list(self._unfinished.items())) if held else ():
                collection = self._state.collection(trigger.name)
                if collection.running and collection.number == number:
                    self._hold_if_free(trigger, collection)
                    if trigger not in self._held or self._is_needed():
                        continue
                    self._held.remove(trigger)
                    self._state.set_collection(trigger.name, Collection(number))
                    self._fire(trigger.stop)
                del self._unfinished[trigger]

    def _is_needed(self) -> bool:
        waited = time.monotonic() - self._left_at
        if any(peer.inside for peer in self._others()):
            if waited < _INSIDE_SECONDS:
                return True
            self._give_up_on("another rank to finish its window")
        elif self._lagging():
            if waited < _DUE_SECONDS:
                return True
            self._give_up_on("another rank to reach the window")
        return False

    def _lagging(self) -> bool:
        """Whether some process has yet to finish what this one has just left."""
        keys = set(self._left.keys)
        if self._left.title is not None or not self._left.waits_for_peers:
            return any(keys & set(peer.inside) for peer in self._others())
        if any(keys - set(peer.done) or keys & set(peer.inside) for peer in self._others()):
            return True
        unknown = self._expected - {peer.rank for peer in self._state.peers().values()}
        return bool(unknown and unknown & self._state.started_ranks())

    def _earlier_capture_has_ended(self) -> bool:
        """Otherwise two windows that follow each other would run into one report."""
        self._settle(0)
        running = (self._state.collection(t.name) for t in self._unfinished if t not in self._held)
        left = set(self._left.keys)
        return not any(each.running and left & set(each.began_with) for each in running)

    def _others(self) -> list[Peer]:
        peers = self._state.peers().values()
        return [peer for peer in peers if peer.pid != self._me.pid and peer.is_present()]

    def _selected_ranks(self) -> set[int]:
        settings = self._journal.plan.settings
        if settings.roles is not None:
            return set()
        started = self._state.started_ranks()
        return started if settings.ranks is None else started & set(settings.ranks)

    def _pause_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PAUSE_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _give_up_on(self, what: str) -> None:
        self._journal.note("peers", f"gave up waiting for {what}; a report may lack its steps")
