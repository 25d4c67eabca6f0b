import pytest

from tests.run.starts import Starts


@pytest.fixture
def starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Starts(monkeypatch)


@pytest.fixture
def warnings(caplog):
    """Returns our warnings so far, as one text."""
    return lambda: "\n".join(each.getMessage() for each in caplog.records if each.levelname == "WARNING")
