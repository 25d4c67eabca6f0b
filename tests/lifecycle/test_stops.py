"""Stops with no scheduler: real ranks, real signals."""

import signal

import psutil
import pytest

from tests.support.jobs import at, results, send, stops, undisturbed
from tests.support.processes import wait_for


@pytest.mark.parametrize("sync", ["notify", "broadcast"])
@pytest.mark.parametrize(("size", "rank", "step"), [(1, 0, 3), (2, 1, 4), (2, 0, 6), (4, 2, 7)])
def test_a_signal_on_one_rank_costs_nothing(job, sync, size, rank, step):
    output = job.run(send("USR2", step, rank=rank), codes=[75] * size, options={"sync": sync})
    assert stops(output) in ([(step, "warning")] * size, [(step + 1, "warning")] * size)
    assert output.count("preempt: saved step") == 1
    assert "Traceback" not in output and "[W" not in output
    assert f"PREEMPT_DIR={job.dir}" in output
    job.finishes_exactly(size, options={"sync": sync})


@pytest.mark.parametrize(
    ("do", "options", "code", "cause"),
    [
        ("send('TERM'); send('TERM')", {}, 143, "terminated"),
        ("send('INT')", {}, 130, "interrupted"),
        ("send('INT'); send('USR2')", {}, 130, "interrupted"),
        ("send('TERM'); send('USR2')", {}, 75, "warning"),
        ("send('USR1')", {"signal": "usr1"}, 75, "warning"),
        ("send('TERM')", {"signal": "TERM"}, 75, "warning"),
        ("send('HUP')", {"signal": "HUP"}, 75, "warning"),
        ("send('USR2')", {"requeue": False}, 75, "warning"),
        ("send('USR2')", {"max_requeues": 0}, 1, "warning"),
        ("guard.request_stop('enough')", {}, 75, "requested"),
        ("guard.request_stop(requeue=False)", {}, 143, "requested"),
        ("guard.request_stop()", {"mode": "hands_off"}, 75, "requested"),
    ],
)
def test_each_cause_has_its_exit_code(job, do, options, code, cause):
    output = job.run(at(3, do, rank=1), codes=[code, code], options=options)
    assert [each for _, each in stops(output)] == [cause, cause]
    assert job.checkpoints() == [f"step-{stops(output)[0][0]}"]


def test_a_signal_gets_through_while_the_rank_sits_in_a_collective(job):
    """Rank 1 waits inside Gloo for rank 0, which goes on only once it has heard of rank 1's signal."""
    timer = "import threading; threading.Timer(0.2, send, ['USR2']).start()"
    output = job.run(at(3, timer, rank=1), at(3, "hold()", rank=0), codes=[75, 75])
    assert stops(output) == [(3, "warning")] * 2


def test_a_signal_before_the_group_is_up_is_kept(job):
    before = "real = join\ndef join():\n    rank and send('USR2')\n    real()"
    assert stops(job.run(codes=[75, 75], enter_first=True, before=before)) == [(1, "warning")] * 2
    job.finishes_exactly()


def test_a_stop_in_validation_is_taken_between_the_epochs(job):
    output = job.run(at("validation", "send('USR2') if rank else hold()"), codes=[75, 75])
    assert stops(output) == [(4, "warning")] * 2
    job.finishes_exactly()


def test_training_that_finishes_ignores_a_pending_notice(job):
    job.run(send("USR2", "end"), send("TERM", "saving"), codes=[0, 0])
    assert results(job.sandbox.folder) == undisturbed(2)
    assert job.checkpoints() == ["step-12"]
    assert (job.dir / "finished.json").exists()


def test_the_other_usr_signal_saves_and_goes_on(job):
    job.run(send("USR1", 3, rank=1), codes=[0, 0])
    assert [save["kind"] for save in job.events("save")] == ["asked", "final"]
    assert results(job.sandbox.folder) == undisturbed(2)


def test_a_stop_during_a_save_needs_no_second_save(job):
    output = job.run(send("USR1", 2, rank=1), at("saving", "send('USR2'); hold()", rank=1), codes=[75, 75])
    assert [save["step"] for save in job.events("save")] == [stops(output)[0][0]]
    job.finishes_exactly()


@pytest.mark.parametrize("sync", ["notify", "broadcast"])
def test_periodic_saves_outlive_a_kill(job, sync):
    options = {"save_every_steps": 2, "sync": sync}
    ranks = job.start(at(7, "until((guard.dir / 'step-6').exists); send('STOP')"), options=options)
    # Frozen first, or the one that is killed later might see the other go.
    wait_for(lambda: all(psutil.Process(rank.pid).status() == "stopped" for rank in ranks), "both to freeze")
    for rank in ranks:
        rank.signal(signal.SIGKILL)
    assert ranks.wait() == [-9, -9]
    assert "starts at step 6" in job.finishes_exactly(options=options)
    assert len(job.checkpoints()) == 2
    assert [event["attempt"] for event in job.events("died")] == [0]


