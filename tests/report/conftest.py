import pytest

from tests.report.builders import Export, RunFolder


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path / "profile.sqlite")
