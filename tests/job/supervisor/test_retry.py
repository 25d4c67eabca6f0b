"""`preempt run --retry`, and the nodes that a requeued job avoids."""

import os

import psutil
import pytest

from tests.job.slurm.batch import WARM_SUPERVISED, finishes_exactly, resumes, submit
from tests.support import internals
from tests.support.events import awaits_save, encode, hold, raises, signals
from tests.support.jobs import TRAIN, at, recorded, results, send, undisturbed
from tests.support.processes import wait_for, warm_tasks

RETRYING = """srun preempt run --retry 2 -- sh -c 'SLURM_TASK_PID=$$ exec python "$@"' sh "$@" """
EVERY_2 = {"save_every_steps": 2}
ECC = RuntimeError("CUDA error: uncorrectable ECC error encountered")


def killed(step, **where):
    return at(step, awaits_save(step - 1), signals("KILL"), **where)


def retrying(slurm, *events, env=None, **how):
    return submit(slurm, *events, line=RETRYING, env={**warm_tasks(), **(env or {})}, **how)


def excluded_nodes(slurm, job):
    return slurm.run("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%x").strip()


def run_here(sandbox, *events, launcher=("python",)):
    spec = encode(*events, options=EVERY_2)
    process = sandbox.start("preempt", "run", "--retry=1", "--", *launcher, TRAIN, spec)
    return process.wait(180), process.output


@pytest.mark.soak
def test_torchrun_is_started_again_with_no_scheduler(sandbox):
    launcher = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    code, output = run_here(sandbox, killed(5, rank=1), launcher=launcher)
    assert (code, recorded(sandbox.folder, "resume", "step")) == (0, [0, 4]), output
    assert results(sandbox.folder) == undisturbed(2)


def test_a_bug_is_not_retried(sandbox):
    code, output = run_here(sandbox, at(3, raises(KeyError("x"))))
    assert (code, recorded(sandbox.folder, "resume", "step")) == (1, [0]), output


def test_a_bad_count_is_refused(sandbox):
    process = sandbox.start("preempt", "run", "--retry=-1", "--", "true")
    assert process.wait() == 2 and "--retry -1" in process.output


@pytest.mark.soak
def test_a_killed_and_a_frozen_rank_cost_no_trip_through_the_queue(slurm):
    frozen = at(9, awaits_save(8), signals("STOP"), rank=1, attempt=1)
    env = internals.waits_env(retry_exit_s=0.5)
    line = 'preempt run --retry 2 -- srun python "$@"'
    job = submit(
        slurm, killed(5, rank=0), frozen, line=line, env=env, options={**EVERY_2, "peer_timeout_s": 8}
    )
    finishes_exactly(slurm, job, restarts=0)
    assert (resumes(slurm), slurm.requeues()) == ([0, 4, 8], [])


def test_a_fault_that_repeats_is_requeued_to_other_nodes(slurm):
    kills = [at(1, signals("KILL"), rank=1, attempt=attempt) for attempt in (0, 1)]
    job = retrying(slurm, *kills, sbatch=["--exclude=n3"])
    finishes_exactly(slurm, job, restarts=1)
    assert recorded(slurm.folder, "start", "nodes", "restart")[:3] == [
        ("n[1-2]", 0),
        ("n[1-2]", 1),
        ("n[1,4]", 1),
    ], job.output


@pytest.mark.parametrize(("ranks", "excluded"), [([1], "n2"), ([0, 1], "")])
def test_a_supervisor_that_is_first_to_see_a_rank_die_names_its_node(slurm, ranks, excluded):
    """On separate hosts the survivors need a roll call, which takes longer. Two deaths blame no node."""
    kills = [at(3, signals("KILL"), rank=rank) for rank in ranks]
    elsewhere = {"before": lambda _me: internals.pretend_peers_are_on_other_hosts()}
    job = submit(slurm, *kills, line=WARM_SUPERVISED, **elsewhere)
    finishes_exactly(slurm, job, restarts=1)
    assert excluded_nodes(slurm, job) == excluded, job.output


@pytest.mark.parametrize("place", ["in the guard", "before it"])
def test_a_wrapped_hardware_error_is_not_retried_on_its_node(slurm, place):
    def fails(me):
        if me.rank == 1 and not internals.restarts():
            raise RuntimeError("the step has failed") from ECC

    events, spec = ([at(3, fails)], {}) if place == "in the guard" else ([], {"before": fails})
    # A warm task has no start-up hook, which tells the supervisor of an error outside a guard.
    line = RETRYING if events else 'srun preempt run --retry 2 -- python "$@"'
    job = submit(slurm, *events, line=line, env=warm_tasks() if events else {}, **spec)
    assert (job.wait(), job.restarts, excluded_nodes(slurm, job)) == ("COMPLETED", 1, "n2"), job.output
    assert "running the command again" not in job.output


@pytest.mark.parametrize("spare_place", ["home", "dir"])
def test_a_retry_needs_no_writable_submit_folder(slurm, spare_place):
    (slurm.folder / "preempt-runs").touch()  # Permissions would not stop root.
    env, options = {"XDG_STATE_HOME": os.devnull, "PREEMPT_DIR": slurm.folder / "run"}, EVERY_2
    if spare_place == "home":
        env, options = {}, {**EVERY_2, "dir": str(slurm.folder / "run")}
    finishes_exactly(slurm, retrying(slurm, killed(5, rank=1), env=env, options=options), restarts=0)


