"""A submitit in which the private names that we use are gone: attached by hand, and by Hydra."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.integrations.hydra.conftest import APP
from tests.support import renamed
from tests.support.jobs import recorded
from tests.support.processes import ROOT

NAMES = [
    "_internal_process_submissions",
    "_handle_signals",
    "_checkpoint_function",
    "_executor",
    "_make_command",
]


@pytest.fixture
def env(slurm):
    renamed.install("submitit", NAMES, slurm.folder / "newer")
    return {**slurm.env, "PYTHONPATH": f"{slurm.folder / 'newer'}{os.pathsep}{ROOT}"}


def submit():
    import submitit

    from preempt import PreemptError
    from preempt.integrations.submitit import attach
    from tests.integrations.submitit import work
    from tests.support.events import at

    executor = attach(submitit.AutoExecutor("jobs", cluster="slurm"), signal="USR1", dir="run")
    with pytest.raises(PreemptError, match="would all share dir"):
        executor.map_array(print, [1, 2])
    Path("id").write_text(executor.submit(work.count, [at(2, work.warn)]).job_id)


def test_an_attached_job_comes_back(sandbox, slurm, env):
    process = sandbox.start(sys.executable, __file__, env=env)
    assert process.wait() == 0, process.output
    assert process.output.count("jobs get only the options") == 1
    job = slurm.job((slurm.folder / "id").read_text())
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert recorded(slurm.folder / "run", "stop", "what", "step") == [("SIGUSR1", 2)]
    assert recorded(slurm.folder / "run", "resume", "step") == [0, 2]


@pytest.mark.soak
def test_a_hydra_job_comes_back(sandbox, slurm, env):
    options = ["-m", "hydra/launcher=submitit_slurm", "preempt.signal=USR1", "guarded=true", "warn_at=2"]
    sweep = sandbox.start(sys.executable, APP, *options, env=env)
    (row,) = slurm.poll(lambda: slurm.unfinished(), lambda: sweep.output, 60)
    assert slurm.job(row).wait() == "COMPLETED"
    assert sweep.wait() == 0, sweep.output
    assert sweep.output.count("jobs get only the options") == 1
    report = json.loads((slurm.folder / "report-0.json").read_text())
    assert report["seen"] == [[0, 0], [0, 0], [0, 1], [0, 1]]


if __name__ == "__main__":
    submit()
