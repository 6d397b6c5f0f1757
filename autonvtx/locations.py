"""Where the files that ship with the package are."""

import os

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def _shipped(name: str) -> str:
    # A wheel has these folders inside the package; a checkout has them beside it.
    inside = os.path.join(PACKAGE, name)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), name)


def packs_folder() -> str:
    return _shipped("rules")


def stub_folder() -> str:
    return _shipped("sitecustomize_stub")
