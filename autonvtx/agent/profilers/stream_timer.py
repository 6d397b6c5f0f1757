"""The sink of `--gpu-time`: a CUDA event at each phase boundary, read once the GPU has passed it.

It never waits for the GPU, and it makes no CUDA call before the job has or while a graph is
captured. A step that it could not time from end to end is left out.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import Any

from autonvtx.agent.base.journal import Journal
from autonvtx.agent.profilers import cuda
from autonvtx.agent.sinks.sink import STEP, BeginEnd, Label, Sink
from autonvtx.agent.steps.counter import Step
from autonvtx.plan import NO_GRAD_RANGE, OWN_DOMAIN
from autonvtx.run_folder.files import OwnFile
from autonvtx.run_folder.layout import NO_STEP, RANGE, STREAM_SUFFIX

MOST_EVENTS, LARGEST_FILE = 1024, 64 * 2**20
_NO_CUDA = "--gpu-time timed nothing: the job took no step on a GPU through torch"
_IN_A_GRAPH = "--gpu-time left out the steps in which a CUDA graph was captured"
_TOO_MANY = f"--gpu-time left out steps in which the GPU was {MOST_EVENTS:,} phase changes behind"

_inherited: list[object] = []  # Destroying a parent's event in a forked child would call CUDA.


class _Mark:
    """A boundary. `gpu_ns` is when the stream passed it, on a clock that starts as the host's."""

    __slots__ = ("event", "gpu_ns", "host_ns")

    def __init__(self, event: Any) -> None:
        self.event, self.host_ns, self.gpu_ns = event, monotonic_ns(), 0


# A range's thread, the phase around it and its start. None if it changes no phase.
_Token = tuple[int, str | None, _Mark | None] | None


