"""The whole cycle on a real Slurm."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import preempt
from tests.job.slurm.batch import HEAD, HOLD, endings, finishes_exactly, holding, resumes, submit
from tests.support import internals
from tests.support.events import awaits, awaits_save, encode, hang, hold, raises, say, signals
from tests.support.jobs import TRAIN, at, results, send, stops, undisturbed
from tests.support.processes import calling, free_port, wait_for, warm_tasks


@pytest.mark.soak
def test_three_preemptions_in_a_row(slurm):
    """Slurm's SIGTERM reaches the DataLoader workers too."""
    loader = {"num_workers": 1}
    job = submit(slurm, *(at(3 * n + 3, hold, attempt=n) for n in range(3)), loader=loader, cold=True)
    for n in range(3):
        job.wait_for_output("holding", count=2 * n + 2)
        job.preempt()
    finishes_exactly(slurm, job, restarts=3, loader=loader)
    assert endings(slurm, "preempted", "comes_back") == [(True, True)] * 3 + [(False, False)]
    assert job.output.count("was preempted; requeued") == len(slurm.requeues()) == 3
    # At the start and at each event: nothing polls.
    assert len(slurm.calls()) <= 3 * 8 + 1 + len(slurm.extra_starts())


def test_preemption_without_grace_is_not_requeued_twice(slurm):
    job = holding(slurm, sbatch=["--partition=nograce"])
    job.preempt()
    finishes_exactly(slurm, job)
    assert (resumes(slurm), slurm.requeues()) == ([0, 3], [])


def test_a_warning_despite_misleading_variables_and_an_awkward_name(slurm):
    env = {"SQUEUE_STATES": "PD", "SQUEUE_USERS": "nobody", "SLURM_TIME_FORMAT": "relative"}
    job = holding(slurm, env=env, sbatch=["--job-name=../a|b $(c)"])
    job.signal("USR2")
    finishes_exactly(slurm, job)
    assert slurm.requeues() == [f"scontrol requeue Incomplete {job.id}"]
    assert [path.name for path in (slurm.folder / "preempt-runs").iterdir()] == [f"a_b_c-{job.id}"]


def test_the_time_limit_by_signal_by_timer_and_by_surprise(slurm):
    """Three jobs share the wait for Slurm's clock, which ticks every 30 s."""
    one = {"nodes": 1, "sbatch": ["--time=30", "--signal=USR2@120"]}
    signalled = holding(slurm, result="signalled", **one)
    surprised = holding(slurm, result="surprised", nodes=1, sbatch=["--time=30"])
    timed = submit(slurm, HOLD, result="timed", nodes=1, sbatch=["--time=1"])
    signalled.set_time_left(100)
    surprised.expire()
    for name, job, cause in [
        ("signalled", signalled, "warning"),
        ("surprised", surprised, "terminated"),
        ("timed", timed, "deadline"),
    ]:
        assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
        assert stops(job.output) == [(3, cause)]
        assert results(slurm.folder, name) == undisturbed(1)
    assert "reached its time limit; requeued" in surprised.output


def test_the_timer_follows_an_extended_limit(slurm):
    def end_in(seconds):
        change = [f"JobId={os.environ['SLURM_JOB_ID']}", f"EndTime=now+{seconds}"]
        subprocess.run(["scontrol", "update", *change], check=True, timeout=60)

    def extend(me):
        old_end = wait_for(lambda: internals.first_known_end_time(me.guard))
        end_in(3600)
        wait_for(lambda: time.time() > old_end)

    job = submit(slurm, at("entered", extend), nodes=1, before=lambda _: end_in(10), options={"lead_s": 2})
    finishes_exactly(slurm, job, restarts=0, size=1)
    assert sum(call.startswith("squeue") for call in slurm.calls()) == 2


def test_scancel_saves_and_stays_cancelled(slurm):
    job = holding(slurm)
    job.cancel()
    assert (job.wait(), job.restarts, slurm.requeues()) == ("CANCELLED", 0, [])
    assert "was cancelled" in job.output and list(slurm.folder.glob("preempt-runs/*/*/step-3"))


