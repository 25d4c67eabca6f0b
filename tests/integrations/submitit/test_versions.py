"""A submitit that we have not tested is refused before anything is submitted."""

import sys

import pytest
import submitit

from preempt import PreemptError
from preempt.integrations._submitit import private
from preempt.integrations.submitit import attach
from tests.integrations.hydra.conftest import APP
from tests.support.processes import ROOT

AS_A_NEWER_SUBMITIT = f"""
import runpy, submitit, sys
submitit.__version__ = "1.6.0"
sys.argv[0] = {str(APP)!r}
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_error_names_the_same_versions_as_the_requirements():
    assert f'"{private.REQUIREMENT}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("version", ["1.4.6", "1.5.0", "1.6.0", "1.6.0a1", "1.10.0", "2.0"])
def test_attach_refuses_another_version(version, monkeypatch, tmp_path):
    monkeypatch.setattr(submitit, "__version__", version)
    with pytest.raises(PreemptError, match=f"submitit {version} is not supported.*pip install"):
        attach(submitit.LocalExecutor(tmp_path))


@pytest.mark.parametrize("version", ["1.5.1", "1.5.4", "1.5.10.dev0"])
def test_attach_accepts_the_required_versions(version, monkeypatch, tmp_path):
    monkeypatch.setattr(submitit, "__version__", version)
    executor = submitit.LocalExecutor(tmp_path)
    assert attach(executor) is executor


def test_a_hydra_sweep_submits_nothing_with_another_version(sandbox):
    sweep = sandbox.start(sys.executable, "-c", AS_A_NEWER_SUBMITIT, "-m", "hydra/launcher=submitit_local")
    assert sweep.wait() == 1, sweep.output
    assert "preempt: submitit 1.6.0 is not supported" in sweep.output
    assert list(sandbox.folder.rglob("*_submitted.pkl")) == []
