import os

import pytest
import submitit

from preempt.integrations._submitit.watcher import SlurmJob
from tests.support.processes import clean_env


def _become(monkeypatch, folder, env):
    for name in os.environ.keys() - env.keys():
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 1)  # Its wait for a slow file system.


@pytest.fixture
def cluster(slurm, monkeypatch):
    """A private Slurm to which this very process submits."""
    _become(monkeypatch, slurm.folder, slurm.env)
    monkeypatch.setattr(SlurmJob, "watcher", type(SlurmJob.watcher)(delay_s=1))  # Job ids start anew.
    return slurm


@pytest.fixture
def here(sandbox, monkeypatch):
    """The folder in which local jobs run."""
    _become(monkeypatch, sandbox.folder, clean_env())
    return sandbox.folder
