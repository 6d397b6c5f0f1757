"""What is wrong with a run, where, and what it costs. docs/reports.md lists the thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from autonvtx.report.findings import remedies
from autonvtx.report.findings.bottlenecks import slow_collectives, slow_data
from autonvtx.report.findings.evidence import FEWEST_STEPS, Comparable, Finding, run_time
from autonvtx.report.findings.layout import finding_lines
from autonvtx.report.findings.ledger import Ledger
from autonvtx.report.findings.long_slowdown import over_whole_life
from autonvtx.report.findings.memory_growth import memory_growth
from autonvtx.report.findings.on_gpu import gpu_bottlenecks, gpu_run_time
from autonvtx.report.findings.overhead import overhead, take_out
from autonvtx.report.findings.overlaps import without_echoes
from autonvtx.report.findings.pauses import pauses
from autonvtx.report.findings.periodic import periodic
from autonvtx.report.findings.slow_steps import slow_steps
from autonvtx.report.findings.slowdown import slowdown
from autonvtx.report.findings.stalls import stalls
from autonvtx.report.findings.stragglers import stragglers, stragglers_in_bursts
from autonvtx.report.findings.unlabelled import unlabelled
from autonvtx.report.findings.where import may_wait_for_gpu
from autonvtx.report.gpu_tables import all_clear
from autonvtx.report.summary import Group, Summary

__all__ = ["Finding", "finding_lines", "findings_of", "why_none"]

# The most telling explanation comes first, as each takes its time out of the ledger.
# `slowdown` must: it works on the tables from which the ledger makes its path on first use.
_CHECKS = (
    *(slowdown, stragglers, pauses, periodic, stragglers_in_bursts, slow_data, slow_steps),
    *(slow_collectives, unlabelled, gpu_bottlenecks),
)
_IN_GPU_TIME = (
    *("gpu_straggler", "gpu_idle", "sync_stall", "launch_bound"),
    *("exposed_communication", "exposed_copies"),
)


def findings_of(summary: Summary) -> list[Finding]:
    """A stall that has not ended comes first, and then the most time at stake."""
    found: list[Finding] = []
    for group in summary.groups:
        ours = list(overhead(group))
        leads = group is summary.groups[0]
        if group.stream and not group.has_gpu and group.stream.counted.sum() >= FEWEST_STEPS:
            on_stream = _about_time(group.stream, leads, [])
            found += (_with_share(_in_stream_time(each), group.stream) for each in on_stream)
        else:
            found += (_with_share(each, group) for each in _about_time(group, leads, ours))
        found += (_with_share(each, group) for each in ours)
    found = without_echoes(found)
    found += (each for group in summary.groups for each in memory_growth(group))
    found = sorted(over_whole_life(found, summary.groups[0]), key=lambda each: -each.total_ns)
    going_on, over = stalls(summary)
    return [*going_on, *found, *over]


def _about_time(group: Group, leads: bool, ours: list[Finding]) -> Iterator[Finding]:
    cells = Comparable.of(group)
    checks = _CHECKS if len(cells.columns) >= FEWEST_STEPS else _checks_of_one_stretch(group)
    if not checks or not len(cells.columns):
        return
    ledger = Ledger(group, cells, leads)
    for finding in ours:
        take_out(finding, ledger)
    for check in checks if ledger.run > 0 else ():
        for finding in check(ledger):
            is_sure = finding.kind in _IN_GPU_TIME or not may_wait_for_gpu(group, finding.phase)
            yield finding if is_sure else _in_doubt(finding, group)


def _checks_of_one_stretch(group: Group) -> tuple[Callable[[Ledger], Iterator[Finding]], ...]:
    """A profiler's trace with one step or none. The whole life of a job would hold its set-up."""
    is_a_trace = group.has_gpu or all(process.log is None for process in group.processes)
    is_warm_up = (group.warm_up & group.counted).any()
    return (slow_data, gpu_bottlenecks) if is_a_trace and not is_warm_up else ()


def _in_stream_time(finding: Finding) -> Finding:
    if finding.kind == "gc":  # Collections keep the host's times.
        return finding
    remedy = remedies.STREAM_OTHER if finding.kind == "unlabelled" else finding.remedy
    return replace(finding, text=finding.text.replace("host time", "stream time"), remedy=remedy)


def _in_doubt(finding: Finding, group: Group) -> Finding:
    text = f"{finding.text}. With CUDA, the host may only be waiting there for earlier GPU work"
    remedy = finding.remedy if group.has_gpu else remedies.GPU_WAIT
    return replace(finding, text=text, remedy=remedy, may_be_gpu_wait=True)


def _with_share(finding: Finding, group: Group) -> Finding:
    if not finding.total_ns:
        return finding
    whole = gpu_run_time(group) if finding.kind in _IN_GPU_TIME else run_time(group)
    time = min(finding.total_ns, whole)
    return replace(finding, total_ns=time, share=round(time / whole, 4))


def why_none(summary: Summary) -> str:
    for group in summary.groups:
        if group.has_gpu and (group.counted & ~group.warm_up).any():
            return f"No findings. {all_clear(group)}"
    if any(group.has_steps and group.counted.sum() > 1 for group in summary.groups):
        return "No findings."
    if any(group.profile and not group.has_steps for group in summary.groups):
        return "No findings: no step was counted. See the lines, or --format rules for a step rule."
    return "No findings: they need at least two finished steps after the warm-up."
