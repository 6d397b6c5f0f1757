import os
import sys
from pathlib import Path

import pytest

from tests.support import needs

_INSTALLED = Path(sys.prefix) / "engines"


@pytest.fixture(scope="session")
def environment_of():
    """The variables for a job that uses requirements/engines/NAME.txt."""

    def environment(name):
        folders = [_INSTALLED / name, _INSTALLED / "common"]
        if not all((folder / "requirements.txt").exists() for folder in folders):
            needs.missing(f"{name}, which `make test-engines` installs,")
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    return environment
