"""`autonvtx doctor`: what is installed, whether the hooks work, and what to fix."""

from __future__ import annotations

import argparse

from autonvtx.common.messages import printable
from autonvtx.launch.diagnosis import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Run it where the job runs: in the same environment, container and node."


def execute(arguments: argparse.Namespace) -> int:
    fixes = 0
    for check in checks():
        print(f"{check.subject:<12} {printable(check.state)}")
        if check.fix:
            fixes += 1
            print(f"{'':<12} fix: {check.fix}")
    if not fixes:
        print("\nNothing to fix.")
    return 0
