"""Where the files that ship with the package are."""

import os
import sys

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
STANDARD_LIBRARY = os.path.dirname(os.__file__)
PY_SPY = "py-spy"


def _shipped(name: str) -> str:
    # A wheel has these folders inside the package; a checkout has them beside it.
    inside = os.path.join(PACKAGE, name)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), name)


def packs_folder() -> str:
    return _shipped("rules")


def stub_folder() -> str:
    return _shipped("sitecustomize_stub")


def is_installed(file: str) -> bool:
    """Whether it is Python's, a package's or ours, as opposed to the user's own code."""
    folders = (STANDARD_LIBRARY, PACKAGE, os.path.dirname(sys.executable))
    return (
        "/site-packages/" in file
        or "/dist-packages/" in file
        or file.startswith(tuple(folder + os.sep for folder in folders))
    )


def py_spy() -> str:
    """The program that pip installed beside this Python's packages, or else on PATH, or nothing."""
    prefixes = (os.path.join(each, "../../..") for each in sys.path if each.endswith("-packages"))
    for folder in (*(os.path.join(each, "bin") for each in prefixes), *os.get_exec_path()):
        if os.access(path := os.path.abspath(os.path.join(folder, PY_SPY)), os.X_OK):
            return path
    return ""


def python_without_agent(module: str) -> list[str]:
    """A command that calls `main` in one of our modules, with the words that are added to it."""
    # With -S, neither the stub nor the .pth line starts the agent there.
    program = (
        "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
        f"from {module} import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-S", "-c", program, os.path.dirname(PACKAGE)]
