"""Where the files that ship with the package are."""

import os
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _shipped(name: str) -> str:
    # A wheel has these folders inside the package; a checkout has them beside it.
    inside = os.path.join(PACKAGE, name)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), name)


def packs_folder() -> str:
    return _shipped("rules")


def stub_folder() -> str:
    return _shipped("sitecustomize_stub")


def python_without_agent(module: str) -> list[str]:
    """A command that calls `main` in one of our modules, with the words that are added to it."""
    # With -S, neither the stub nor the .pth line starts the agent there.
    program = (
        "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
        f"from {module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-c", program, os.path.dirname(PACKAGE)]
