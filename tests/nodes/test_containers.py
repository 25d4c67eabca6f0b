"""Ranks in a real Apptainer container that has no Slurm commands. `preempt run` stays outside of it."""

import shlex
import sys

import pytest

from tests.job.slurm.batch import HOLD, finishes_exactly, resumes
from tests.nodes.batch import starts, submit
from tests.support.nodes import APPTAINER

pytestmark = pytest.mark.nodes

SIZE = 2
PASSED_IN = ("PYTHONPATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "MASTER_ADDR", "MASTER_PORT")
"""What the training itself needs. The tests pass in no variable of Slurm's or of this library's."""


def submit_in_container(cluster, options, *events, nodes=SIZE):
    if not (APPTAINER / "bin/apptainer").exists():
        pytest.skip("no Apptainer: `.ci/matrix nodes` installs it")
    variables = [f"--env={name}=${name}" for name in PASSED_IN]
    variables += ["--env=RANK=$SLURM_PROCID", "--env=WORLD_SIZE=$SLURM_NTASKS"]
    image = shlex.join(cluster.build_container())
    container = f"apptainer exec {options} {' '.join(variables)} {image}"
    # Each task needs a shell of its own to read its rank. `exec` then makes `preempt run` the task.
    task = f'exec preempt run -- {container} {shlex.quote(sys.executable)} "$@"'
    line = f'PATH=$PATH:{shlex.quote(str(APPTAINER / "bin"))}\nsrun sh -c {shlex.quote(task)} sh "$@"'
    return submit(cluster, line, *events, nodes=nodes, env={"TESTS_FROM_OUTSIDE": 1})


@pytest.mark.parametrize(
    ("options", "inherits_variables"),
    [("", True), ("--cleanenv", False), ('--containall --bind="$PWD" --pwd="$PWD"', False)],
    ids=["plain", "cleanenv", "containall"],
)
def test_a_preempted_job_resumes(cluster, options, inherits_variables):
    job = submit_in_container(cluster, options, HOLD)
    job.wait_for_output("holding", count=SIZE)
    for start in starts(job):
        assert not start.has_scontrol
        assert ("TESTS_FROM_OUTSIDE" in start.variables) == inherits_variables
    job.preempt()
    finishes_exactly(cluster, job, size=SIZE)
    assert (resumes(cluster), len(cluster.requeues())) == ([0, 3], 1), job.output


def test_a_container_that_does_not_see_the_submit_folder_fails_in_its_first_start(cluster):
    """Its checkpoints would vanish with the container, so the user must hear of it before a preemption."""
    # One node only. Two ranks would fail anyway, when they find that they share no folder with each other.
    job = submit_in_container(cluster, "--containall", nodes=1)
    assert (job.wait(), job.restarts, cluster.requeues()) == ("FAILED", 0, []), job.output
    assert "does not see" in job.output
    assert "starts at step" not in job.output
