"""Slurm ends a job whose signals are Lightning's. Each test runs several jobs side by side."""

import re
from pathlib import Path

import pytest

from tests.integrations.lightning.conftest import PRELOAD
from tests.job.slurm.batch import HEAD, PLAIN, stays_in_the_first_start
from tests.support.processes import calling, free_port, warm_tasks

APP = Path(__file__).with_name("preempted.py")
WHOLE = [
    *(f"train {step}" for step in range(4)),
    *["validate 4"] * 2,
    *(f"train {step}" for step in range(4, 8)),
    *["validate 8"] * 2,
    *["test 8"] * 2,
]


def submit(slurm, words, *options, launcher="", root=None):
    """Under plain sbatch, with the group."""
    script = f"srun {launcher} python {APP} root={root or 'root-$SLURM_JOB_ID'} {words}\n"
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        **({} if launcher else warm_tasks(PRELOAD)),
    }
    return slurm.sbatch(script, options=["--open-mode=append", *options], env=env)


def done(text, attempt):
    return re.findall(rf"^attempt {attempt} ((?:train|validate|test) \d+)$", text, re.MULTILINE)


def resumed(slurm, job, requeues=1):
    """What the job did in its second attempt."""
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert "Traceback" not in job.output
    assert sum(call.endswith(f" {job.id}") for call in slurm.requeues()) == requeues
    return done(job.output, 1)


def preempt_all(slurm, jobs):
    for job in jobs:
        job.wait_for_output("holding")
    slurm.run("sbatch", "-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")


@pytest.mark.slurm(grace_s=90, kill_wait_s=60)
def test_a_preemption_leads_to_the_hpc_checkpoint_and_one_requeue(slurm):
    stock = submit(slurm, "preempt.mode=hands_off own=USR2")
    callback = submit(slurm, "preempt.mode=lightning callback=true")
    ranks = submit(
        slurm, "preempt.mode=lightning hold_rank=1 workers=1 'hold=train 1'", "--ntasks-per-node=2"
    )
    no_grace = submit(slurm, "preempt.mode=lightning 'hold=validate 4'", "-p", "nograce")
    testing = submit(slurm, "preempt.mode=hands_off 'hold=test 8'")
    own = submit(slurm, "preempt.mode=hands_off own=TERM")
    preempt_all(slurm, [stock, callback, ranks, no_grace, testing, own])

    assert resumed(slurm, stock) == resumed(slurm, callback) == WHOLE[3:]
    assert resumed(slurm, ranks) == WHOLE[2:]
    assert resumed(slurm, no_grace, requeues=0) == WHOLE[4:]  # Slurm has done that itself.
    assert resumed(slurm, testing) == WHOLE[-2:]
    assert resumed(slurm, own) == WHOLE
    assert ["own handler acts" in job.output for job in (stock, own)] == [False, True]
    for job in (stock, callback, ranks, no_grace, testing):
        assert [path.name for path in slurm.folder.glob(f"root-{job.id}/hpc*")] == ["hpc_ckpt_1.ckpt"]


@pytest.mark.slurm(kill_wait_s=60)
@pytest.mark.soak
def test_the_time_limit_the_warning_and_scancel(slurm):
    late = submit(slurm, "preempt.mode=lightning")
    cancelled = submit(slurm, "preempt.mode=hands_off")
    refused = submit(slurm, "preempt.mode=lightning", "--no-requeue")
    # These share a folder. One of them has the id of the whole array.
    array = submit(slurm, "preempt.mode=lightning 'hold=train '$SLURM_ARRAY_TASK_ID", "-a0-1", root="shared")
    first, last = (slurm.job(f"{array.id}_{task}") for task in range(2))
    late.wait_for_output("holding")
    late.expire()
    cancelled.wait_for_output("holding")
    cancelled.cancel()
    for job in (refused, first, last):
        job.wait_for_output("holding")
    for job in (refused, first, last):
        job.signal("USR2")

    assert (cancelled.wait(), cancelled.restarts) == ("CANCELLED", 0)
    assert not list(slurm.folder.glob(f"root-{cancelled.id}/*"))
    assert (refused.wait(), done(refused.output, 0)) == ("COMPLETED", WHOLE)
    assert (resumed(slurm, first), resumed(slurm, last)) == (WHOLE[1:], WHOLE[2:])
    assert resumed(slurm, late) == WHOLE[3:]
    assert len(slurm.requeues()) == 3


@pytest.mark.slurm(grace_s=8)
def test_a_managed_job_is_covered_from_the_making_of_its_callback(slurm):
    def prepare_data():
        from preempt.integrations.lightning import PreemptCallback

        PreemptCallback()
        stays_in_the_first_start(None)

    job = slurm.sbatch(
        f"{HEAD}{PLAIN}\n", *calling(prepare_data), options=["-p", "cancel"], env=warm_tasks(PRELOAD)
    )
    job.wait_for_output("working")
    job.preempt()
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
