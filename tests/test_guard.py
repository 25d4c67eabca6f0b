"""The guard's contract, in one process."""

import concurrent.futures
import contextlib
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import preempt
from preempt import Guard, Preempted, PreemptError
from preempt._base.scheduler import JobInfo, JobState
from preempt._base.waits import waits
from preempt._job.slurm.job import Allocation
from tests.support import internals
from tests.support.processes import wait_for


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_to(limit, stop_at=None, **options):
    state = {"total": 0}
    with Guard(**{"dir": "run", **options}) as guard:
        guard.resume(state=state)
        while guard.steps < limit:
            state["total"] += guard.steps
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    return guard, state["total"]


def test_what_a_stop_raises_and_what_survives_it(as_new_jobs):
    with pytest.raises(Preempted) as caught:
        count_to(10, stop_at=4)
    stop = pickle.loads(pickle.dumps(caught.value))
    assert (stop.code, stop.step, stop.cause, stop.checkpoint) == (
        75,
        4,
        "requested",
        Path("run/step-4").absolute(),
    )
    assert not isinstance(stop, Exception)
    (second, total), (third, _) = (count_to(10) for _ in "aa")
    assert (total, second.steps, second.restarts, second.finished) == (45, 10, 1, True)
    assert (third.run_id, third.restarts) == (second.run_id, 2)


def test_a_swallowed_stop_is_raised_again():
    with pytest.raises(Preempted), Guard() as guard:
        guard.request_stop()
        for call in (guard.step, guard.step, guard.save, guard.finish):
            with pytest.raises(Preempted) as stop:
                call()
            assert stop.value.step == guard.steps == 1
    assert not guard.finished


def test_should_stop_leaves_the_saving_to_the_user():
    with pytest.raises(Preempted) as stop, Guard(dir="run", save_every_steps=1) as guard:
        assert not guard.should_stop()
        signal.raise_signal(signal.SIGUSR2)
        assert guard.should_stop()
    assert (stop.value.code, stop.value.step, stop.value.checkpoint) == (75, 2, None)
    assert not list(Path("run").glob("step-*"))
    with Guard(dir="run") as guard:
        assert not guard.should_stop() and guard.steps == 3


def test_the_users_own_files_come_back(as_new_jobs):
    with Guard(dir="run") as guard:
        assert guard.resume() is None

        @guard.on_checkpoint
        def mine(folder):
            (folder / "mine.txt").write_text(str(guard.steps))

        guard.step()
    with Guard(dir="run") as guard:
        assert (guard.resume() / "mine.txt").read_text() == "1"
    with pytest.raises(PreemptError, match=r"Call guard.resume\(\) first"), Guard(dir="run") as guard:
        guard.on_checkpoint(mine)
        guard.step()


def test_state_that_was_never_restored_is_never_saved(as_new_jobs):
    count_to(3)
    before = sorted(Path("run").glob("step-*/*"))
    with pytest.raises(PreemptError, match="state"), Guard(dir="run") as guard:
        guard.finish()
    assert sorted(Path("run").glob("step-*/*")) == before


def test_folders_are_new_without_a_job_and_names_keep_trainings_apart():
    first, second = count_to(1, dir=None)[0], count_to(1, dir=None)[0]
    assert first.dir != second.dir and first.dir.parent == Path("preempt-runs").absolute()
    assert count_to(1, name="a")[0].dir == Path("run/a").absolute()


def test_the_folder_and_id_are_known_before_resume():
    with Guard() as guard:
        early = guard.dir, guard.run_id, guard.restarts, guard.finished
        assert guard.dir.is_dir()
        guard.resume()
        assert (guard.dir, guard.run_id, guard.restarts, guard.finished) == early


@pytest.mark.parametrize("marked", [True, False])
def test_a_finished_job_that_is_started_again_does_not_train(monkeypatch, marked):
    internals.pretend_restart(monkeypatch, "job")
    count_to(3, name="model")
    internals.pretend_restart(monkeypatch, "job", 1)
    if not marked:  # Killed between the final save and the mark.
        Path("run/model/finished.json").unlink()
    with pytest.raises(PreemptError, match="has finished"):
        count_to(5, name="model")


