"""The number of calls to the controller does not grow with a job's tasks."""

import sys

import pytest

from tests.job.slurm.batch import PLAIN, WARM_SUPERVISED, stays_in_the_first_start, submit
from tests.support import internals
from tests.support.events import encode, hold, raises
from tests.support.jobs import TRAIN, at, send
from tests.support.processes import free_port, warm_tasks

PATIENT = internals.waits_env(turn_s=60)
"""On a busy machine, task 0 may be so slow that another task rightly takes its turn."""


def callers(slurm):
    """Has the job's `squeue` and `scontrol` note which task has run them. Returns what reads the notes."""
    notes = slurm.home / "callers"
    notes.touch()
    for wrapper in (slurm.home / "job-bin").iterdir():
        wrapper.write_text(wrapper.read_text().replace("\n", f"\necho $SLURM_PROCID >>{notes}\n", 1))
    return lambda: notes.read_text().split()


@pytest.mark.parametrize("line", [PLAIN, WARM_SUPERVISED], ids=["plain", "supervised"])
@pytest.mark.parametrize("place", ["in a step", "after the guard"])
@pytest.mark.soak_cases(keep_one_in=3)
def test_only_task_0_calls_slurm_in_a_preempted_job_with_no_exported_variables(slurm, line, place):
    tasks = callers(slurm)
    events, spec = ([at(3, hold)], {}) if place == "in a step" else ([], {"after": stays_in_the_first_start})
    line = f"unset ENVIRONMENT; {line}"  # As --export=NONE does, which would also take the tests' variables.
    job = submit(
        slurm, *events, line=line, nodes=3, env=warm_tasks() | PATIENT, sbatch=["-p", "cancel"], **spec
    )
    job.wait_for_output("holding" if events else "working", count=3)
    job.preempt()
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    assert set(tasks()) == {"0"} and len(tasks()) <= 16, slurm.calls()


def test_only_task_0_calls_slurm_over_another_ranks_fault(slurm):
    tasks = callers(slurm)
    job = submit(slurm, at(3, raises(OSError(5, "Input/output error")), rank=2), nodes=3, env=PATIENT)
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert set(tasks()) == {"0"}, slurm.calls()


@pytest.mark.parametrize("line", [PLAIN, WARM_SUPERVISED], ids=["plain", "supervised"])
def test_only_task_0_calls_slurm_under_salloc(slurm, line):
    tasks = callers(slurm)
    env = {**warm_tasks(), **PATIENT, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = f'{line.replace("srun python", f"srun {sys.executable}")} 2>&1; echo "exit $?"'
    spec = encode(send("USR2", 3, training=1), trainings=2)
    output = slurm.run("salloc", "--nodes=3", "sh", "-c", command, "sh", TRAIN, spec, env=env, timeout=120)
    assert "exit 75" in output, output
    assert set(tasks()) == {"0"} and len(tasks()) <= 6, slurm.calls()
