"""Runs a job from its folder's creation to its closing account."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from autonvtx.launch import process
from autonvtx.launch.environment import job_environment
from autonvtx.launch.relay import Relay, exit_status
from autonvtx.messages import say
from autonvtx.plan import Plan
from autonvtx.run_folder import claim, owners

STRICT_FAILURE = 3


def supervise(plan: Plan, command: Sequence[str]) -> int:
    """Returns the exit status, unless a signal ended the job: then it ends the launcher too."""
    if refused := process.refusal(command[0]):
        return refused
    plan = _claim(plan, command)
    relay = Relay()
    job = process.start(command, job_environment(plan), relay.inherited)
    _let_go_of_streams()
    status = relay.until(lambda: exit_status(job), job)
    succeeded = _close(plan)
    if status == 0 and plan.settings.strict and not succeeded:
        return STRICT_FAILURE
    return process.end_like(status)


def _claim(wanted: Plan, command: Sequence[str]) -> Plan:
    for attempts_left in reversed(range(20)):
        plan = claim.choose_folder(wanted, command)
        try:
            claim.ensure_folder(plan, command)
        except OSError as error:
            lost_a_race = error.strerror == claim.TAKEN
            if lost_a_race and attempts_left:
                continue
            claim.say_unwritable(plan, error)
        break
    return plan


def _let_go_of_streams() -> None:
    """A job that closes its stdin or stdout expects the other end of the pipe to notice."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)


def _close(plan: Plan) -> bool:
    """Prints the account. True if everything asked for happened."""
    if signal.SIGINT in signal.sigpending():
        signal.sigwait([signal.SIGINT])  # That one was the job's.
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        from autonvtx.account.closing import final_account

        account = final_account(plan, shared=owners.one_of_many_tasks())
        if account is None:
            return True
        if account.recorded:
            _say_phase_table(Path(str(plan.settings.out)))
        say("\n".join(account.lines))
        return not account.failures
    except KeyboardInterrupt:
        return False
    except Exception as error:  # The job's status must get out whatever its folder holds.
        say(f"cannot give an account of {plan.settings.out}: {error!r}")
        return False


def _say_phase_table(folder: Path) -> None:
    try:
        from autonvtx.report.brief import phase_table

        table = phase_table(folder)
    except Exception as error:
        say(f"cannot summarise the ranges: {error}")
        return
    if table:
        say(table if isinstance(table, str) else "\n".join(table))
