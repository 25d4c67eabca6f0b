"""A stalled or full file system, a paused controller, and a process that hears its signal late."""

import ctypes
import os
import signal
import time

import pytest

from tests.job.slurm.batch import WARM_SUPERVISED, endings, finishes_exactly, holding, resumes, submit
from tests.support.events import awaits_file, hold, say
from tests.support.jobs import at
from tests.support.processes import wait_for, warm_tasks


def reads_from(path):
    """An open file on that disk is enough to block every child that the process starts."""

    def action(me):
        with (path / "data").open("w"):
            say("holding")
            awaits_file("stalled")(me)
            os.listdir(path)

    return action


@pytest.mark.slurm(grace_s=12)
@pytest.mark.parametrize("end", ["hangs", "is preempted"])
@pytest.mark.soak_cases("hangs")
def test_a_stalled_disk_under_the_run_and_on_the_path_does_not_block_the_requeue(slurm, disk, end):
    options = {"dir": str(disk.path / "run"), "hang_timeout_s": 4 if end == "hangs" else None}
    line = f'PATH={disk.path}:$PATH LD_LIBRARY_PATH={disk.path if end == "hangs" else ""} srun python "$@"'
    job = submit(
        slurm, at(3, reads_from(disk.path)), line=line, nodes=1, sbatch=["-p", "cancel"], options=options
    )
    job.wait_for_output("holding")
    disk.stall()
    (slurm.folder / "stalled").touch()
    if end == "is preempted":
        job.preempt()
    slurm.poll(lambda: job.restarts, lambda: job.output, 60)
    disk.heal()
    finishes_exactly(slurm, job, size=1)


@pytest.mark.parametrize("fault", ["fill", "stall"])
def test_a_sick_submit_folder_drops_no_signal(slurm, disk, fault):
    line = f"export SLURM_SUBMIT_DIR={disk.path}\nexec {WARM_SUPERVISED.removeprefix('srun ')}"
    options = {"dir": str(slurm.folder / "run")}
    job = holding(slurm, line=line, nodes=1, options=options, env=warm_tasks())
    getattr(disk, fault)()
    job.signal("USR2", batch=True)
    slurm.poll(lambda: job.restarts, lambda: job.output, 60)
    disk.heal()
    finishes_exactly(slurm, job, size=1)
    assert resumes(slurm) == [0, 3]


def test_ranks_on_a_full_disk_requeue_once(slurm, disk):
    job = holding(slurm, options={"dir": str(disk.path / "run")})
    disk.fill()
    job.signal("USR2")
    slurm.poll(lambda: job.restarts, lambda: job.output, 60)
    disk.heal()
    assert job.wait() == "COMPLETED" and len(slurm.requeues()) == 1, job.output


def test_idle_ranks_and_their_supervisors_leave_the_shared_disk_alone(slurm, disk):
    """The run's own folder is elsewhere, so all that is counted would grow with the ranks."""
    line = f"export SLURM_SUBMIT_DIR={disk.path}\n{WARM_SUPERVISED}"
    waits = at(3, lambda me: (say("holding"), awaits_file("go")(me)))
    job = submit(
        slurm, waits, line=line, nodes=4, options={"dir": str(slurm.folder / "run")}, env=warm_tasks()
    )
    job.wait_for_output("holding", count=4)
    before = disk.operations
    time.sleep(4)
    assert disk.operations == before > 0
    (slurm.folder / "go").touch()
    assert job.wait() == "COMPLETED"


@pytest.mark.slurm(grace_s=120)
def test_a_paused_controller_is_asked_until_it_answers(slurm):
    job = holding(slurm, at("saving", awaits_file("paused")), nodes=1, sbatch=["--partition=cancel"])
    job.preempt()
    controller, asked = int((slurm.home / "slurmctld.pid").read_text()), len(slurm.calls())
    os.kill(controller, signal.SIGSTOP)
    try:
        (slurm.folder / "paused").touch()
        # More than it took to give up, for the stop's own query and the timer's together.
        wait_for(lambda: len(slurm.calls()) > asked + 8)
    finally:
        os.kill(controller, signal.SIGCONT)
    finishes_exactly(slurm, job, size=1)
    assert resumes(slurm) == [0, 3] and endings(slurm, "preempted")[0]


@pytest.mark.soak
@pytest.mark.slurm(grace_s=300)
def test_a_preemption_that_is_noticed_minutes_late_is_still_one(slurm):
    def keeps_the_gil(me):
        say("holding")
        ctypes.PyDLL(None).system(b"trap '' TERM; sleep 135")
        hold(me)

    job = submit(slurm, at(3, keeps_the_gil), nodes=1, sbatch=["--partition=cancel"])
    job.wait_for_output("holding")
    job.preempt()
    job.wait_for_output("was preempted; requeued", timeout=200)
    finishes_exactly(slurm, job, size=1)
