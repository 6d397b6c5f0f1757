"""Puts a starting worker under an nsys of its own.

Ray kills a worker together with its children and its process group, so an nsys among them would die
before it had written its report. Instead nsys runs detached, on `nsys_keeper`, which hands over the
environment that nsys gave it. The worker starts over in that environment, with its interpreter,
pid and streams unchanged.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

from autonvtx import nsys_command, nsys_reports
from autonvtx.agent import identity
from autonvtx.agent.frameworks.ray import courier, environment, nsys_keeper
from autonvtx.agent.journal import Journal
from autonvtx.agent.tools.choice import attached_profiler
from autonvtx.agent.tools.nvtx_ranges import why_no_domains
from autonvtx.errors import UsageError
from autonvtx.nsys_program import find_nsys
from autonvtx.plan import Plan
from autonvtx.run_folder import claim, layout
from autonvtx.run_folder.report_names import NSYS_OUTPUT_VARIABLE

_TRIGGER = "PYTHON_AUTONVTX_RAY_TRIGGER"
_START_SECONDS = 30.0  # Ray gives a worker 60 to register.

_DETACHED = '("$@" && rm -rf "$TMPDIR"; : > "$0") &'


def enter(plan: Plan, journal: Journal) -> None:
    """Does not return if it succeeds: the process starts again, and comes here a second time."""
    environ = os.environ
    if trigger := environ.pop(_TRIGGER, None):
        journal.event("nsys", output=environ[NSYS_OUTPUT_VARIABLE], trigger=trigger)
    elif environment.NSYS in environ and not attached_profiler() and _may_be_chosen(plan):
        try:
            os.execve(sys.executable, sys.orig_argv, _start_nsys(plan))
        except (OSError, UsageError) as error:
            journal.note("nsys", f"workers on {journal.host} ran without nsys: {error}", True)


def _may_be_chosen(plan: Plan) -> bool:
    rank, settings = identity.rank_from_variables(os.environ), plan.settings
    if rank is None:  # It may get one later, from a collective group.
        settings = replace(settings, ranks=None)
    return identity.is_selected(settings, rank, os.environ.get(environment.ROLE) or None)


def _start_nsys(plan: Plan) -> dict[str, str]:
    """Returns the environment of a process under it."""
    nsys = find_nsys() or shutil.which(os.environ[environment.NSYS])
    if nsys is None:
        raise UsageError("it is not on the PATH that Ray was started with")
    claim.ensure_folder(plan, sys.orig_argv)
    output = nsys_reports.output_path(plan)
    control = os.path.join(str(plan.settings.out), layout.CONTROL)
    stem = os.path.join(control, os.path.basename(output))
    handover, log, done = f"{stem}.environment", stem + courier.LOG, stem + courier.DONE
    extra = json.loads(os.environ.get(nsys_command.EXTRA_OPTIONS_VARIABLE, "[]"))
    trigger = nsys_command.given_options(extra).get("--capture-range") or (
        nsys_command.CUDA_TRIGGER if why_no_domains() else nsys_command.NVTX_TRIGGER
    )
    profile = _profile_command(nsys, plan, output, trigger, extra)
    finish = os.path.join(control, courier.FINISH)
    keeper = [sys.executable, "-S", nsys_keeper.__file__, handover, str(os.getpid()), finish]
    if any(word.endswith(":async") for word in profile):
        keeper.append(log)
    with open(log, "wb") as file:
        subprocess.run(
            ["/bin/sh", "-c", _DETACHED, done, *profile, *keeper],
            env={**os.environ, "TMPDIR": nsys_command.private_tmpdir()},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_SECONDS
    while not os.path.exists(handover):
        if os.path.exists(done) or time.monotonic() > deadline:
            raise UsageError(f"it did not start: {courier.last_words(log)}")
        time.sleep(0.02)
    with open(handover) as text:
        given = json.load(text)
    os.unlink(handover)
    del given["TMPDIR"]
    return {
        **os.environ,
        **given,
        NSYS_OUTPUT_VARIABLE: os.path.basename(output),
        _TRIGGER: trigger,
    }


def _profile_command(
    nsys: str, plan: Plan, output: str, trigger: str, extra: list[str]
) -> list[str]:
    """A late call may reopen a window, so it repeats, unless that would hold back the report."""
    for settings in (replace(plan.settings, discrete=True), plan.settings):
        command = nsys_command.profile_command(nsys, settings, output, trigger=trigger, extra=extra)
        if "--capture-range-end=repeat" not in command:
            break
    return command
