"""The tool `torch`: a window starts torch.profiler, stops it and exports its trace."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autonvtx.agent.journal import Journal
from autonvtx.agent.tools import cuda, rivals
from autonvtx.agent.tools.base import Label
from autonvtx.agent.tools.folded import FoldedTool, message
from autonvtx.run_folder import layout, report_names

_JSON_SAFE = str.maketrans({'"': "'", **dict.fromkeys(map(chr, range(32)), " ")})


class TorchProfilerTool(FoldedTool):
    has_reports = True

    def __init__(self, journal: Journal, shapes: bool, under_nsys: bool) -> None:
        self._journal, self._shapes, self._under_nsys = journal, shapes, under_nsys
        self._profile: Any = None
        self._unguard: Callable[[], None] = lambda: None
        self._rank: int | None = None
        self._role: str | None = None
        self._last: int | None = None
        # torch frees a trace's memory at the stop, so no annotation may outlive it.
        self._open: dict[object, Any] = {}

    def begin(self, label: Label) -> Any:
        if not getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
            return None
        autograd, token = sys.modules["torch"].autograd, object()
        name = message(label).translate(_JSON_SAFE)  # torch writes names as they are.
        try:
            # `record_function` is an operator, which a job's dispatch modes would see.
            self._open[token] = autograd._record_function_with_args_enter(name)
        except Exception as error:
            self._journal.error("annotating for torch.profiler", error)
        return token

    def end(self, token: Any) -> None:
        if (handle := self._open.pop(token, None)) is not None:
            sys.modules["torch"].autograd._record_function_with_args_exit(handle)

    def end_step(self, number: int, finished: bool) -> None:
        super().end_step(number, finished)
        if finished:
            self._last = number

    def identify(self, rank: int | None, role: str | None) -> None:
        self._rank, self._role = rank, role
        super().identify(rank, role)

    def drain(self) -> None:
        cuda.synchronize()

    def start(self) -> None:
        if "torch.profiler" not in sys.modules:
            self._lose("the job had not imported torch")
        elif rivals.is_taken():
            self._lose("the job's own torch profiler was running, and has the ranges instead")
        else:
            if self._under_nsys:
                self._journal.note("rival", rivals.COMPETING)
            profile = self._new_profile(sys.modules["torch.profiler"])
            profile.start()
            self._profile, self._last = profile, None
            self._unguard = rivals.give_way(self._step_aside)

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            self._unguard()
            for token in reversed(list(self._open)):
                self.end(token)
            profile.stop()
            self._export(profile)

    def abandon(self) -> None:
        self._unguard()

    def _new_profile(self, profiler: Any) -> Any:
        try:
            every_thread = profiler._ExperimentalConfig(profile_all_threads=True)
        except (AttributeError, TypeError):  # An older torch records only this thread's work.
            every_thread = None
        return profiler.profile(record_shapes=self._shapes, experimental_config=every_thread)

    def _export(self, profile: Any) -> None:
        if self._journal.broken:
            return
        steps = [self.stretch.first, self._last or self.stretch.first]
        who = [self._role, None if self._rank is None else f"rank{self._rank}"]
        name = report_names.report_name(steps, [*who, self.stretch.title])
        path = f"{report_names.free_stem(Path(self._journal.folder, layout.REPORTS), name)}.json"
        try:
            profile.export_chrome_trace(path)
            os.stat(path)  # torch only logs a failure to write.
        except (OSError, RuntimeError) as error:
            self._lose(f"its trace could not be written: {error}")
        else:
            self._journal.event("report", path=os.path.relpath(path, self._journal.folder))

    def _step_aside(self) -> None:
        self._lose("the job started its own torch profiler, which has the later ranges")
        try:
            self.stop()
        except Exception as error:
            self._journal.error("stopping torch.profiler", error)

    def _lose(self, why: str) -> None:
        self._journal.note("torch", f"--tool torch missed all or part of a window: {why}", True)
