"""Time that every rank loses in every step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autonvtx.report.findings import remedies
from autonvtx.report.findings.evidence import (
    FEWEST_STEPS,
    MS,
    Comparable,
    Finding,
    in_every_step,
    of_role,
    place,
    usually,
    with_gaps,
)
from autonvtx.report.gpu import BUSY, EXPOSED, IDLE
from autonvtx.report.model import Array
from autonvtx.report.summary import Group
from autonvtx.report.wording import duration, percent

# The least share of a step, and the least time.
DATA = (0.5, 50 * MS)
COMMUNICATION = (0.5, 100 * MS)
BACKWARD = (0.5, 100 * MS)
GPU_IDLE = (0.3, 2 * MS)
GPU_COMMUNICATION = (0.2, 2 * MS)
LEAST_BACKWARD_RATIO = 10

_REMEDIES = {
    "data": remedies.DATA,
    "communication": remedies.COMMUNICATION,
    "backward": remedies.BACKWARD,
}


def bottlenecks(group: Group) -> Iterator[Finding]:
    cells = Comparable.of(group)
    if len(cells.columns) >= FEWEST_STEPS:
        # With a GPU the host runs ahead and blocks anywhere, so its times prove nothing.
        yield from (_on_gpu if group.has_gpu else _on_host)(group, cells)


def _on_every_rank(part: Array, whole: Array, limits: tuple[float, float]) -> tuple[float, str]:
    """The time of the rank that loses least, and words for it. Below the limits, 0."""
    least_share, least_time = limits
    row = int(usually(part, axis=1).argmin())
    if not usually(part[row]) >= max(least_time, least_share * float(np.median(whole[row]))):
        return 0, ""
    time, step = float(np.median(part[row])), float(np.median(whole[row]))
    return time, f"{duration(time)} of a {duration(step)} step ({percent(time, step)})"


def _on_host(group: Group, cells: Comparable) -> Iterator[Finding]:
    time = cells.take(with_gaps(group))
    whole = time.sum(axis=2)
    by_phase = dict(zip(group.phases, np.moveaxis(time, 2, 0), strict=True))
    everywhere = " on every rank" if len(cells.rows) > 1 else ""

    def finding(phase: str, limits: tuple[float, float], meaning: str) -> Iterator[Finding]:
        if phase in by_phase:
            amount, words = _on_every_rank(by_phase[phase], whole, limits)
            text = f"{phase}{of_role(group)} takes {words} in host time{everywhere}: {meaning}"
            if amount:
                yield Finding(
                    *(f"slow_{phase}", text, group.role, phase, amount),
                    remedy=_REMEDIES[phase],
                    total_ns=in_every_step(group, amount),
                )

    yield from finding("data", DATA, "the job waits for its input")
    yield from finding("communication", COMMUNICATION, "the job waits for its collectives")
    if "forward" in by_phase and "backward" in by_phase:
        forward, backward = (np.median(by_phase[p], axis=1) for p in ("forward", "backward"))
        if forward.all() and (backward >= LEAST_BACKWARD_RATIO * forward).all():
            meaning = (
                f"{(backward / forward).min():,.0f} times forward, where about 2 is usual; "
                "it includes hooks, DDP's all-reduce and any wait for a GPU or another rank"
            )
            yield from finding("backward", BACKWARD, meaning)


def _on_gpu(group: Group, cells: Comparable) -> Iterator[Finding]:
    # Leave out the steps that nsys lost on a rank that uses a GPU.
    unknown = np.isnan(cells.take(group.tables[BUSY])[:, :, 0])
    is_known = ~unknown[~unknown.all(axis=1)].any(axis=0)
    cells = Comparable(cells.rows, cells.columns[is_known])
    if len(cells.columns) < FEWEST_STEPS:
        return
    busy, idle, exposed = (cells.take(group.tables[measure]) for measure in (BUSY, IDLE, EXPOSED))
    whole = (busy + idle).sum(axis=2)
    amount, words = _on_every_rank(idle.sum(axis=2), whole, GPU_IDLE)
    if amount:
        by_phase = np.nanmedian(idle, axis=(0, 1))
        phase = group.phases[by_phase.argmax()]
        text = (
            f"the GPU{of_role(group)} is idle for {words}, {duration(by_phase.max())} of it "
            f"while the host is {place(phase)}"
        )
        yield Finding(
            *("gpu_idle", text, group.role, phase, amount),
            remedy=remedies.GPU_IDLE,
            total_ns=in_every_step(group, amount),
        )
    amount, words = _on_every_rank(exposed.sum(axis=2), whole, GPU_COMMUNICATION)
    if amount:
        text = f"communication{of_role(group)} that no compute overlaps takes {words} in GPU time"
        yield Finding(
            *("exposed_communication", text, group.role, "communication", amount),
            remedy=remedies.COMMUNICATION,
            total_ns=in_every_step(group, amount),
        )