def test_a_retry_belongs_to_its_command(slurm):
    """The folds differ in a variable alone. Each is killed, and the job is then requeued in the last one."""

    def choose_the_fold(me):
        me.spec.update(result=f"fold{os.environ['FOLD']}", stop_early=int(os.environ["FOLD"]))
        me.spec["events"] = {"0": [killed(3)], "1": [], "2": [killed(5), send("USR2", 9, attempt=1)]}[
            os.environ["FOLD"]
        ]

    line = f"set -e; for FOLD in 0 1 2; do export FOLD; {RETRYING}; done"
    job = submit(slurm, line=line, nodes=1, env=warm_tasks(), before=choose_the_fold, options=EVERY_2)
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    for fold in range(3):
        assert results(slurm.folder, f"fold{fold}") == undisturbed(1, stop_early=fold)
    assert len(list(slurm.folder.glob("preempt-runs/*/*/finished.json"))) == 3


def test_two_commands_in_the_script_of_each_task_have_their_own_retries(slurm):
    """The second one's retry has a higher count than the start in which the first one has finished."""

    def choose_the_fold(me):
        fold = int(os.environ["FOLD"])
        me.spec.update(result=f"fold{fold}", stop_early=fold)
        if fold and not internals.restarts():
            os.kill(os.getpid(), 9)

    command = RETRYING.removeprefix("srun ")
    (slurm.folder / "folds.sh").write_text(f"set -e; for FOLD in 0 1; do export FOLD; {command}; done")
    line = 'srun bash folds.sh "$@"'
    job = submit(slurm, line=line, env=warm_tasks(), before=choose_the_fold, options=EVERY_2)
    assert (job.wait(), job.restarts) == ("COMPLETED", 0), job.output
    for fold in range(2):
        assert results(slurm.folder, f"fold{fold}") == undisturbed(2, stop_early=fold)


def test_a_lost_node_is_requeued(slurm):
    def loses_its_node(_me):
        supervisor = psutil.Process(int(os.environ["SUPERVISOR"]))
        supervisor.kill()
        os.kill(os.getpid(), 9)

    line = RETRYING.replace("srun preempt", """srun sh -c 'SUPERVISOR=$$ exec "$@"' sh preempt""")
    env = {**warm_tasks(), **internals.waits_env(retry_meeting_s=1)}
    job = submit(slurm, at(3, loses_its_node, rank=1), line=line, env=env)
    finishes_exactly(slurm, job, restarts=1)
    assert "the tasks on n2 did not come back" in job.output
    assert excluded_nodes(slurm, job) == "n2"


@pytest.mark.parametrize(
    ("sbatch", "options", "nodes", "said"),
    [
        ([], {}, "n2", "will not get n1 again"),
        (["--exclude=n[2-4]"], {}, "n1", "has no other node like n1"),
        (["--nodelist=n1"], {}, "n1", "asks for its nodes by name"),
        ([], {"avoid_failed_nodes": False}, "n1", "requeued"),
    ],
)
@pytest.mark.soak_cases(keep_one_in=2)
def test_a_faulty_node_is_avoided_if_the_job_can_run_without_it(slurm, sbatch, options, nodes, said):
    job = submit(slurm, at(3, raises(ECC)), nodes=1, sbatch=sbatch, options=options)
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert recorded(slurm.folder, "start", "nodes") == ["n1", nodes] and said in job.output


@pytest.mark.parametrize("in_script", [True, False])
def test_a_limit_that_backfill_has_cut_is_restored(slurm, in_script):
    gap = ("starttime=now+630", "duration=600", "nodes=ALL", "users=daemon", "reservation=later")
    slurm.run("scontrol", "create", "reservation", *gap)
    times = ["--time=1:00:00", "--time-min=2"]
    script = f'#SBATCH --open-mode=append {" ".join(times) * in_script}\nsrun python "$@"\n'
    slurm.before_requeue(f"squeue -h -o %l > {slurm.folder}/cut; scontrol delete reservation=later")
    job = slurm.sbatch(
        script, TRAIN, encode(send("USR2", 3)), options=times * (not in_script), env=warm_tasks()
    )
    wait_for(lambda: "requeued (restart 1)" in job.output)  # `wait_for_output` would hurry the next start.
    waiting = slurm.run("squeue", "-h", "-j", job.id, "-o", "%l").strip()
    cut = (slurm.folder / "cut").read_text().strip()  # To `--time-min`, or in newer Slurms to the gap.
    assert cut in ("2:00", "10:00") and waiting == ("1:00:00" if in_script else cut), job.output
    assert ("may keep a shortened time limit" in job.output) != in_script
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output


@pytest.mark.parametrize("minutes", [30, 60])
def test_a_limit_that_is_still_cut_after_a_preemption_is_restored_by_the_next_requeue(slurm, minutes):
    script = '#SBATCH --open-mode=append --time=60 --time-min=2\nsrun python "$@"\n'
    job = slurm.sbatch(script, TRAIN, encode(at(3, hold), send("USR2", 5, attempt=1)), env=warm_tasks())
    job.wait_for_output("holding")
    slurm.run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes}")
    slurm.before_requeue(f'[ "$SLURM_RESTART_COUNT" = 1 ] && scontrol hold {job.id}')
    job.preempt()
    job.wait_for_output("requeued (restart 2)")
    assert slurm.run("squeue", "-h", "-j", job.id, "-o", "%l %Q").split() == ["1:00:00", "0"]
    slurm.run("scontrol", "release", job.id)
    assert job.wait() == "COMPLETED", job.output
    said = [line for line in job.output.splitlines() if "may keep a shortened" in line]
    assert ["after a preemption" in line for line in said] == [True] * (minutes < 60)
