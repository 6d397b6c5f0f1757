"""`autonvtx report`: explain a run."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

from autonvtx.common.messages import say
from autonvtx.report.output import output_to
from autonvtx.report.readers import open_recording

FORMATS = ("text", "json", "csv", "html", "perfetto")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", type=Path, help="a run folder, a .nsys-rep or its .sqlite export"
    )
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: stdout")


def execute(arguments: argparse.Namespace) -> int:
    recording = open_recording(arguments.run)
    writer = importlib.import_module(f"autonvtx.report.formats.{arguments.format}")
    with output_to(arguments.output, arguments.run) as out:
        writer.write(recording, out)
    for warning in dict.fromkeys(recording.warnings):
        say(warning)
    if arguments.output:
        viewer = "; open it in Perfetto's UI" if arguments.format == "perfetto" else ""
        say(f"wrote {arguments.output}{viewer}")
    return 0
