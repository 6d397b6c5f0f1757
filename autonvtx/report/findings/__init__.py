"""What is wrong with a run, in plain words. docs/reports.md lists the thresholds."""

from __future__ import annotations

from dataclasses import replace

from autonvtx.report.findings.bottlenecks import bottlenecks
from autonvtx.report.findings.evidence import Finding, run_time
from autonvtx.report.findings.layout import finding_lines
from autonvtx.report.findings.slow_steps import slow_steps
from autonvtx.report.findings.stragglers import stragglers
from autonvtx.report.summary import Group, Summary

__all__ = ["Finding", "finding_lines", "findings_of", "why_none"]


def findings_of(summary: Summary) -> list[Finding]:
    """Most time at stake first."""
    found = [
        _completed(finding, summary, group)
        for group in summary.groups
        for check in (stragglers, bottlenecks, slow_steps)
        for finding in check(group)
    ]
    return sorted(found, key=lambda finding: -finding.total_ns)


def _completed(finding: Finding, summary: Summary, group: Group) -> Finding:
    in_phase = (label.name for label, _ in summary.ranges if label.category == finding.phase)
    where = finding.where or (next(in_phase, None) if finding.phase else None)
    share = min(1.0, finding.total_ns / run_time(group)) if finding.total_ns else 0.0
    return replace(finding, where=where, share=share)


def why_none(summary: Summary) -> str:
    if any(group.has_steps and group.counted.sum() > 1 for group in summary.groups):
        return "No findings."
    return "No findings: they need at least two finished steps after the warm-up."
