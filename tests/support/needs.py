"""What a test needs from the machine. In CI a missing need fails; elsewhere it skips."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.jobs import REPOSITORY

LOOPBACK = REPOSITORY / "tests" / "support" / "loopback"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autonvtx"


def missing(what):
    if os.environ.get("REQUIRE_ALL"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing")


def need_modules(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            missing(name)


def _installed_nsys(year):
    """The one that `make test` took from conda-forge."""
    return next(_CACHE.glob(f"nsight-{year}.*/nsight-compute*/host/target-linux-*/nsys"), None)


def current_nsys():
    return shutil.which("nsys") or _installed_nsys(2026) or missing("nsys")


def older_nsys():
    return _installed_nsys(2025) or missing("nsys 2025")


def oldest_nsys():
    return _installed_nsys(2023) or missing("nsys 2023")


def private_mounts():
    """The start of a command that may mount file systems that nobody else sees."""
    for flags in ("-m", "-rm") if shutil.which("unshare") else ():
        if not subprocess.call(["unshare", flags, "true"]):
            return ["unshare", flags]
    return missing("a mount namespace")