class StreamTimer(Sink):
    """Listens to the counter itself, as it must also read its events after a window has closed."""

    def __init__(self, journal: Journal, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` tells whether calls get ranges now."""
        self._journal, self._is_wanted = journal, is_wanted
        self._ids: dict[Label, int] = {}
        self._new_ids = itertools.count(1)
        self._gpu: tuple[Any, int] | None = None  # torch.cuda, and the device
        self._thread: int | None = None  # the one whose ranges are timed, if any are
        self._phase: str | None = None
        self._spare_events: list[Any] = []
        self._marks: deque[_Mark] = deque()  # those that the GPU may not have passed
        self._passed: _Mark | None = None  # the latest that it has
        self._raw_ns = 0  # of that one; it can go back, when the job changes its stream
        self._spans: deque[tuple[_Mark, _Mark, int, Label]] = deque()
        self._step_start: _Mark | None = None
        self._is_whole = True  # No boundary has been missed since the last step ended.
        self._is_stopped = self._has_been_wanted = False
        self._file: OwnFile | None = None
        size = min(journal.plan.settings.record_limit_mb * 2**20, LARGEST_FILE)
        self._capacity, self._offset = size - size % RANGE.size, 0

    def prepare(self, label: Label) -> BeginEnd:
        is_mark = (label.domain, label.name) == (OWN_DOMAIN, NO_GRAD_RANGE)
        phase = NO_GRAD_RANGE if is_mark else label.category
        if phase in (None, "gc"):  # Reports take collections from the host's ranges.
            return bool, bool  # Two functions that do nothing, with or without a payload.

        def begin(payload: object = None) -> _Token:
            outer, thread = self._phase, get_ident()
            if thread != self._thread or phase == outer:
                return None
            start = self._mark()
            self._phase = outer if label.overlaps else phase
            return thread, outer, start

        def end(token: _Token) -> None:
            if token and token[0] == get_ident():  # also after its window has closed
                self._phase = self._phase if label.overlaps else token[1]
                self._end_span(token[2], NO_STEP, label)

        return begin, end

    def begin_step(self, number: int) -> None:
        pass

    def end_step(self, number: int, finished: bool) -> None:
        pass

    def step_begins(self, step: Step) -> None:
        self._thread = self._step_start = None
        if self._is_wanted() and not self._is_stopped:
            self._has_been_wanted = True
            self._gpu = self._gpu or self._safely(cuda.torch_and_own_device)
            if self._gpu:
                self._thread = get_ident()
                self._step_start = self._mark()

    def step_ends(self, step: Step, finished: bool, counts: bool) -> None:
        if self._step_start and self._is_whole and finished and get_ident() == self._thread:
            self._end_span(self._step_start, step.number, STEP)
        self._is_whole = True
        self._collect()

    def close(self) -> None:
        self._collect()
        if self._has_been_wanted and not self._gpu:
            self._journal.note("gpu time", _NO_CUDA)
        self._stop()

    def abandon(self) -> None:
        _inherited.append(self)
        self._stop()

    def _stop(self) -> None:
        self._is_stopped, self._thread = True, None

    def _end_span(self, start: _Mark | None, step: int, label: Label) -> None:
        if start and (end := self._mark()):
            self._spans.append((start, end, step, label))
        else:
            self._is_whole = False

    def _mark(self) -> _Mark | None:
        if len(self._marks) >= MOST_EVENTS // 2:
            self._collect()
        mark: _Mark | None = self._safely(self._record)
        self._is_whole &= mark is not None
        return mark

    def _record(self) -> _Mark | None:
        assert self._gpu
        torch_cuda, device = self._gpu
        is_capturing = torch_cuda.is_current_stream_capturing()
        if is_capturing or len(self._marks) + 1 >= MOST_EVENTS:
            self._journal.note("gpu time", _IN_A_GRAPH if is_capturing else _TOO_MANY)
            return None
        spare = self._spare_events
        mark = _Mark(spare.pop() if spare else torch_cuda.Event(enable_timing=True))
        mark.event.record(torch_cuda.current_stream(device))
        self._marks.append(mark)
        return mark

    def _collect(self) -> None:
        if self._marks:
            self._safely(self._read_passed_marks)

    def _read_passed_marks(self) -> None:
        assert self._gpu
        if cuda.is_capturing(self._gpu[0]):  # Even a query would invalidate the graph.
            return
        while self._marks and self._marks[0].event.query():
            mark, earlier = self._marks.popleft(), self._passed
            if earlier:
                self._raw_ns += round(1e6 * earlier.event.elapsed_time(mark.event))
                self._spare_events.append(earlier.event)
            else:
                self._raw_ns = mark.host_ns
            mark.gpu_ns, self._passed = max(self._raw_ns, earlier.gpu_ns if earlier else 1), mark
        records = []
        while self._spans and self._spans[0][1].gpu_ns:
            start, end, step, label = self._spans.popleft()
            fields = (start.gpu_ns, end.gpu_ns, start.host_ns, step, 0, self._id(label))
            records.append(RANGE.pack(*fields))
        self._write(b"".join(records))

    def _id(self, label: Label) -> int:
        if label not in self._ids:
            self._ids[label] = number = next(self._new_ids)
            fields: dict[str, Any] = {"domain": label.domain, "category": label.category}
            self._journal.event("stream label", id=number, name=label.name, **fields)
        return self._ids[label]

    def _write(self, data: bytes) -> None:
        """The file is a ring, so that it keeps the latest steps."""
        try:
            while data and not self._journal.broken:
                if self._file is None:
                    self._journal.event("stream file", bytes=self._capacity)
                    self._file = OwnFile(self._journal.stem + STREAM_SUFFIX)
                room = self._capacity - self._offset
                part, data = data[:room], data[room:]
                self._file.write_at(self._offset, part)
                self._offset = (self._offset + len(part)) % self._capacity
        except OSError as error:
            self._journal.give_up(error)

    def _safely(self, action: Callable[[], Any]) -> Any:
        """None after an error, which ends the timing. A rule on what it calls gets no event."""
        if self._is_stopped:
            return None
        thread, self._thread = self._thread, None
        try:
            return action()
        except Exception as error:
            self._is_stopped = True
            self._journal.note("gpu time", f"--gpu-time stopped after {error!r}", failure=True)
            return None
        finally:
            self._thread = None if self._is_stopped else thread
