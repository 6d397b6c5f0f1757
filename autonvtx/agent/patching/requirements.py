"""Checks a rule's `requires`, such as `torch>=2.1`, against the installed version."""

from __future__ import annotations

import functools
import sys

from autonvtx.agent.base import libraries


@functools.cache
def is_met(text: str | None) -> bool:
    if text is None:
        return True
    requirement = libraries.load("packaging.requirements").Requirement(text)
    if requirement.marker and not requirement.marker.evaluate():
        return False
    version = _version(requirement.name)
    if version is None:
        return not requirement.specifier and requirement.name in sys.modules
    # A release candidate or a vendor's build of 2.0, such as 2.0.0a0+git, counts as 2.0 as well.
    release = libraries.load("packaging.version").Version(version).base_version
    return any(requirement.specifier.contains(each, True) for each in (version, release))


def _version(name: str) -> str | None:
    # The imported copy comes first: it may be a checkout that no metadata knows of.
    module = sys.modules.get(name.replace("-", "_"))
    version = vars(module).get("__version__") if module else None
    if isinstance(version, str):
        return str(version)
    metadata = libraries.load("importlib.metadata")
    try:
        return str(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None
