"""`autonvtx run [options] -- COMMAND...`"""

from __future__ import annotations

import argparse

from autonvtx.commands.options import add_setting_flags, plan_from_arguments
from autonvtx.errors import UsageError
from autonvtx.launch import process
from autonvtx.launch.environment import inherited_environment, is_disabled
from autonvtx.launch.supervise import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add_setting_flags(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job and its arguments"
    )


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UsageError("no command to run; for example: autonvtx run -- python train.py")
    if is_disabled():
        process.become(command, inherited_environment(), process.SignalState.inherited())
    return supervise(plan_from_arguments(arguments), command)