def test_scancel_between_our_query_and_our_requeue(slurm):
    slurm.before_requeue('scancel "$3"')
    job = holding(slurm, nodes=1)
    job.signal("USR2")
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("CANCELLED", 0, 1)
    assert "was cancelled" in job.output


def test_one_array_task_is_requeued_and_its_siblings_are_not(slurm):
    """The last task is the one whose SLURM_JOB_ID is the array's."""

    def wait(me):
        say("holding")
        wait_for(lambda: Path("go").exists() or internals.stop_was_asked(me.guard))

    def name_the_result(me):
        me.spec["result"] = f"task{os.environ['SLURM_ARRAY_TASK_ID']}"

    array = submit(slurm, at(3, wait), nodes=1, sbatch=["--array=0-1"], before=name_the_result)
    sibling, last = slurm.job(f"{array.id}_0"), slurm.job(f"{array.id}_1")
    for task in (sibling, last):
        task.wait_for_output("holding")
    last.signal("USR2")
    last.wait_for_output("starts at step 3")
    (slurm.folder / "go").touch()
    assert (array.wait(), sibling.restarts, last.restarts) == ("COMPLETED", 0, 1)
    assert results(slurm.folder, "task0") == results(slurm.folder, "task1") == undisturbed(1)


def test_an_equal_task_of_an_array_goes_on_with_its_siblings_run(slurm):
    array = submit(slurm, nodes=1, sbatch=["--array=0-1%1"], options={"dir": str(slurm.folder / "run")})
    first, second = (slurm.job(f"{array.id}_{task}") for task in (0, 1))
    assert array.wait() == "COMPLETED"
    assert "resumed at step" in second.output and "resumed at step" not in first.output


def test_a_heterogeneous_job_is_requeued_whole(slurm):
    script = f"#SBATCH --nodes=1 --open-mode=append\n#SBATCH hetjob\n{HEAD}export WORLD_SIZE=2\n"
    spec, env = encode(send("USR2", 3, rank=1)), {"MASTER_PORT": free_port(), **warm_tasks()}
    job = slurm.sbatch(script + 'srun --het-group=1,0 python "$@"\n', TRAIN, spec, env=env)
    finishes_exactly(slurm, job)
    assert slurm.requeues() == [f"scontrol requeue Incomplete {job.id}"]


def test_a_notice_as_training_ends_requeues_nothing(slurm):
    job = submit(slurm, at("end", hold), nodes=1)
    job.wait_for_output("holding")
    job.preempt()
    finishes_exactly(slurm, job, restarts=0, size=1)
    assert slurm.requeues() == []


def test_two_trainings_in_one_script(slurm):
    """Warned as the first ends, early; preempted in the second. The first is never trained again."""
    events = send("USR2", "end"), at(6, hold, training=1, attempt=1)
    job = submit(slurm, *events, nodes=1, trainings=2, stop_early=1)
    job.wait_for_output("holding")
    job.preempt()
    finishes_exactly(slurm, job, restarts=2, size=1, trainings=2, stop_early=1)
    starts = re.findall(r"starts at step (\d+), finished=(\w+)", job.output)
    assert starts == [
        ("0", "False"),
        ("0", "False"),
        ("8", "True"),
        ("1", "False"),
        ("8", "True"),
        ("6", "False"),
        *[("8", "True")] * 2 * len(slurm.extra_starts()),
    ]


def test_a_job_whose_arguments_change_goes_on(slurm):
    job = submit(slurm, send("USR2", 3), nodes=1, line='srun python "$@" "$(date +%N)"')
    assert (job.wait(), job.restarts) == ("COMPLETED", 1)
    assert "resumed at step 3" in job.output


def test_no_requeue_and_salloc_exit_75_and_say_why(slurm):
    warn = send("USR2", 3)
    job = submit(slurm, warn, nodes=1, sbatch=["--no-requeue"])
    command = f'srun {sys.executable} "$@" 2>&1; echo "exit $?"'
    output = slurm.run("salloc", "sh", "-c", command, "sh", TRAIN, encode(warn), env=warm_tasks())
    assert "only batch jobs can be requeued. To resume, run it again with PREEMPT_DIR=" in output
    assert "exit 75" in output and re.search(r"preempt-runs/train-\d{8}-", output)
    assert (job.wait(), job.exit_code, slurm.requeues()) == ("FAILED", 75, [])
    assert "--no-requeue" in job.output