def test_saves_by_the_clock_repeat(job):
    wait = "until(lambda: guard._gate.limit == 0)"
    job.run(at(2, wait), at(6, wait), codes=[0, 0], options={"save_every_s": 0.2})
    assert [save["kind"] for save in job.events("save")].count("periodic") >= 2
    assert results(job.sandbox.folder) == undisturbed(2)


def test_a_file_store_serves_too(job):
    output = job.run(send("USR2", 3, rank=1), codes=[75, 75], init=f"file://{job.sandbox.folder}/store")
    assert "no usable store" not in output
    job.finishes_exactly()


def test_a_group_with_no_usable_store_falls_back_on_broadcasts(job):
    before = "import preempt.sync.store; preempt.sync.store.of_group = lambda: None"
    output = job.run(send("USR2", 3, rank=1), codes=[75, 75], before=before, options={"save_every_steps": 2})
    assert "no usable store" in output
    job.finishes_exactly()


def test_workers_outlive_a_signal_to_the_whole_tree(job):
    loader = {"num_workers": 2}
    job.run(at(2, "os.killpg(0, signal.SIGTERM)"), codes=[143, 143], loader=loader)
    job.finishes_exactly(loader=loader)


def test_a_destroyed_group_leaves_only_the_mark(job):
    output = job.run(at("end", "dist.destroy_process_group()"), codes=[0, 0], options={"save_every_steps": 5})
    assert output.count("marked finished but not saved") == 1
    assert job.checkpoints() == ["step-10", "step-5"]
    assert (job.dir / "finished.json").exists()


def test_a_teardown_that_destroys_the_group_does_not_spoil_a_stop(job):
    job.run(send("USR2", 3), at("teardown", "dist.destroy_process_group()"), codes=[75, 75])
    assert job.events("end")[0]["code"] == 75


@pytest.mark.parametrize(
    "ending", ["sys.exit(0)", "os._exit(0)", "1 / 0", "signal.signal(number, signal.SIG_DFL); send('USR2')"]
)
def test_a_displaced_handler_runs_after_the_commit_and_cannot_change_the_exit(job, ending):
    before = (
        f"def mine(number, frame):\n    say(f'mine sees {{os.listdir(guard.dir)}}')\n    {ending}\n"
        "signal.signal(signal.SIGUSR2, mine)"
    )
    output = job.run(send("USR2", 3), codes=[75], before=before)
    assert output.count("mine sees") == 1
    assert "'step-3'" in output


def test_a_stolen_signal_is_taken_back_with_one_warning(job):
    steal = (
        "signal.signal(signal.SIGUSR2, lambda *_: say('thief ran')); until(lambda: guard._gate.limit == 0, 1)"
    )
    output = job.run(at(2, steal), at(4, steal), send("USR2", 6), codes=[75])
    assert output.count("replaced the handler of SIGUSR2") == 1
    assert output.index("saved step 6") < output.index("thief ran")


def test_two_live_jobs_on_one_folder_are_refused(job):
    first = job.start(at(3, "hold()"), size=1)
    first[0].wait_for_output("holding")
    output = job.run(codes=[1, 1])
    assert output.count(f"is in use by a live run (pid {first[0].pid}") == 2
    first[0].signal(9)
    first.wait()
    job.finishes_exactly(1)


def test_three_attempts_with_no_new_step_end_the_cycle(job):
    crash = at(1, "send('KILL')", rank=1, attempt=None)
    job.run(crash, codes=[75, -9])
    job.run(crash, codes=[75, -9])
    assert "3 attempts in a row have saved no new step" in job.run(crash, codes=[1, -9])


def test_a_new_job_with_more_epochs_goes_on(job):
    job.run(codes=[0, 0], epochs=2)
    assert "starts at step 8, finished=False" in job.finishes_exactly()


def test_ranks_with_different_options_are_refused(job):
    output = job.run(codes=[1, 1], before="spec['options']['save_every_steps'] = 2 + rank")
    assert "save_every_steps=3 on rank 1, but 2 on rank 0" in output


def test_idle_steps_send_nothing_and_the_verdict_is_a_broadcast(job):
    count = """
from preempt.sync import group, stuck
guard.step()
life, real = guard._life, guard._life.stepped
issued, life.stepped = stuck.collectives_issued(), None
[guard.step() for _ in range(10_000)]
assert stuck.collectives_issued() == issued
life.stepped, broadcast = real, group.broadcast
group.broadcast = lambda value: say(f"broadcast of {value['what']}") or broadcast(value)
dist.barrier()
"""
    output = job.run(at(2, count), send("USR2", 10_004, rank=1), codes=[75, 75])
    assert output.count("broadcast of SIGUSR2") == 2


def test_a_stop_during_a_background_save_commits_the_newest_step(job):
    stall = """
from preempt.checkpoint.manager import CheckpointManager
commit = CheckpointManager._commit
CheckpointManager._commit = lambda *args: until(lambda: guard._life.stop) or commit(*args)
"""
    job.run(at(1, stall), at(7, "send('USR2')"), codes=[75, 75], options={"save_every_steps": 5})
    assert [(save["kind"], save["step"]) for save in job.events("save")] == [("periodic", 5), ("stop", 7)]
    assert "starts at step 7" in job.finishes_exactly()
