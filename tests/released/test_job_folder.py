"""The default folder of a batch job that a release stopped, with two trainings in it.

Slurm's job 1 had finished the first training of `two_trainings.py`, and was warned in the second.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import job_folder
from tests.support.processes import ROOT

FIXTURES = Path(__file__).with_name("fixtures")
# The fixture stands for the job's first start, so that start only has to bring about the requeue.
REQUEUE_FIRST = """
if [ -z "$SLURM_RESTART_COUNT" ]; then
  scontrol requeue "$SLURM_JOB_ID"
  exec sleep 60
fi
"""


@pytest.mark.parametrize("release", sorted(path.parent.name for path in FIXTURES.glob("*/job_folder")))
def test_the_requeued_job_skips_its_finished_training_and_goes_on_with_the_stopped_one(release, slurm):
    fixture = FIXTURES / release / "job_folder"
    expected = json.loads((fixture / "expected.json").read_text())
    shutil.copytree(fixture / "runs", slurm.folder / "preempt-runs")

    job = job_folder.submit(slurm, REQUEUE_FIRST)
    assert (job.id, job.wait(), job.restarts) == ("1", "COMPLETED", 1), job.output

    starts = job_folder.starts(slurm.folder)
    assert {start.pop("source") for start in starts} == {str(ROOT / "preempt")}
    assert [(start["step"], start["finished"]) for start in starts] == [(12, True), (6, False)]
    assert starts == expected["starts after the requeue"]
    assert job_folder.results(slurm.folder) == expected["results undisturbed"]
