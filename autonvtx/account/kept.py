"""Compares the steps that finished in a window with those that were stored."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from autonvtx.account import wording
from autonvtx.account.processes import Process, who
from autonvtx.account.stored import Stored
from autonvtx.run_folder.spans import Span, spans_of

_ABRUPT = "the process ended abruptly, and nsys then loses its last events"


class _Kept(NamedTuple):
    steps: list[int]  # those that `report` will find
    is_whole: bool  # whether that is all that finished
    fault: str = ""  # what is missing, and why


class WindowResult:
    """Of one window, over all its processes. Only steps from `low` to `high` count."""

    def __init__(self, stored: Stored, low: float, high: float) -> None:
        self._stored, self._low, self._high = stored, low, high
        self.ran: list[int] = []  # each process's first and last finished step
        self.faults: dict[str, list[Process]] = defaultdict(list)
        self._steps: set[int] = set()
        self._is_whole = False  # on some process, and with rising numbers
        self._keepers: dict[int, Process] = {}  # by id, as a process may have several spans
        self._out_of_sight: dict[int, Process] = {}

    def add(self, process: Process, span: Span) -> None:
        kept = _kept_of(process, span, self._stored) if process.is_in_sight else _Kept([], True)
        steps = [number for number in kept.steps if self._low <= number <= self._high]
        if span.last is None or span.last < self._low:
            if not steps:
                return
            first, last = steps[0], steps[-1]  # It was killed just as a step ended.
        else:
            last = int(min(span.last, self._high))
            first = int(min(max(span.first, self._low), last))
        self.ran += first, last
        if not process.is_in_sight:
            self._out_of_sight[id(process)] = process
            if span.closed_ns is None and process.has_profiler and not process.is_running:
                self.faults[f"{_ABRUPT}; --tool nsys keeps the host's"].append(process)
            return
        is_whole = kept.is_whole or (last in steps and last != span.last)
        if steps:
            self._steps.update(steps)
            self._keepers[id(process)] = process
            self._is_whole |= is_whole and steps == sorted(steps)
        if kept.is_whole and kept.fault:
            self.faults[kept.fault].append(process)
        elif not (is_whole or process.is_running):
            lost = "some steps" if last in steps else f"the steps after {max(steps, default=0)}"
            self.faults[f"lost {lost if steps else 'them'}: {kept.fault}"].append(process)

    def in_words(self, name_processes: bool) -> str:
        """What follows "window 10-12"."""

        def on(processes: Iterable[Process]) -> str:
            those = list({id(process): process for process in processes}.values())
            return f" on {who(those)}" if name_processes and those else ""

        parts = []
        if self._steps:
            whole = wording.steps(min(self._steps), max(self._steps))
            steps = whole if self._is_whole else wording.step_list(self._steps)
            parts.append(f"captured {steps}{on(self._keepers.values())}")
        if self._out_of_sight or not self._steps:
            steps = wording.steps(min(self.ran), max(self.ran))
            parts.append(f"was open for {steps}{on(self._out_of_sight.values())}")
        faults = [f"but{on(those)} {fault}" for fault, those in self.faults.items()]
        return "; ".join(filter(None, (" and ".join(parts), wording.listed(faults, "; "))))


def _kept_of(process: Process, span: Span, stored: Stored) -> _Kept:
    """For a process whose tool stores into the run folder."""
    recorded = _recorded(process, span, stored)
    if span.last is None:
        return _Kept(recorded, True)
    profiled = _profiled(process, span, stored)

    def has_all(steps: list[int]) -> bool:
        if span.calls is not None:
            return len(steps) >= span.calls
        if span.finished is not None:
            return len(steps) >= span.finished
        # The process died inside the window, so nobody wrote down how many steps that had.
        return span.last in steps and len(steps) >= len(recorded)

    if has_all(profiled) and process.tool != "record":
        return _Kept(profiled, True)
    if not has_all(recorded):
        return _Kept([*recorded, *profiled], False, _why_lost(process, span, stored))
    if process.tool == "record" or process.awaits_report or stored.was_interrupted:
        return _Kept(recorded, True)
    lacking = wording.step_list(set(recorded) - set(profiled) or recorded)
    cause = _why_not_in_nsys(process, span, stored)
    return _Kept(
        recorded, True, f"nsys's report lacks {lacking}, so host time is all there is{cause}"
    )


def _recorded(process: Process, span: Span, stored: Stored) -> list[int]:
    """By time: numbers can repeat, or turn out other than the one that opened the window."""
    records = stored.records(process)
    closed_ns = float("inf") if span.closed_ns is None else span.closed_ns
    steps = zip(records.ends, records.numbers, strict=True) if records else []
    return [number for end, number in steps if span.opened_ns <= end <= closed_ns]


def _profiled(process: Process, span: Span, stored: Stored) -> list[int]:
    """A profiler's clock is not ours, so by order if no step is missing, and else by number."""
    everything, spans = stored.profiled(process), spans_of(process.log)
    counts = [next(n for n in (s.calls, s.finished, -1) if n is not None) for s in spans]
    recorded = _recorded(process, span, stored)
    if span.closed_ns is None:
        counts[-1] = len(recorded)
    if min(counts) >= 0 and sum(counts) == len(everything):
        before = sum(counts[: spans.index(span)])
        return everything[before : before + counts[spans.index(span)]]
    if records := stored.records(process):
        everything = with_first_corrected(everything, list(records.numbers))
    low, high = sorted((span.first, span.last or 0))
    known = set(recorded)
    return [number for number in everything if number in known or low <= number <= high]


def with_first_corrected(profiled: list[int], recorded: list[int]) -> list[int]:
    """A job's first step is named by a guess, which the recorder corrects and NVTX cannot."""
    is_wrong = profiled and recorded and profiled[0] != recorded[0]
    if is_wrong and (profiled[0] not in recorded or profiled[:1] == profiled[1:2]):
        return [recorded[0], *profiled[1:]]
    return profiled


def _why_lost(process: Process, span: Span, stored: Stored) -> str:
    if process.log.write_error:
        return f"the run folder could not be written ({os.strerror(process.log.write_error)})"
    if process.tool == "nsys":
        return f"nsys's report lacks them{_why_not_in_nsys(process, span, stored)}"
    if process.tool == "torch":
        return "torch.profiler left no trace of them"
    if any(note.get("kind") == "limit" for note in process.log.all("note")):
        return "the recorder had reached its limit"
    if process.log.has_ring and stored.records(process):
        return "the history has overwritten them; raise AUTONVTX_RECORD_LIMIT_MB"
    return "the recorder's file is missing or damaged"


def _why_not_in_nsys(process: Process, span: Span, stored: Stored) -> str:
    if not process.has_profiler:
        return " (the process ran outside nsys)"
    if process.is_forked:
        return " (nsys does not trace a forked process)"
    if span.closed_ns is None:
        return f" ({_ABRUPT})"
    return " (a report could not be read)" if stored.has_unreadable_report else ""