def test_the_signals_that_it_owns():
    with Guard() as guard:
        assert preempt.signals.owners() == dict.fromkeys(
            [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2], "preempt"
        )
        with preempt.signals.claim("USR1", lambda *_: None, owner="profiler"):
            signal.raise_signal(signal.SIGUSR1)
            guard.step()
        assert not list(guard.dir.glob("step-*"))
    with Guard(mode="hands_off"):
        assert preempt.signals.owners() == {}
    with (
        preempt.signals.claim("TERM", print, owner="server"),
        pytest.raises(PreemptError, match=r"preempt.*server"),
    ):
        Guard().__enter__()


def test_off_the_main_thread_it_says_what_it_cannot_catch_and_keeps_its_timer(monkeypatch, caplog):
    for name, value in {
        "SLURM_JOB_ID": "1",
        "ENVIRONMENT": "BATCH",
        "SLURM_JOB_END_TIME": "1",
        "PATH": "",
    }.items():
        monkeypatch.setenv(name, value)

    def train():
        with Guard() as guard:
            wait_for(guard.step, "the deadline", 20)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        stop = pool.submit(train).exception(30)
    assert (stop.cause, stop.code) == ("deadline", 75)
    assert "cannot catch SIGUSR2, SIGTERM, SIGINT" in caplog.text
    assert "run: scontrol requeue 1" in caplog.text


def test_misuse_is_named():
    guard = Guard()
    with pytest.raises(PreemptError, match="entered"):
        guard.resume()
    with guard:
        with pytest.raises(PreemptError, match="do not nest"):
            Guard().__enter__()
        with pytest.raises(PreemptError, match="cannot be watched"):
            guard.watch([1])
        with pytest.raises(PreemptError, match="no child"):
            guard.watch(1)
        guard.resume()
        with pytest.raises(PreemptError, match="comes once"):
            guard.resume()
    with pytest.raises(PreemptError, match="after the guard's block"):
        guard.step()


def test_a_group_made_after_resume_is_an_error(job):
    def join_late(_me):
        with Guard() as guard:
            guard.resume()
            dist.init_process_group("gloo")
            guard.step()

    assert "Call init_process_group first" in job.run(codes=[1, 1], before=join_late)


