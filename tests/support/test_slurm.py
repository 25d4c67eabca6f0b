"""The private cluster does what the tests that rest on it take for granted."""

import ipaddress
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.processes import calling, wait_for, warm_tasks
from tests.support.slurm import Cluster

APPEND = "#SBATCH --open-mode=append\n"
SECOND_RUN_ENDS = '[ -z "$SLURM_RESTART_COUNT" ] || exit 0\n'
SLEEP = "srun sh -c 'echo up; exec sleep 100'\n"


def test_a_job_that_requeues_itself_is_followed_and_its_calls_are_logged(slurm):
    ask = "squeue -h -j $SLURM_JOB_ID -o %T\nscontrol requeue $SLURM_JOB_ID\nsleep 100\n"
    job = slurm.sbatch(
        f'{APPEND}echo "run $1 $X"\n[ -z "$SLURM_RESTART_COUNT" ] || exit 3\n{ask}', "a", env={"X": 1}
    )
    assert (job.wait(), job.restarts, job.exit_code) == ("FAILED", 1, 3)
    assert job.output.count("run a 1") == 2
    assert slurm.calls() == [f"squeue -h -j {job.id} -o %T", f"scontrol requeue {job.id}"]
    assert slurm.requeues() == slurm.calls()[1:]


def test_a_cancel_can_land_just_before_a_requeue(slurm):
    slurm.before_requeue('scancel "$3"')
    script = slurm.folder / "job.sh"
    script.write_text("#!/bin/sh\ntrap '' TERM\nscontrol requeue Incomplete $SLURM_JOB_ID\n")
    job = slurm.job(slurm.run("sbatch", "--parsable", script))
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("CANCELLED", 0, 1)


@pytest.mark.slurm(grace_s=2)
@pytest.mark.soak
def test_preemption_takes_one_array_task_or_a_whole_heterogeneous_job(slurm):
    script = f"{APPEND}{SECOND_RUN_ENDS}{SLEEP}"
    array = slurm.sbatch(script, options=["--array=1-2", "--exclusive", "-p", "nograce"])
    first, second = slurm.job(f"{array.id}_1"), slurm.job(f"{array.id}_2")
    array.wait_for_output("up", 2)
    second.preempt()
    assert (second.wait(), second.restarts) == ("COMPLETED", 1)
    assert (first.state, first.restarts, first.output) == ("RUNNING", 0, "up\n")
    first.cancel()
    assert array.wait() == "CANCELLED"

    both = slurm.sbatch(
        f"#SBATCH -N1\n{APPEND}#SBATCH hetjob\n#SBATCH -N1\n{SECOND_RUN_ENDS}{SLEEP}sleep 100\n"
    )
    both.wait_for_output("up")
    assert slurm.job(f"{both.id}+1").state == "RUNNING"
    both.preempt()
    assert (both.wait(), both.restarts) == ("COMPLETED", 1)


@pytest.mark.soak
def test_signals_and_the_time_limit_arrive_and_all_stays_on_loopback(slurm):
    task = "trap 'echo step heard' USR2; echo up; while :; do sleep 0.2; done"
    job = slurm.sbatch(f"#SBATCH -t 10\ntrap 'echo shell heard' USR1\nsrun sh -c \"{task}\" &\nwait\nwait\n")
    job.wait_for_output("up")
    job.signal("USR1", batch=True)
    job.wait_for_output("shell heard")
    job.signal("USR2")
    job.wait_for_output("step heard")

    ours = [
        p for p in psutil.Process().children(recursive=True) if p.name() in ("slurmctld", "slurmd", "srun")
    ]
    bound = [c.laddr.ip for process in ours for c in process.net_connections() if c.status == "LISTEN"]
    assert len(bound) >= 5
    assert all(ipaddress.ip_address(ip).is_loopback for ip in bound)

    job.set_time_left(3600)
    assert slurm.run("squeue", "-h", "-j", job.id, "-o", "%L").startswith(("59:", "1:00:"))
    job.expire()
    assert job.wait() == "TIMEOUT"


@pytest.mark.parametrize(
    ("slurm", "heard"),
    [({"proctrack": "linuxproc"}, True), ({"proctrack": "pgid"}, False)],
    indirect=["slurm"],
)
def test_process_tracking_decides_whether_a_child_in_its_own_session_is_signalled(slurm, heard):
    def task():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        if os.fork():
            signal.sigwait([signal.SIGUSR2])
            os.wait()
        else:
            os.setsid()
            print("up")
            wait_for(Path("sent").exists)
            print("heard", bool(signal.sigtimedwait([signal.SIGUSR2], 1)))

    job = slurm.sbatch('srun python "$@"\n', *calling(task))
    job.wait_for_output("up")
    job.signal("USR2")
    (slurm.folder / "sent").touch()
    assert job.wait() == "COMPLETED"
    assert f"heard {heard}" in job.output


@pytest.mark.parametrize(("signal_name", "code"), [("USR2", 7), ("TERM", 143), ("KILL", None)])
def test_a_warm_task_gets_slurms_signals_and_gives_its_exit_code(slurm, signal_name, code):
    def task():
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))
        print("up, and warm:", "torch" in sys.modules)
        time.sleep(999)

    job = slurm.sbatch('srun python "$@"\n', *calling(task), env=warm_tasks())
    job.wait_for_output("up, and warm: True")
    job.signal(signal_name)
    job.wait()  # The sandbox fails the test if the forked process outlives its stand-in.
    assert code in (None, job.exit_code)


def test_a_second_cluster_and_its_job_die_with_their_owner(slurm, sandbox):
    def own_a_cluster():
        with Cluster(".") as cluster:
            cluster.sbatch(SLEEP).wait_for_output("up")
            print(cluster.home, "ready")
            time.sleep(100)

    owner = sandbox.start(sys.executable, *calling(own_a_cluster))
    owner.wait_for_output("ready")
    assert slurm.unfinished() == []
    family = psutil.Process(owner.pid).children(recursive=True)
    assert {"munged", "slurmctld", "slurmd", "sleep"} <= {process.name() for process in family}
    owner.signal(signal.SIGKILL)
    owner.wait()

    def alive():
        return [p for p in psutil.process_iter(["status"]) if p in family and p.info["status"] != "zombie"]

    wait_for(lambda: not alive(), lambda: f"{alive()} to end", 20)
    assert not Path(owner.output.split()[0]).exists()
