"""The one thread that does all periodic work, in ways that the job cannot notice.

`threading` does not know of it, so a job that joins all its threads does not wait for it.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import time
from collections.abc import Callable

from autonvtx.agent.probes.sites import GATE, Site
from autonvtx.run_folder.requests import POLL_SECONDS

_PATIENCE_SECONDS = 0.5  # for a tick to end, before a fork or the exit
# These count a process's threads, to warn of a fork, only after its handlers have run.
_COUNTS_THREADS_LATE = (3, 12) < sys.version_info[:2] < (3, 15)

_running: list[Monitor] = []


class _Thread:
    def __init__(self, tick: Callable[[], None], first_wait: float) -> None:
        self._tick, self._wait, self._id = tick, first_wait, 0
        self._goes_on, self._is_alive = _thread.allocate_lock(), _thread.allocate_lock()
        self._goes_on.acquire()
        self._is_alive.acquire()
        # A new thread inherits the mask, and so never gets one of the job's signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:  # Blocking runs the job's pending handlers, which may raise.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        self._id = _thread.get_native_id()
        GATE.busy.add(_thread.get_ident())  # A rule may be on something that we call.
        try:
            while not self._goes_on.acquire(timeout=self._wait):
                self._wait = POLL_SECONDS
                self._tick()
        finally:
            GATE.busy.discard(_thread.get_ident())
            self._is_alive.release()

    def end(self) -> None:
        self._goes_on.release()
        if self._id == _thread.get_native_id():
            return
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self._is_alive.acquire(timeout=_PATIENCE_SECONDS)
        # The kernel, which Python asks, knows of the thread for a moment longer.
        while os.path.exists(f"/proc/self/task/{self._id}") and time.monotonic() < deadline:
            time.sleep(0.0001)


class Monitor:
    """Calls `tick`, which must not raise. There is no thread while the process forks."""

    def __init__(self, tick: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self._action, self._on_error = tick, on_error
        self._threads: list[_Thread] = []  # at most one; taking it from a list is atomic
        self._forks: list[None] = []  # one for each that is under way
        self._ticking, self._starting = _thread.allocate_lock(), _thread.allocate_lock()
        self._due = time.monotonic() + POLL_SECONDS  # Frequent forks must not put it off for ever.
        _running.append(self)
        self._resume()

    def stop(self) -> bool:
        """Returns whether the last tick has ended. On a hung file system it may not."""
        if self in _running:
            _running.remove(self)
        self._pause()
        return not self._ticking.locked()

    def _tick(self) -> None:
        if self._ticking.acquire(blocking=False):  # An earlier thread may be stuck in one.
            try:
                self._action()
            finally:
                self._due = time.monotonic() + POLL_SECONDS
                self._ticking.release()

    def _pause(self) -> None:
        try:
            self._threads.pop().end()
        except IndexError:
            pass

    def _resume(self, site: Site | None = None) -> None:
        GATE.unwatch(self._resume)
        if self._starting.acquire(blocking=False):
            try:
                if self in _running and not (self._threads or self._forks):
                    self._threads.append(_Thread(self._tick, max(self._due - time.monotonic(), 0)))
            except RuntimeError as error:  # The process may have no more threads, or is ending.
                self._on_error(error)
            finally:
                self._starting.release()

    def before_fork(self) -> None:
        self._forks.append(None)
        self._pause()

    def after_fork(self) -> None:
        del self._forks[-1:]
        if _COUNTS_THREADS_LATE:
            GATE.watch(self._resume)
        else:
            self._resume()


def _tell_all(method: Callable[[Monitor], None]) -> Callable[[], None]:
    def tell() -> None:
        for monitor in _running[:]:
            method(monitor)

    return tell


os.register_at_fork(
    before=_tell_all(Monitor.before_fork),
    after_in_parent=_tell_all(Monitor.after_fork),
    after_in_child=_running.clear,
)
