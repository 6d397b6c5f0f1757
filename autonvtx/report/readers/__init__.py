"""Opens a run folder, an Nsight Systems report or its export as one `Recording`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from autonvtx.common.errors import UsageError
from autonvtx.nsys.program import find_nsys
from autonvtx.report.model import Process, Recording
from autonvtx.report.progress import with_progress
from autonvtx.report.readers import logs, nsys, recorder, torch_trace
from autonvtx.report.readers.captures import Capture, UnreadableError, join_captures
from autonvtx.run_folder import layout
from autonvtx.run_folder.reader import ProcessLog, Run, read_run

_REPORT, _EXPORT, _TRACE = ".nsys-rep", ".sqlite", ".json"
_SOURCES = {_REPORT: "nsys", _EXPORT: "nsys", _TRACE: "torch.profiler"}
_MOST_FAILURES = 3


def open_recording(path: Path) -> Recording:
    try:
        recording = _open_folder(read_run(path)) if path.is_dir() else _open_file(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return replace(recording, processes=sorted(recording.processes, key=_position))


def _position(process: Process) -> tuple[object, ...]:
    rank = -1 if process.rank is None else process.rank
    return (process.role or "", rank, process.helper, process.host, process.pid)


def _open_file(path: Path) -> Recording:
    if not path.exists():
        raise UsageError(f"{path} does not exist; name a run folder, a {_REPORT} or its {_EXPORT}")
    if path.suffix not in (_REPORT, _EXPORT):
        raise UsageError(f"{path} is not a run folder, a {_REPORT} or its {_EXPORT} export")
    try:
        captures = _read_nsys(path)
    except UnreadableError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not captures:
        raise UsageError(f"{path} holds no NVTX ranges and no CUDA work; trace with `-t cuda,nvtx`")
    processes = [join_captures([capture], ours=False) for capture in captures]
    return Recording(str(path), "nsys", processes, {"hosts": captures[0].host})


def _read_nsys(path: Path) -> list[Capture]:
    return nsys.read_export(path) if path.suffix == _EXPORT else nsys.read_report(path, find_nsys())


def _open_folder(run: Run) -> Recording:
    warnings: list[str] = []
    processes = recorder.read_processes(run, warnings)
    sources = {"recorder"} if processes else set()
    captures: dict[tuple[str, int], list[Capture]] = defaultdict(list)
    for path in with_progress(_report_files(run.folder), "reading", "reports"):
        try:
            found = [_read_trace(run, path)] if path.suffix == _TRACE else _read_nsys(path)
        except UnreadableError as error:
            warnings.append(f"cannot read {path}: {error}")
            continue
        sources.add(_SOURCES[path.suffix])
        for capture in found:
            captures[capture.host, capture.pid].append(capture)
    for (host, pid), parts in captures.items():
        log = _log_of(run, host, pid)
        process = join_captures(parts, ours=log is not None)
        processes.append(logs.process_of(log, process.load) if log else process)
    if not processes:
        raise UsageError("\n".join(warnings) or _why_empty(run))
    warnings += (f"during the run: {text}" for text in logs.failures_of(run)[:_MOST_FAILURES])
    source = " and ".join(sorted(sources))
    return Recording(str(run.folder), source, processes, logs.settings_of(run), warnings)


def _report_files(folder: Path) -> list[Path]:
    files = {path for path in (folder / layout.REPORTS).rglob("*") if path.suffix in _SOURCES}
    # A report and its export are the same ranges. The export serves where there is no nsys.
    twins = {
        path for path in files if path.suffix == _REPORT and path.with_suffix(_EXPORT) in files
    }
    if twins and find_nsys():
        twins = {path.with_suffix(_EXPORT) for path in twins}
    return sorted(files - twins)


def _read_trace(run: Run, path: Path) -> Capture:
    for log in run.processes:
        if any(run.folder / str(event.get("path")) == path for event in log.all("report")):
            return torch_trace.read_trace(path, *logs.address(log))
    raise UnreadableError("no process of this run says that it wrote it")


def _log_of(run: Run, host: str, pid: int) -> ProcessLog | None:
    """nsys may spell a host's name with or without its domain."""
    same_pid = [log for log in run.processes if logs.address(log)[1] == pid]
    exact = [log for log in same_pid if logs.address(log)[0] == host]
    short = [log for log in same_pid if logs.address(log)[0].split(".")[0] == host.split(".")[0]]
    # A process that called exec has a log for each program, and the last one did the work.
    return max(exact or short, key=_started, default=None)


def _started(log: ProcessLog) -> int:
    return logs.typed(log.latest("process"), "wall_ns", int) or 0


def _why_empty(run: Run) -> str:
    start = f"{run.folder} holds no ranges"
    if not run.processes:
        return f"{start}: no Python process was instrumented; see `autonvtx doctor`"
    if logs.settings_of(run)["steps"] != "all" and not any(
        event.get("state") == "opened" for log in run.processes for event in log.all("window")
    ):
        return f"{start}: no window opened; choose --steps that the job reaches"
    if failures := logs.failures_of(run):
        return f"{start}: {failures[0]}"
    if any(log.latest("process").get("tool") == "nsys" for log in run.processes):
        return f"{start}: nsys has left no report in it; is the job still running?"
    if any(log.latest("process").get("tool") in ("nvtx", "accelerator") for log in run.processes):
        return (
            f"{start}: they went to a profiler, and no report of it is in this folder; "
            f"point autonvtx at the profiler's own file, as in `autonvtx report NAME{_REPORT}`"
        )
    return f"{start}: no rule fired; see `autonvtx check`"
