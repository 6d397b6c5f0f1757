"""The environment through which a job's processes find the agent and the plan."""

from __future__ import annotations

import os

from autonvtx import locations, transport, variables
from autonvtx.plan import Plan


def is_disabled() -> bool:
    return os.environ.get(variables.DISABLE, "").strip().lower() in variables.TRUE_WORDS


def inherited_environment() -> dict[str, str]:
    """The environment that the launcher was given."""
    environment = dict(os.environ)
    try:
        with open("/proc/self/environ", "rb") as file:
            given = file.read().split(b"\0")
    except OSError:
        return environment
    # In the C locale Python sets this for itself, and the job need not be Python.
    environment.pop("LC_CTYPE", None)
    for entry in given:
        if entry.startswith(b"LC_CTYPE="):
            environment["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return environment


def job_environment(plan: Plan) -> dict[str, str]:
    environment = inherited_environment()
    stub = locations.stub_folder()
    before = environment.get("PYTHONPATH")
    others = [entry for entry in before.split(os.pathsep) if entry != stub] if before else []
    return {
        **environment,
        **transport.to_variables(plan),
        variables.OWNED: "1",
        "PYTHONPATH": os.pathsep.join([stub, *others]),
    }
