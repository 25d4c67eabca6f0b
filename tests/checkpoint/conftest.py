import pytest

from tests.checkpoint.helpers import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")
