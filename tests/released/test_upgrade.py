"""The library is upgraded while a job that the release has submitted and stopped waits in the queue."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.released import queued, source
from tests.support.processes import ROOT

EXPECTED = Path(__file__).with_name("fixtures") / "format-1/run_folders/expected.json"
UNDISTURBED = json.loads(EXPECTED.read_text())["four epochs undisturbed"][:18]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if not source.in_history(source.RELEASE):
        pytest.skip(f"needs the commit {source.RELEASE} in git's history")
    return source.extract(source.RELEASE, tmp_path_factory.mktemp("release"))


class Installation:
    """A link on PYTHONPATH, ahead of every other copy of the library. It points at the release at first."""

    def __init__(self, release, slurm):
        self._release, self._slurm = release, slurm
        self._link = slurm.folder / "installed"
        self._link.symlink_to(release)
        self.env = {"PYTHONPATH": f"{self._link}{os.pathsep}{ROOT}"}

    def upgrade_between_the_attempts_of(self, job, output):
        slurm = self._slurm
        slurm.poll(lambda: job.restarts or not slurm.unfinished(), output, 180)
        assert job.restarts == 1, output()
        job.wait_for_state("PENDING")
        self._link.unlink()
        self._link.symlink_to(ROOT)
        slurm.run("scontrol", "release", job.id)
        assert (job.wait(), job.restarts) == ("COMPLETED", 1), output()

        first, second = map(json.loads, (slurm.folder / "attempts.jsonl").read_text().splitlines())
        assert (first["sources"], second["sources"]) == ([str(self._release)], [str(ROOT)])
        assert (first["step"], second["step"]) == (0, queued.WARN_AFTER)
        assert (first["dir"], first["run_id"]) == (second["dir"], second["run_id"])
        assert json.loads((slurm.folder / "notes.json").read_text()) == UNDISTURBED
        return Path(second["dir"])


@pytest.fixture
def installation(release, slurm):
    return Installation(release, slurm)


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.rglob("*_log.*")))


def test_a_batch_job(slurm, installation):
    script = f"#SBATCH --open-mode=append\nsrun python {queued.__file__} train\n"
    job = slurm.sbatch(script, env=installation.env)
    installation.upgrade_between_the_attempts_of(job, lambda: job.output)


def test_a_submitit_job(slurm, installation):
    job_id = slurm.run(sys.executable, queued.__file__, "submit", env=installation.env)
    run_dir = installation.upgrade_between_the_attempts_of(slurm.job(job_id), lambda: logs(slurm.folder))
    assert [path.name for path in run_dir.glob("step-*")] == ["step-18"]  # The pickled Config has keep=1.
    result = slurm.run(sys.executable, queued.__file__, "result", env=installation.env)
    assert json.loads(result) == {"notes": UNDISTURBED, "sources": [str(ROOT)]}


def test_a_hydra_sweep(slurm, sandbox, installation):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=30"]
    options = ["+preempt=default", "preempt.signal=USR1", "preempt.keep=1"]
    env = slurm.env | installation.env
    sweep = sandbox.start(sys.executable, queued.__file__, "-m", *launcher, *options, env=env)
    (job_id,) = slurm.poll(slurm.unfinished, lambda: sweep.output, 120)
    run_dir = installation.upgrade_between_the_attempts_of(slurm.job(job_id), lambda: logs(slurm.folder))
    assert [path.name for path in run_dir.glob("step-*")] == ["step-18"]
    # The launcher is still the release's, and unpickles what today's code has returned.
    assert sweep.wait() == 0, sweep.output