def test_importing_loads_no_framework_and_installs_nothing():
    check = (
        "import sys, threading, preempt; preempt.Config(); preempt.signals.owners;"
        "assert not {'torch', 'numpy', 'omegaconf', 'submitit', 'rich'} & set(sys.modules);"
        "assert threading.active_count() == 1 and preempt.signals.owners() == {}"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


def test_a_cleared_folder_keeps_no_memory_of_how_it_ended():
    count_to(2)
    subprocess.run("rm -r run/*", shell=True, check=True, timeout=60)
    with pytest.raises(Preempted) as stop:
        count_to(9, stop_at=2)
    assert stop.value.code == 75


def test_one_job_that_runs_one_command_twice_has_two_runs(monkeypatch):
    internals.pretend_each_guard_has_a_new_process(monkeypatch)
    starts = []
    while len(starts) < 2:
        internals.pretend_restart(monkeypatch, "job", len(starts))
        starts.append([count_to(limit, dir=None)[0] for limit in (3, 4)])
    (first, second), again = starts
    assert (second.dir.name, second.restarts) == (f"{first.dir.name}-run2", 0)
    assert [guard.dir for guard in again] == [first.dir, second.dir]


def test_a_second_stage_in_one_folder_is_not_taken_for_finished(monkeypatch):
    internals.pretend_restart(monkeypatch, "job")
    count_to(3)
    with pytest.raises(KeyError), Guard(dir="run") as guard:
        guard.resume(state={"total": 0})
        raise KeyError
    internals.pretend_restart(monkeypatch, "job", 1)
    count_to(3)
    assert count_to(9)[1] == 36


def test_a_caught_error_of_the_guards_does_not_finish_the_run():
    with pytest.raises(PreemptError, match="in a row"), Guard(dir="run", save_every_steps=1) as guard:
        guard.on_checkpoint(lambda _: 1 / (guard.steps > 3))
        with contextlib.suppress(Exception):
            while guard.steps < 100:
                guard.step()
    assert not guard.finished


@pytest.mark.parametrize("from_handler", [True, False])
def test_sys_exit_0_finishes_the_run_unless_a_handler_calls_it(from_handler):
    with (
        preempt.signals.claim("USR1", lambda *_: sys.exit(0), owner="user"),
        pytest.raises(SystemExit) as leaving,
        Guard() as guard,
    ):
        guard.step()
        signal.raise_signal(signal.SIGUSR1 if from_handler else signal.SIGUSR2)
        sys.exit(0)
    assert (leaving.value.code, guard.finished) == (0, not from_handler)


def test_a_first_query_that_fails_does_not_cost_the_timer(monkeypatch):
    answers = iter([JobInfo(JobState.UNKNOWN)])
    monkeypatch.setattr(Allocation, "query", lambda *_, **__: next(answers, JobInfo(JobState.RUNNING, 1.0)))
    monkeypatch.setattr(waits, "query_retries_s", (0.2,))
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    monkeypatch.setenv("SLURM_JOB_NAME", "interactive")
    with pytest.raises(Preempted) as stop, Guard(dir="run") as guard:
        wait_for(guard.step, "the deadline", 20)
    assert stop.value.cause == "deadline"


def test_the_timer_is_told_how_long_steps_and_saves_take(monkeypatch):
    seen = internals.spy_on_the_timer(monkeypatch)
    monkeypatch.setattr(Allocation, "query", lambda *_, **__: JobInfo(JobState.RUNNING, time.time() + 999))
    monkeypatch.setenv("SLURM_JOB_ID", "3")
    monkeypatch.setenv("SLURM_JOB_NAME", "interactive")
    with Guard(dir="run") as guard:
        guard.on_checkpoint(lambda _: time.sleep(0.3))
        guard.save()
        wait_for(lambda: time.sleep(0.5) or guard.step() or (seen and min(seen[-1]) >= 0.3), "both", 20)


def test_checkpoints_that_have_gone_stop_a_requeued_job_and_warn_a_new_one(monkeypatch, caplog):
    internals.pretend_restart(monkeypatch, "job-1")
    with pytest.raises(Preempted) as caught:
        count_to(10, stop_at=4)
    shutil.rmtree(caught.value.checkpoint)
    with pytest.raises(PreemptError, match=r"step 4 was saved .* would train from zero"):
        count_to(10)
    internals.pretend_restart(monkeypatch, "job-2")
    assert count_to(10)[1] == 45
    assert "no checkpoint is there now, so training starts from zero" in caplog.text


def test_a_save_before_its_step_warns_once(caplog):
    with Guard(dir="run") as guard:
        for _ in guard.batches(range(2)):
            guard.step()
            guard.save()
        guard.save()
        assert "Call save() after step()" not in caplog.text
        for _ in guard.batches(range(2)):
            guard.save()
            guard.step()
    assert caplog.text.count("Call save() after step()") == 1


def test_an_open_guard_pickles_as_a_new_one_with_its_options(as_new_jobs):
    with Guard(dir="run") as guard:
        guard.step()
        copy = pickle.loads(pickle.dumps(guard))
    with copy:
        assert copy.resume() == Path("run/step-1").absolute()


@pytest.mark.parametrize("leave", [lambda: None, sys.exit], ids=["return", "exit"])
def test_a_script_that_leaves_before_it_trains_does_not_finish_the_run(as_new_jobs, leave):
    def print_help():
        with contextlib.suppress(SystemExit), Guard(dir="run"):
            leave()

    print_help()
    assert list(Path().glob("run/step-*")) == []
    with pytest.raises(Preempted):
        count_to(5, stop_at=2)
    print_help()
    assert count_to(5)[1] == 10
