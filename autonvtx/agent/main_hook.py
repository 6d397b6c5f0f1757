"""Notices when the main module starts to run, for which there is no import event.

The audit event `exec` covers scripts, -m, -c, multiprocessing's children, notebook cells, and
runners such as coverage, pdb and torchrun's --run-path. On the start-up path: see `boot`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from autonvtx.agent.boot import Boot

_CODE = type((lambda: None).__code__)
_watcher: "list[Boot]" = []  # An audit hook cannot be removed, so one serves every install().


def watch_main(boot: "Boot") -> None:
    if not _watcher:
        sys.addaudithook(_audit)
    _watcher[:] = [boot]


def _audit(event: str, arguments: "tuple[Any, ...]") -> None:
    if event != "exec":
        return
    try:
        code, boot = arguments[0], _watcher[0]
        caller = sys._getframe().f_back
        if type(code) is not _CODE or (caller and "importlib" in caller.f_code.co_filename):
            return
        # Libraries such as dataclasses exec generated text all the time; -c has no caller.
        if caller and code.co_filename == "<string>":
            return
        if any(name in boot.main_names for name in code.co_names) or _is_watched(boot, code):
            agent = boot.agent()
            if agent:
                agent.main_starts(code)
    except Exception as error:  # It would be raised in the job.
        from autonvtx.messages import say

        say(f"cannot reach the main module: {error!r}")


def _is_watched(boot: "Boot", code: "Any") -> bool:
    """Whether the file may be one that rules name as a module, run as a script or with -m."""
    parts = code.co_filename.removesuffix(".py").split("/")
    return any(part in boot.user_packages for part in parts)
