"""The program that nsys starts. It starts the job in turn, as if nsys were not there.

nsys gives its target pipes for stdout and stderr, changes its signal mask and turns its death by a
signal into an exit status. So this process takes the real streams from the launcher, hands them to
the job, and reports the job's pid and then its status. It stays until the launcher closes the
socket, because nsys drops a report that it is writing in the background when its target ends.
"""

from __future__ import annotations

import json
import os
import signal
import socket
from collections.abc import Mapping
from typing import NoReturn

from autonvtx.common import locations
from autonvtx.launch import process
from autonvtx.launch.relay import RELAYED

_SPARE = "PYTHON_AUTONVTX_SPARE_"


def spare_copies(environment: Mapping[str, str]) -> dict[str, str]:
    """To add to nsys's environment. nsys 2023 drops each variable whose value has a `=`."""
    return {
        _SPARE + name: value.replace("%", "%25").replace("=", "%3D")
        for name, value in environment.items()
        if "=" in value
    }


def command_line(line: int, command: list[str]) -> list[str]:
    """`line` is an inherited socket on which `hand_over` has been called."""
    return [*locations.python_without_agent(__name__), str(line), *command]


def hand_over(line: socket.socket, news: int, signals: process.SignalState) -> None:
    """Sends the launcher's streams and TMPDIR, and the pipe `news` for the job's pid and status."""
    streams = [number for number in (0, 1, 2) if process.is_inherited(number)]
    message = json.dumps([streams, _inherited(), os.environ.get("TMPDIR"), *signals])
    socket.send_fds(line, [message.encode()], [news, *streams])


def main(descriptor_of_line: str, *command: str) -> NoReturn:
    for number in RELAYED:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    line = socket.socket(fileno=int(descriptor_of_line))
    line.set_inheritable(False)
    message, (news, *received), _, _ = socket.recv_fds(line, 65536, 4)
    streams, own_files, tmpdir, ignored, blocked = json.loads(message)
    environment = process.inherited_environment()
    for spare in [name for name in environment if name.startswith(_SPARE)]:
        value = environment.pop(spare).replace("%3D", "=").replace("%25", "%")
        environment.setdefault(spare.removeprefix(_SPARE), value)
    environment.pop("TMPDIR", None)
    if tmpdir is not None:
        environment["TMPDIR"] = tmpdir
    job = os.fork()
    if job == 0:
        os.setpgid(0, 0)  # What nsys sends to its target's group then stops here.
        os.closerange(0, 3)
        for number, copy in zip(streams, received, strict=True):
            os.dup2(copy, number)
        # nsys leaves some of its own open, and waits for whoever holds them.
        for descriptor in set(_inherited()) - set(own_files):
            os.set_inheritable(descriptor, False)
        process.become(command, environment, process.SignalState(ignored, blocked))
    for descriptor in received:
        os.close(descriptor)
    try:
        os.setpgid(job, job)  # Whichever comes first: the launcher may signal the group at once.
    except OSError:
        pass
    _report(news, job)
    _report(news, os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    line.recv(1)
    os._exit(0)


def _inherited() -> list[int]:
    return list(filter(process.is_inherited, map(int, os.listdir("/proc/self/fd"))))


def _report(news: int, number: int) -> None:
    try:
        os.write(news, b"%d\n" % number)
    except OSError:  # The launcher was killed.
        pass
