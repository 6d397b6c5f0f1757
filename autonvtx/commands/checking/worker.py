"""Checks rules in a process of its own, where an import may print, exit, crash or start threads."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from autonvtx.commands.checking import verdicts
from autonvtx.commands.checking.verdicts import Verdict, subjects_of
from autonvtx.common import variables
from autonvtx.common.locations import PACKAGE
from autonvtx.plan import Plan

# Our own modules load before the user's folder is on the path, where one could shadow them.
_START = (
    "import sys; sys.path[:] = [path for path in sys.path if path] + sys.argv[1:]; "
    f"from {__name__} import serve; serve()"
)


def check_apart(plan: Plan, chosen: list[int], script: str | None) -> Iterator[Verdict]:
    """A verdict for each of the chosen places in `subjects_of(plan)`."""
    waiting = list(chosen)
    while waiting:
        with subprocess.Popen(
            [sys.executable, "-c", _START, os.path.dirname(PACKAGE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, variables.DISABLE: "1"},
        ) as worker:
            assert worker.stdin is not None and worker.stdout is not None
            try:
                worker.stdin.write(json.dumps([plan.to_json(), waiting, script]).encode())
                worker.stdin.close()
                while waiting and (line := worker.stdout.readline()):
                    del waiting[0]
                    yield Verdict(*json.loads(line))
                if waiting:
                    del waiting[0]
                    cause = f"an import ended the process, with status {worker.wait()}"
                    yield Verdict(verdicts.FAILED, [cause])
            finally:
                worker.kill()


def serve() -> None:
    from autonvtx.commands.checking.checker import Checker, describe

    plan, chosen, script = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    subjects, checker = subjects_of(Plan.from_json(plan)), Checker(script)
    sys.argv[:] = [script or "autonvtx"]
    sys.path[:0] = [*([os.path.dirname(os.path.realpath(script))] if script else []), os.getcwd()]
    for index in chosen:
        try:
            verdict = checker.verdict(subjects[index])
        except Exception as error:  # Objects of any kind are looked into.
            verdict = Verdict(verdicts.FAILED, [f"looking for it raised {describe(error)}"])
        print(json.dumps(verdict), file=answers)
