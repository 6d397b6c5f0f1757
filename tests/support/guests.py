"""Checks that a launcher is a good guest, for use with and without nsys in between."""

import os
import shutil
import signal
import subprocess
import time

from tests.support import needs
from tests.support.jobs import AUTONVTX, PYTHON

# Reads each delivery with sigwait, so that two in a row cannot pass for one.
COUNTING_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(number.name, flush=True)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def _stat(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()
    except OSError:
        return ["Z", "0"]


def state_of(pid):
    """`T` if stopped, `Z` if gone."""
    return _stat(pid)[0]


def family_of(ancestor):
    parents = {int(pid): int(_stat(pid)[1]) for pid in os.listdir("/proc") if pid.isdigit()}
    family = [ancestor]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return family


def to_launcher(launcher, number):
    os.kill(launcher, number)


def to_group(launcher, number):
    os.killpg(launcher, number)


def to_every_process(launcher, number):
    """As a scheduler does."""
    for pid in reversed(family_of(launcher)):
        os.kill(pid, number)


def signals_received(job, send, numbers, *options, env=None):
    command = [*AUTONVTX, "run", "--out", job.out, *options, "--", PYTHON, "-c", COUNTING_SIGNALS]
    launcher = job.start(*command, env=env, preexec_fn=default_signals)
    launcher.stdout.readline()
    received = []
    for number in numbers:
        send(launcher.pid, number)
        received.append(launcher.stdout.readline().strip())
        time.sleep(0.25)  # Time for a second delivery to show.
    launcher.send_signal(signal.SIGUSR2)
    received += launcher.stdout.read().split()
    assert launcher.wait() == 0
    return received


def default_signals():
    """A test run in the background inherits these ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def in_private_mounts(job, setup, command):
    """Runs the shell commands where they may mount file systems that nobody else sees."""
    for flags in ("-m", "-rm"):
        if shutil.which("unshare") and not subprocess.call(["unshare", flags, "true"]):
            return job.execute("unshare", flags, "sh", "-ec", f'{setup}; exec "$@"', "sh", *command)
    return needs.missing("a mount namespace")
