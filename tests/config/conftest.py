import textwrap
from pathlib import Path

import pytest

from autonvtx.common.errors import UsageError
from autonvtx.config import sources
from autonvtx.config.resolve import resolve_plan


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files in a scratch current folder, where `packs/` takes the built-in packs' place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "packs_folder", lambda: str(tmp_path / "packs"))

    def write(name, content):
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
        return name

    return write


@pytest.fixture
def load(write):
    def load(content, name="app.yaml"):
        return resolve_plan({"rules": [write(name, content)]}, {})

    return load


@pytest.fixture
def refusal(load):
    def refusal(content, name="app.yaml"):
        with pytest.raises(UsageError) as caught:
            load(content, name)
        return str(caught.value)

    return refusal
