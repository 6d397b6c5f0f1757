"""The few lines that end a run."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autonvtx.account import processes as about
from autonvtx.account import wording
from autonvtx.account.processes import Finding, Process
from autonvtx.account.rules import rule_findings
from autonvtx.account.windows import setting_findings, window_findings
from autonvtx.common.errors import UsageError
from autonvtx.common.messages import say
from autonvtx.plan import Plan
from autonvtx.run_folder import claim, layout, owners, requests
from autonvtx.run_folder.reader import Run, read_run

_REPORT_SUFFIXES = (".nsys-rep", ".qdstrm", ".json")


@dataclass(frozen=True)
class Account:
    lines: tuple[str, ...]
    failures: tuple[str, ...]  # the lines that make `--strict` fail
    recorded: bool = False  # the folder holds the recorder's ranges


def closing_account(
    folder: Path, plan: Plan | None = None, more: Sequence[Finding] = ()
) -> Account:
    """`plan` spares reading it from the folder. `more` is what only the launcher knows."""
    run = read_run(folder)
    return _account(run, plan or Plan.from_json(run.manifest["plan"]), more)


def final_account(plan: Plan, more: Sequence[Finding] = (), *, shared: bool) -> Account | None:
    """Leaves the run. Where owners have `shared` one log, only the last to leave gives one."""
    folder = Path(str(plan.settings.out))
    owners.leave(str(folder), plan.run_id)
    others = owners.still_running(str(folder))
    # One that joins late speaks again, because the earlier account could not know of it.
    key = f"account {len(owners.roll_call(str(folder)))}"
    if shared and (others or not claim.is_first_in_folder(plan, key)):
        return _from_findings(more) if more else None
    was_warned = claim.was_said(plan, claim.UNWRITABLE)
    if not others:
        claim.remove_local_marks(plan)
    try:
        return closing_account(folder, plan, more)
    except UsageError:
        lost = f"there is no account of this run: {wording.path(folder)} is missing"
        told = _from_findings(more if was_warned else [*more, Finding(lost)])
        return replace(told, failures=(*told.failures, lost))


def say_account(plan: Plan) -> None:
    """For the exit of a job's first process, where there is no launcher."""
    folder = Path(str(plan.settings.out))
    if any(str(owner) == plan.run_id for owner in owners.roll_call(str(folder))):
        account = final_account(plan, shared=True)
    elif claim.was_said(plan, claim.UNWRITABLE) or plan.settings.windows is None:
        account = None
        if not owners.one_of_many_tasks():
            claim.remove_local_marks(plan)
    elif owners.Owner.this_process().task == 0:
        account = _account(Run(folder, {}, ()), plan, ())
    else:
        account = None
    if account and account.lines:
        say("\n".join(account.lines))


def _account(run: Run, plan: Plan, more: Sequence[Finding]) -> Account:
    others = [o for o in owners.still_running(str(run.folder)) if str(o) != plan.run_id]
    processes = about.processes_of(run, others)
    recorded = any(p.tool == "record" and p.log.all("label") for p in processes)
    findings = [
        *about.overview(processes),
        *about.absentees(plan, processes),
        *window_findings(plan, requests.read(str(run.folder)) if run.manifest else (), processes),
        *setting_findings(plan, processes),
        *rule_findings(plan, processes),
        *about.unseen_ranges(processes),
        *about.unfetched_records(processes),
        *about.notes(processes),
        *more,
    ]
    lost = any(finding.failure for finding in findings)
    findings += map(Finding, _whereabouts(run, plan, processes, recorded, lost))
    return _from_findings(findings, recorded)


def _from_findings(findings: Sequence[Finding], recorded: bool = False) -> Account:
    return Account(
        tuple(dict.fromkeys(finding.text for finding in findings)),
        tuple(dict.fromkeys(finding.text for finding in findings if finding.failure)),
        recorded,
    )


def _whereabouts(
    run: Run, plan: Plan, processes: Sequence[Process], recorded: bool, lost: bool
) -> Iterator[str]:
    folder = wording.path(run.folder)
    if run.manifest and (moved := claim.displacement(plan.run_id, folder)):
        yield moved
    found = (run.folder / layout.REPORTS).glob("*") if run.manifest else ()
    reports = sorted(path.name for path in found if path.suffix in _REPORT_SUFFIXES)
    if reports:
        yield f"reports in {Path(folder, layout.REPORTS)}: {wording.listed(reports)}"
    profiled = any(
        process.log.latest("process").get("profiler")
        and process.tool == "nvtx"
        and (process.log.all("fired") or process.log.all("window"))
        for process in processes
    )
    if reports or recorded:
        yield f"next: autonvtx report {shlex.quote(folder)}"
    elif profiled and plan.settings.tool != "nsys":
        yield "the ranges are in the profiler's own report; next: autonvtx report FILE.nsys-rep"
    elif not processes:
        yield "next: autonvtx doctor"
    elif lost:
        yield f"the run's record is in {folder}"
