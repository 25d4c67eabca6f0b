"""Slurm's signals before, between and after guards, and jobs whose signals are not ours."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import preempt
from tests.job.slurm.batch import (
    HEAD,
    PLAIN,
    SUPERVISED,
    WARM_SUPERVISED,
    endings,
    finishes_exactly,
    resumes,
    stays_in_the_first_start,
    submit,
)
from tests.support import internals
from tests.support.events import awaits_file, hang, hold, say, sleeps
from tests.support.jobs import at, recorded, send
from tests.support.processes import calling, wait_for, warm_tasks

pytestmark = pytest.mark.slurm(grace_s=8)
CANCELS = ["--partition=cancel"]  # There only our own requeue brings a job back.


def prepares_data(me):
    preempt.Guard()
    stays_in_the_first_start(me)


def state_of_the_run(slurm):
    (run,) = json.loads(slurm.run("preempt", "status", "--json"))["runs"]
    return run["state"], [attempt["outcome"] for attempt in run["attempts"]]


@pytest.mark.parametrize("limit", ["30", "0"], ids=["a time limit", "no limit"])
def test_preempted_between_the_making_of_a_guard_and_its_block(slurm, limit):
    job = submit(slurm, before=prepares_data, sbatch=[*CANCELS, f"--time={limit}"])
    job.wait_for_output("working", count=2)
    job.preempt()
    finishes_exactly(slurm, job)
    assert len(slurm.requeues()) == 1


@pytest.mark.parametrize("line", [PLAIN, SUPERVISED])
def test_preempted_in_the_final_evaluation(slurm, line):
    def evaluate(me):
        stays_in_the_first_start(me)
        say("evaluated")

    job = submit(slurm, line=line, nodes=1, after=evaluate, sbatch=CANCELS)
    job.wait_for_output("working")
    job.preempt()
    finishes_exactly(slurm, job, size=1)
    assert "evaluated" in job.output and len(slurm.requeues()) == 1
    assert state_of_the_run(slurm) == ("finished", ["stopped", "finished"])


@pytest.mark.slurm(grace_s=60)
@pytest.mark.parametrize("line", [PLAIN, SUPERVISED])
def test_a_script_whose_guard_finishes_in_the_grace_time_may_write_its_results(slurm, line):
    job = submit(slurm, at("end", hold), line=line, nodes=1, after=sleeps(2))
    job.wait_for_output("holding")
    job.preempt()
    finishes_exactly(slurm, job, size=1, restarts=0)
    assert slurm.requeues() == []


@pytest.mark.slurm(grace_s=60)
@pytest.mark.parametrize("way", ["raises", "exits 1", "handles"])
def test_an_evaluation_that_the_signal_cuts_short_is_done_again(slurm, way):
    def evaluate(_me):
        if internals.restarts():
            return
        if way == "handles":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        heard = []
        with preempt.signals.subscribe("TERM", heard.append):
            say("working")
            wait_for(lambda: heard)
        if way == "exits 1":
            sys.exit(1)
        raise subprocess.CalledProcessError(-signal.SIGTERM, "a scorer")

    job = submit(slurm, nodes=1, after=evaluate, sbatch=CANCELS)
    job.wait_for_output("working")
    job.preempt()
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output


@pytest.mark.slurm(grace_s=8, extra_conf=["SlurmctldParameters=preempt_send_user_signal"])
def test_a_preemption_that_is_announced_by_the_warning_is_requeued_in_time(slurm):
    job = submit(slurm, nodes=1, after=stays_in_the_first_start, sbatch=[*CANCELS, "--signal=USR2@60"])
    job.wait_for_output("working")
    job.preempt()
    finishes_exactly(slurm, job, size=1)


def test_another_task_requeues_the_job_if_task_0_has_left(slurm):
    def task():
        preempt.Guard()
        if os.environ["SLURM_PROCID"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            stays_in_the_first_start(None)
        else:
            say(f"task 0 is process {os.getpid()}")

    job = slurm.sbatch(f"{HEAD}{PLAIN}\n", *calling(task), options=[*CANCELS, "--nodes=2"])
    for text in ("working", "task 0 is"):
        job.wait_for_output(text)
    wait_for(lambda: not psutil.pid_exists(int(re.search(r"is process (\d+)", job.output)[1])))
    job.preempt()
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output


def test_a_warning_in_data_preparation_is_kept_for_the_guard(slurm):
    def prepare(me):
        preempt.Guard()
        if not internals.restarts():
            signal.raise_signal(signal.SIGUSR2)

    finishes_exactly(slurm, submit(slurm, nodes=1, before=prepare), size=1)
    assert resumes(slurm) == [0, 1]


def test_scancel_and_a_strangers_sigterm_still_end_the_process(slurm):
    def is_killed(me):
        preempt.Guard()
        signal.raise_signal(signal.SIGTERM)
        hang(me)

    cancelled, killed = (submit(slurm, nodes=1, before=each) for each in (prepares_data, is_killed))
    cancelled.wait_for_output("working")
    cancelled.cancel()
    assert (cancelled.wait(), killed.wait(), killed.exit_code) == ("CANCELLED", "FAILED", 143)
    assert slurm.requeues() == []


@pytest.mark.soak
def test_the_time_limit_outside_the_guard_requeues_until_nothing_is_gained(slurm):
    """The third start in a row that saves nothing is the last."""

    def never_ends(me):
        preempt.Guard()
        say("working")
        hang(me)

    first = submit(slurm, nodes=1, after=stays_in_the_first_start, sbatch=["--time=30"])
    late = submit(slurm, nodes=1, before=never_ends, sbatch=["--time=30"])
    first.wait_for_output("working")
    first.expire()
    for start in range(3):
        late.wait_for_output("working", count=start + 1)
        late.expire()
    assert (first.wait(), first.restarts, late.wait(), late.restarts) == ("COMPLETED", 1, "TIMEOUT", 2)
    assert "3 attempts in a row have saved no new step" in late.output


@pytest.mark.parametrize(
    ("handler", "slurm"),
    [("lambda *_: sys.exit(0)", {"proctrack": "linuxproc"}), ("lambda *_: None", {"proctrack": "pgid"})],
    ids=["saves and exits 0", "never leaves"],
    indirect=["slurm"],
)
def test_a_script_with_a_handler_and_no_guard_comes_back(slurm, handler):
    script = f"import os, signal, sys, time; signal.signal(15, {handler}); print('working')\n"
    script += "time.sleep(0 if 'SLURM_RESTART_COUNT' in os.environ else 999); print('finished')"
    job = slurm.sbatch(f'{HEAD}srun preempt run -- setsid -w python -c "$1"\n', script, options=CANCELS)
    job.wait_for_output("working")
    job.preempt()
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    assert "finished" in job.output


def test_a_script_that_answers_the_warning_with_exit_0_is_left_alone(slurm):
    """It may have submitted its own successor."""
    script = "import signal, sys; signal.signal(12, lambda *_: sys.exit(0)); print('working'); signal.pause()"
    job = slurm.sbatch(f'{HEAD}srun preempt run -- python -c "$1"\n', script)
    job.wait_for_output("working")
    job.signal("USR2")
    assert (job.wait(), job.restarts) == ("COMPLETED", 0), job.output


def test_hands_off_a_loop_that_its_handler_ends_is_not_marked_finished(slurm):
    def train():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        with preempt.Guard(mode="hands_off") as guard:
            guard.resume(state={})
            while guard.steps < 6 and not heard:
                guard.step()
                if guard.steps == 3 and not internals.restarts():
                    say("working")
                    wait_for(lambda: heard)
                    time.sleep(0.5)  # The rest of a step.
        say(f"left at step {guard.steps}")

    job = slurm.sbatch(f"{HEAD}{SUPERVISED}\n", *calling(train), options=CANCELS)
    job.wait_for_output("working")
    job.preempt()
    assert (job.wait(), resumes(slurm)) == ("COMPLETED", [0, 3]), job.output
    assert "left at step 6" in job.output


@pytest.mark.parametrize("line", [PLAIN, WARM_SUPERVISED])
def test_exit_75_inside_the_guard_requeues(slurm, line):
    own_exit = at(5, lambda _: sys.exit(75), rank=1)
    job = submit(slurm, own_exit, line=line, options={"save_every_steps": 2})
    finishes_exactly(slurm, job)
    assert len(slurm.requeues()) == 1 and endings(slurm, "code") == [75, 0]


def test_every_start_runs_every_command_and_trains_only_what_is_left(slurm):
    """A command may need what an earlier one leaves on the node's disk, which each start finds empty."""
    stages = f"STAGE=1 {WARM_SUPERVISED}one\nSTAGE=2 {WARM_SUPERVISED}two"
    strays = (
        "for folder in $(find preempt-runs -path '*journal*' -type d); do echo x > $folder/.DS_Store; done"
    )

    def stop_the_second(me):
        me.spec["events"] = [send("USR2", 3)] if sys.argv[-1] == "two" else []

    line = f"rm -f result-*\n{strays}\n{stages}"
    job = submit(slurm, line=line, before=stop_the_second, env=warm_tasks())
    finishes_exactly(slurm, job)
    slurm.run("scontrol", "requeue", job.id)
    job.wait_for_output("finished=True", count=6)
    finishes_exactly(slurm, job, restarts=2)
    assert recorded(slurm.folder, "resume", "step") == [0, 0, 12, 3, 12, 12]


def test_trainings_side_by_side_all_save_before_the_requeue(slurm):
    def choose(me):
        me.spec["result"] = name = sys.argv[-1]
        if name == "slow":
            me.spec["events"] = [at(5, lambda _: Path("long").touch(), awaits_file("go"))]
        else:
            me.spec["events"] = [at(3, awaits_file("long"), lambda me: me.guard.request_stop())]

    line = 'for name in quick slow; do srun --overlap python "$@" $name & done; wait'
    job = submit(slurm, line=line, nodes=1, before=choose)
    job.wait_for_output("the requeue waits")
    wait_for(lambda: list(slurm.folder.glob("preempt-runs/*/*/requests/*.ask")))
    assert slurm.requeues() == []
    (slurm.folder / "go").touch()
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    assert max(resumes(slurm)) >= 5
