"""`--tool nsys` leaves a job's streams, signals and status its own, as the plain launcher does."""

import os
import signal

import pytest

from tests.support import guests
from tests.support.guests import state_of, wait_until
from tests.support.jobs import AUTONVTX, PYTHON
from tests.support.nsys_tool import BOTH_VERSIONS, on_path, reports

UNDER_NSYS = ("--tool", "nsys")


@pytest.mark.nsys
@pytest.mark.parametrize("version", BOTH_VERSIONS)
def test_streams_and_status_are_the_jobs_and_a_detached_helper_is_left(job, request, version):
    script = "cat; echo mine >&2; setsid sleep 900 > /dev/null 2>&1 & echo $! > helper; exit 42"
    env = on_path(request.getfixturevalue(version))
    done = job.run(*UNDER_NSYS, "--", "sh", "-c", script, stdin="in\n", status=42, env=env)
    helper = int((job.folder / "helper").read_text())
    assert state_of(helper) != "Z"
    os.kill(helper, signal.SIGKILL)
    assert done.stdout == "in\n"
    first, *rest = done.stderr.splitlines()
    assert first == "mine" and all(line.startswith("autonvtx: ") for line in rest)
    assert len(reports(job)) == 1


def test_the_job_inherits_the_launchers_open_files(job, nsys):
    with open(job.folder / "extra", "w") as extra:
        command = (PYTHON, "-c", f"import os; os.write({extra.fileno()}, b'mine')")
        job.run(*UNDER_NSYS, *command, pass_fds=[extra.fileno()], env=on_path(nsys))
    assert (job.folder / "extra").read_text() == "mine"


def test_death_by_signal_is_reproduced(job, nsys):
    job.run(*UNDER_NSYS, "--", "sh", "-c", "kill -9 $$", status=-9, env=on_path(nsys))
    assert len(reports(job)) == 1


@pytest.mark.parametrize("send", [guests.to_launcher, guests.to_group, guests.to_every_process])
def test_a_signal_reaches_the_job_once(job, nsys, send):
    numbers = [signal.SIGUSR1, signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    received = guests.signals_received(job, send, numbers, *UNDER_NSYS, env=on_path(nsys))
    assert received == [number.name for number in numbers]
    assert len(reports(job)) == 1


def test_stopping_and_killing_the_launcher_reach_the_job(job, nsys):
    command = [*AUTONVTX, "run", *UNDER_NSYS, "--", PYTHON, "-c", guests.COUNTING_SIGNALS]
    launcher = job.start(*command, env=on_path(nsys))
    pid = int(launcher.stdout.readline())
    launcher.send_signal(signal.SIGTSTP)
    wait_until(lambda: state_of(pid) == "T")
    os.killpg(launcher.pid, signal.SIGKILL)
    wait_until(lambda: state_of(pid) == "Z")


def test_extra_options_reach_nsys_and_replace_ours(job, nsys):
    extra = "--nsys-args=-t nvtx,osrt --export sqlite"
    job.run(*UNDER_NSYS, extra, "--", "true", env=on_path(nsys))
    (report,) = reports(job)
    assert report.with_suffix(".sqlite").exists()


@pytest.mark.parametrize(
    ("extra", "cause"), [("--bogus", "'--bogus'"), ("-o x", "--out"), ("-t osrt", "osrt,nvtx")]
)
def test_a_bad_option_exits_2_before_the_job_starts(job, nsys, extra, cause):
    done = job.run(*UNDER_NSYS, f"--nsys-args={extra}", "touch", "ran", status=2, env=on_path(nsys))
    assert cause in done.stderr
    assert not any(job.folder.iterdir())


def test_a_users_own_nsys_is_not_doubled_and_its_fatal_default_is_pointed_out(job, nsys):
    own = [nsys.path, "profile", "-t", "nvtx", "-s", "none", "-c", "nvtx", "-p", "capture@autonvtx"]
    assert "second nsys" in job.run(*UNDER_NSYS, *own, "true", status=2).stderr
    done = job.run("--steps", "2", *own, "true", env={"TMPDIR": job.folder})
    assert done.stderr.startswith("autonvtx: nsys will end the job when the window closes")


def test_an_unwritable_folder_does_not_cost_the_job(job, nsys):
    command = ["run", "--out", "/dev/null/run", *UNDER_NSYS, "--", "echo", "ran"]
    done = job.autonvtx(*command, env={**on_path(nsys), "TMPDIR": job.folder})
    assert done.stdout == "ran\n"
    assert done.stderr.count("cannot write") == 1
    (report,) = job.folder.rglob("*.nsys-rep")
    assert str(report) in done.stderr
