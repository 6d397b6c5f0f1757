"""What is wrong with a run, in plain words. docs/reports.md lists the thresholds."""

from __future__ import annotations

from autonvtx.report.findings.bottlenecks import bottlenecks
from autonvtx.report.findings.evidence import Finding
from autonvtx.report.findings.slow_steps import slow_steps
from autonvtx.report.findings.stragglers import stragglers
from autonvtx.report.summary import Summary

__all__ = ["Finding", "findings_of", "why_none"]


def findings_of(summary: Summary) -> list[Finding]:
    found = [
        finding
        for group in summary.groups
        for check in (stragglers, bottlenecks, slow_steps)
        for finding in check(group)
    ]
    # What happens in every step matters more than what happened once.
    return sorted(found, key=lambda finding: (bool(finding.steps), -finding.amount_ns))


def why_none(summary: Summary) -> str:
    if any(group.has_steps and group.counted.sum() > 1 for group in summary.groups):
        return "No findings."
    return "No findings: they need at least two finished steps after the warm-up."
