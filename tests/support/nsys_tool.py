"""For tests of `--tool nsys`."""

import os

from tests.support.jobs import clean_environment

BOTH_VERSIONS = ("nsys", "older_nsys")


def on_path(nsys):
    return {"PATH": f"{nsys.path.parent}{os.pathsep}{clean_environment()['PATH']}"}


def reports(job):
    return sorted((job.out / "reports").glob("*.nsys-rep"))
