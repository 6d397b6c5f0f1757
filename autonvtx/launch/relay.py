"""Passes the launcher's signals on to the job, once each.

The job shares the launcher's process group, so the terminal and job control treat them as one. A
signal sent to that group, or by a scheduler to every process, has then reached the job already, and
nothing in the signal says so. A witness does: a small process in the group that nobody addresses by
its pid. What it received too is not passed on. It also relays SIGKILL, which the launcher cannot.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable

from autonvtx.launch.process import SignalState

_RELAYED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGABRT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU),
    *(signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT),
    *range(getattr(signal, "SIGRTMIN", 0), getattr(signal, "SIGRTMAX", -1) + 1),
}
_WITNESS = """
import _signal as signal, os, time
job = 0
for line in open(0):
    kind, number = line[0], int(line[1:])
    if kind == "j":
        job = number
        continue
    if number not in signal.sigpending():
        time.sleep(0.05)  # A scheduler signals its processes one by one.
    seen = number in signal.sigpending() and signal.sigwait([number])
    os.write(0, b"y" if seen else b"n")
if job:
    os.kill(job, 9)
"""


class Relay:
    """From its creation on, the launcher's signals wait until `until` passes them on."""

    def __init__(self) -> None:
        self.inherited = SignalState.inherited()
        # Some systems discard a signal that has no handler, even while it is blocked.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_RELAYED, signal.SIGCHLD})
        self._line, theirs = socket.socketpair()
        self._line.settimeout(5)
        with theirs:
            self._witness = os.fork()
            if self._witness == 0:
                try:
                    os.dup2(theirs.fileno(), 0)
                    os.set_inheritable(0, True)
                    os.closerange(1, 1024)
                    os.execv(sys.executable, [sys.executable, "-ISc", _WITNESS])
                finally:
                    os._exit(1)

    def until(self, ended: Callable[[], int | None], job: int) -> int:
        """Relays to `job` until `ended`, which is asked after every SIGCHLD, gives a status."""
        self._tell(f"j{job}")
        while (status := ended()) is None:
            number = signal.sigwait({*_RELAYED, signal.SIGCHLD})
            if number != signal.SIGCHLD:
                self._relay(number, job)
        self._dismiss_witness()
        return status

    def _relay(self, number: int, job: int) -> None:
        try:
            if not (self._witnessed(number) and os.getpgid(job) == os.getpgrp()):
                os.kill(job, number)
        except OSError:  # It has just ended.
            pass
        if number == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
            os.kill(os.getpid(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # Stops here.
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _witnessed(self, number: int) -> bool:
        try:
            return self._tell(f"s{int(number)}") and self._line.recv(64).endswith(b"y")
        except OSError:
            return False

    def _tell(self, line: str) -> bool:
        try:
            self._line.sendall(f"{line}\n".encode())
        except OSError:
            return False
        return True

    def _dismiss_witness(self) -> None:
        os.kill(self._witness, signal.SIGKILL)
        os.waitpid(self._witness, 0)
        self._line.close()


def exit_status(child: int) -> int | None:
    """None while `child` runs; negative if a signal ended it."""
    pid, status = os.waitpid(child, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if pid else None