def test_a_failure_is_never_requeued_but_a_lost_rank_0_is(slurm):
    lost = at(7, awaits_save(6), signals("KILL"), rank=0)
    job = submit(
        slurm, lost, at(9, raises(ZeroDivisionError), rank=1, attempt=1), options={"save_every_steps": 3}
    )
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("FAILED", 1, 1), job.output
    assert endings(slurm, "outcome", "comes_back") == [("lost", True), ("failed", False)]
    assert "lost a rank; requeued" in job.output and resumes(slurm) == [0, 6]


@pytest.mark.slurm(grace_s=8)
@pytest.mark.parametrize("place", [3, "saving"])
def test_a_stuck_job_is_requeued_before_its_grace_ends(slurm, place):
    """In this partition Slurm itself would cancel it."""
    stuck = at(place, hang if place == 3 else awaits(internals.has_requeued_early))
    job = holding(slurm, stuck, nodes=1, sbatch=["--partition=cancel"])
    job.preempt()
    finishes_exactly(slurm, job, size=1)
    assert len(slurm.requeues()) == 1
    assert resumes(slurm) == [0, 3 if place == "saving" else 0]


def test_requeue_from_a_users_own_handler_on_every_task(slurm):
    def task():
        def handler(*_):
            with open(f"saved-{os.environ['SLURM_PROCID']}", "w") as mine:
                wait_for(lambda: len(list(Path().glob("saved-*"))) == 4, "the other tasks")
                print(preempt.requeue(), preempt.requeue(), file=mine)
            sys.exit(75)

        signal.signal(signal.SIGTERM, lambda *_: None)  # Another task's requeue may be quicker.
        signal.signal(signal.SIGUSR1, handler)
        say("ready")
        time.sleep(0 if internals.restarts() else 99)

    job = slurm.sbatch(f'{HEAD}srun python "$@"\n', *calling(task), options=["--nodes=4"])
    job.wait_for_output("ready", count=4)
    job.signal("USR1")
    assert (job.wait(), job.restarts, len(slurm.requeues())) == ("COMPLETED", 1, 1), job.output
    assert [path.read_text() for path in slurm.folder.glob("saved-*")] == ["True True\n"] * 4


@pytest.mark.parametrize(
    ("line", "batch", "nodes"),
    [
        ('exec preempt run -- python "$@"', True, 1),
        pytest.param(
            """exec preempt run -- srun sh -c 'python "$@"; echo' sh "$@" """, True, 2, marks=pytest.mark.soak
        ),
        ("""exec preempt run -- srun sh -c 'python "$@"; echo' sh "$@" """, False, 2),
    ],
    ids=["no srun", "before srun, B:", "before srun"],
)
@pytest.mark.soak_cases("before srun")
def test_preempt_run_carries_the_warning(slurm, line, batch, nodes):
    job = holding(slurm, line=line, nodes=nodes)
    job.signal("USR2", batch=batch)
    finishes_exactly(slurm, job, size=nodes)
    assert len(slurm.requeues()) == 1 and resumes(slurm) == [0, 3]


def test_preempt_run_requeues_a_job_that_is_preempted_while_it_imports(slurm):
    def before(me):
        if not internals.restarts():
            say("importing")
            hang(me)

    job = submit(
        slurm, line='srun preempt run -- python "$@"', nodes=1, before=before, sbatch=["--partition=cancel"]
    )
    job.wait_for_output("importing")
    job.preempt()
    finishes_exactly(slurm, job, size=1)


@pytest.mark.soak
def test_requeue_inside_a_container_is_carried_out_by_preempt_run(slurm):
    own = at(3, lambda _: sys.exit(75 if preempt.requeue() else 1))
    line = f'srun preempt run -- env PATH= {sys.executable} "$@"'
    job = submit(slurm, own, nodes=1, line=line, options={"mode": "hands_off"})
    finishes_exactly(slurm, job, size=1)
