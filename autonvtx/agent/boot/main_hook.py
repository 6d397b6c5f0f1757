"""Notices when the main module starts to run, for which there is no import event.

The audit event `exec` covers scripts, -m, -c, multiprocessing's children, notebook cells, and
runners such as coverage, pdb and torchrun's --run-path. On the start-up path: see `boot`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CODE = type((lambda: None).__code__)
# An audit hook cannot be removed, so one serves every install() and only its callback changes.
_callback: "list[Callable[[Any], None]]" = []


def watch_main(executes: "Callable[[Any], None]") -> None:
    """Calls `executes` with each code object that is about to run as a program, not an import."""
    if not _callback:
        sys.addaudithook(_audit)
    _callback[:] = [executes]


def _audit(event: str, arguments: "tuple[Any, ...]") -> None:
    if event != "exec":
        return
    try:
        code = arguments[0]
        caller = sys._getframe().f_back
        if type(code) is not _CODE or (caller and "importlib" in caller.f_code.co_filename):
            return
        # Libraries such as dataclasses exec generated text all the time; -c has no caller.
        if caller and code.co_filename == "<string>":
            return
        _callback[0](code)
    except Exception as error:  # It would be raised in the job.
        from autonvtx.common.messages import say

        say(f"cannot reach the main module: {error!r}")
