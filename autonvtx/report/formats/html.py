"""One self-contained page. Its markup, style and script are in page/."""

from __future__ import annotations

from itertools import cycle
from pathlib import Path
from typing import Any, TextIO

import jinja2
import numpy as np

from autonvtx.common.messages import printable
from autonvtx.report import overview
from autonvtx.report.breakdown import CALLS, GPU_OWN, GPU_TOTAL, HOST, OWN, TOTAL
from autonvtx.report.findings import Finding, findings_of, why_none
from autonvtx.report.gpu import BUSY, IDLE
from autonvtx.report.model import Array, Recording
from autonvtx.report.phases import OTHER
from autonvtx.report.summary import Group, Summary, mean_of_known, summarise
from autonvtx.report.wording import duration, number_list, percent

_MOST_COLUMNS, _MOST_RANGES, _MOST_TICKS = 100, 1000, 12
_COLOURS = {
    "data": "#e69f00",
    "forward": "#56b4e9",
    "backward": "#1f6fb2",
    "optimizer": "#1aa179",
    "communication": "#cc79a7",
    "checkpoint": "#8c6d46",
    "evaluation": "#8a7fd6",
    "rollout": "#d55e00",
    "reward": "#d8c93a",
    "weight_sync": "#7a3e8e",
    OTHER: "#a9b1ba",
}
_IDLE_COLOUR = "#8883"
_SPARE_COLOURS = ("#e0607e", "#7cb342", "#00a5b5", "#b8860b", "#5c6bc0", "#ff9e80")


def write(recording: Recording, out: TextIO) -> None:
    summary = summarise(recording)
    findings = findings_of(summary)
    own_phases = sorted({p for group in summary.groups for p in group.phases} - set(_COLOURS))
    colours = _COLOURS | dict(zip(own_phases, cycle(_SPARE_COLOURS), strict=False))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, percent=percent, text=printable)
    page = environment.get_template("page.html").render(
        recording=recording,
        findings=findings,
        no_findings=why_none(summary),
        groups=[_group(group, findings, colours) for group in summary.groups],
        colours=colours,
        **_ranges(summary),
    )
    # Plain ASCII reads the same whatever encoding standard output has.
    out.write(page.encode("ascii", "xmlcharrefreplace").decode() + "\n")


def _ranges(summary: Summary) -> dict[str, Any]:
    columns = {"Own host time": OWN, "Total host time": TOTAL}
    if summary.has_gpu:
        columns |= {"Own GPU time": GPU_OWN, "Total GPU time": GPU_TOTAL}
    kept = sorted(summary.ranges, key=lambda item: -max(item[1][OWN], item[1][GPU_OWN]))
    kept = sorted(kept[:_MOST_RANGES], key=lambda item: -item[1][OWN])
    return {
        "range_columns": list(columns),
        "ranges_left_out": len(summary.ranges) - len(kept),
        "ranges": [
            (label, int(totals[CALLS]), [int(totals[column]) for column in columns.values()])
            for label, totals in kept
        ],
    }


def _group(group: Group, findings: list[Finding], colours: dict[str, str]) -> dict[str, Any]:
    view: dict[str, Any] = {
        "role": group.role,
        "extent": overview.extent(group),
        "has_steps": group.has_steps,
        "time": overview.step_time(group),
        "left_out": overview.left_out(group),
        "between": overview.between_steps(group),
        "host_rows": overview.host_rows(group),
        "gpu_rows": overview.gpu_rows(group),
    }
    bins = _bins(group)
    series = [(printable(name), colours[name]) for name in group.phases]
    tables = {"Host": (series, _binned(group.tables[HOST], bins))}
    if group.has_gpu:
        idle = group.tables[IDLE].sum(axis=2, keepdims=True)
        gpu = _binned(np.concatenate([group.tables[BUSY], idle], axis=2), bins)
        tables["GPU"] = ([*series, ("idle", _IDLE_COLOUR)], gpu)
    columns = _columns(group, bins)
    usual = np.array([group.counted[steps].any() for steps in bins])
    view["columns"] = columns
    view["charts"] = {clock: _chart(*table, usual) for clock, table in tables.items()}
    view["heat"] = _heat(group, findings, tables, columns, usual)
    return view


def _bins(group: Group) -> list[Array]:
    """Columns of one step each or, in a long run, of several. Odd ends stay on their own."""
    steps = np.arange(len(group.numbers))
    if len(steps) <= _MOST_COLUMNS:
        return np.array_split(steps, len(steps))
    return [steps[:1], *np.array_split(steps[1:-1], _MOST_COLUMNS - 2), steps[-1:]]


def _binned(table: Array, bins: list[Array]) -> Array:
    return np.stack([mean_of_known(table[:, steps], 1) for steps in bins], axis=1)


def _columns(group: Group, bins: list[Array]) -> list[dict[str, Any]]:
    every = -(-len(bins) // _MOST_TICKS)
    columns = []
    for index, steps in enumerate(bins):
        numbers = group.numbers[steps]
        note = " (warm-up)" if group.warm_up[steps].all() else ""
        note = note if group.finished[steps].any() else " (unfinished)"
        name = number_list("step", numbers, most=2) + note if group.has_steps else "whole run"
        tick = str(numbers[0]) if group.has_steps and index % every == 0 else ""
        columns.append({"name": name, "tick": tick, "odd": bool(note)})
    return columns


def _chart(series: list[tuple[str, str]], table: Array, usual: Array) -> dict[str, Any]:
    times = np.nan_to_num(mean_of_known(table, 0))
    totals = times.sum(axis=1)
    # A long warm-up would flatten every other step, so it may run off the top.
    top = min(totals.max(), 1.25 * totals[usual].max()) if usual.any() else totals.max()
    top = _round_up(top)
    bars = [
        [(*each, time) for each, time in zip(series, row.tolist(), strict=True) if time > 0]
        for row in times
    ]
    return {"top": top, "bars": bars, "totals": totals.tolist()}


def _round_up(value: float) -> float:
    """To a number whose quarters are round too."""
    scale = 10 ** np.floor(np.log10(max(value, 1)))
    return float(
        next(n * scale for n in (1, 1.2, 1.6, 2, 2.4, 3.2, 4, 6, 8, 10) if n * scale >= value)
    )


def _heat(
    group: Group,
    findings: list[Finding],
    tables: dict[str, tuple[list[tuple[str, str]], Array]],
    columns: list[dict[str, Any]],
    usual: Array,
) -> dict[str, Any]:
    """Ranks wait for each other, so their steps are alike and one phase tells more."""
    layers = {"Host time: all phases": tables["Host"][1].sum(axis=2)}
    for clock, (series, table) in tables.items():
        for index, (name, _) in enumerate(series):
            if np.nansum(table[:, :, index]):
                layers[f"{clock} time: {name}"] = table[:, :, index]
    named = (
        f"Host time: {printable(f.phase)}" for f in findings if f.role == group.role and f.phase
    )
    return {
        "ranks": [printable(name.removeprefix(f"{group.role} ")) for name in group.names],
        "steps": [column["name"] for column in columns],
        "shown": next((name for name in named if name in layers), next(iter(layers))),
        "layers": [
            {
                "name": name,
                "top": float(np.nan_to_num(times[:, usual] if usual.any() else times).max()),
                "times": np.nan_to_num(times, nan=-1).round().astype(np.int64).tolist(),
            }
            for name, times in layers.items()
        ],
    }
