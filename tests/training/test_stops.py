"""Stops with no scheduler: real ranks, real signals."""

import json
import os
import signal
import sys
import threading

import psutil
import pytest
import torch.distributed as dist

from tests.support import events, internals
from tests.support.events import awaits, awaits_save, hold, raises, say, signals
from tests.support.jobs import at, results, send, stops, undisturbed
from tests.support.processes import wait_for


def destroy_the_group(_me):
    dist.destroy_process_group()


@pytest.mark.parametrize("sync", ["notify", "broadcast"])
@pytest.mark.parametrize(
    ("size", "rank", "step"), [(1, 0, 3), (2, 1, 4), (2, 0, 6), pytest.param(4, 2, 7, marks=pytest.mark.slow)]
)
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
        (signals("TERM", "TERM"), {}, 143, "terminated"),
        (signals("INT"), {}, 130, "interrupted"),
        (signals("INT", "USR2"), {}, 130, "interrupted"),
        (signals("TERM", "USR2"), {}, 75, "warning"),
        (signals("USR1"), {"signal": "usr1"}, 75, "warning"),
        (signals("TERM"), {"signal": "TERM"}, 75, "warning"),
        (signals("HUP"), {"signal": "HUP"}, 75, "warning"),
        (signals("USR2"), {"requeue": False}, 75, "warning"),
        (signals("USR2"), {"max_requeues": 0}, 1, "warning"),
        (lambda me: me.guard.request_stop("enough"), {}, 75, "requested"),
        (lambda me: me.guard.request_stop(requeue=False), {}, 143, "requested"),
        (lambda me: me.guard.request_stop(), {"mode": "hands_off"}, 75, "requested"),
    ],
)
def test_each_cause_has_its_exit_code(job, do, options, code, cause):
    output = job.run(at(3, do, rank=1), codes=[code, code], options=options)
    assert [each for _, each in stops(output)] == [cause, cause]
    assert job.checkpoints() == [f"step-{stops(output)[0][0]}"]
    assert job.events("end", "cause", "code") == [(cause, code)]


def test_a_signal_gets_through_while_the_rank_sits_in_a_collective(job):
    """Rank 1 waits inside Gloo for rank 0, which goes on only once it has heard of rank 1's signal."""
    later = at(3, lambda _: threading.Timer(0.2, events.send, ["USR2"]).start(), rank=1)
    output = job.run(later, at(3, hold, rank=0), codes=[75, 75])
    assert stops(output) == [(3, "warning")] * 2


def test_a_signal_before_the_group_is_up_is_kept(job):
    output = job.run(send("USR2", "opened", rank=1, attempt=None), codes=[75, 75], enter_first=True)
    assert stops(output) == [(1, "warning")] * 2
    job.finishes_exactly()


def test_a_stop_in_validation_is_taken_between_the_epochs(job):
    output = job.run(send("USR2", "validation", rank=1), at("validation", hold, rank=0), codes=[75, 75])
    assert stops(output) == [(4, "warning")] * 2
    job.finishes_exactly()


def test_training_that_finishes_ignores_a_pending_notice(job):
    job.run(send("USR2", "end"), send("TERM", "saving"), codes=[0, 0])
    assert results(job.sandbox.folder) == undisturbed(2)
    assert job.checkpoints() == ["step-12"]
    assert (job.dir / "finished.json").exists()


def test_the_other_usr_signal_saves_and_goes_on(job):
    job.run(send("USR1", 3, rank=1), codes=[0, 0])
    assert job.events("save", "kind") == ["asked", "final"]
    assert results(job.sandbox.folder) == undisturbed(2)


def test_a_stop_during_a_save_needs_no_second_save(job):
    output = job.run(send("USR1", 2, rank=1), at("saving", signals("USR2"), hold, rank=1), codes=[75, 75])
    assert job.steps("save") == [stops(output)[0][0]]
    job.finishes_exactly()


@pytest.mark.parametrize("sync", ["notify", "broadcast"])
def test_periodic_saves_outlive_a_kill(job, sync):
    options = {"save_every_steps": 2, "sync": sync}
    ranks = job.start(at(7, awaits_save(6), signals("STOP")), options=options)
    # Frozen first, or the one that is killed later might see the other go.
    wait_for(lambda: all(psutil.Process(rank.pid).status() == "stopped" for rank in ranks), "both to freeze")
    for rank in ranks:
        rank.signal(signal.SIGKILL)
    assert ranks.wait() == [-9, -9]
    job.finishes_exactly(options=options, resumes_at=6)
    assert len(job.checkpoints()) == 2
    assert job.events("died", "attempt") == [0]


def test_saves_by_the_clock_repeat(job):
    wait = awaits(internals.next_step_is_checked)
    job.run(at(2, wait), at(6, wait), codes=[0, 0], options={"save_every_s": 0.2})
    assert job.events("save", "kind").count("periodic") >= 2
    assert results(job.sandbox.folder) == undisturbed(2)


def test_a_file_store_serves_too(job):
    output = job.run(send("USR2", 3, rank=1), codes=[75, 75], init=f"file://{job.sandbox.folder}/store")
    assert "no usable store" not in output
    job.finishes_exactly()


def test_a_group_with_no_usable_store_falls_back_on_broadcasts(job):
    output = job.run(
        send("USR2", 3, rank=1),
        codes=[75, 75],
        before=lambda _: internals.pretend_the_group_has_no_store(),
        options={"save_every_steps": 2},
    )
    assert "no usable store" in output
    job.finishes_exactly()


def test_workers_outlive_a_signal_to_the_whole_tree(job):
    loader = {"num_workers": 2}
    job.run(at(2, lambda _: os.killpg(0, signal.SIGTERM)), codes=[143, 143], loader=loader)
    job.finishes_exactly(loader=loader)


def test_the_final_save_needs_no_process_group(job):
    def drop_the_hook(me):
        me.guard._hooks.before_commit.clear()

    job.run(at("end", drop_the_hook, destroy_the_group), codes=[0, 0], env=internals.restart_env("job"))
    assert job.checkpoints() == ["step-12"]
    output = job.finishes_exactly(env=internals.restart_env("job", 1), resumes_at=12)
    assert output.count("finished=True") == 2


def test_hooks_are_not_run_without_the_process_group_and_the_next_start_trains_again(job):
    output = job.run(at("end", destroy_the_group), codes=[0, 0], env=internals.restart_env("job"))
    assert output.count("Call guard.finish() before destroy_process_group()") == 1
    job.finishes_exactly(env=internals.restart_env("job", 1), resumes_at=0)


def test_a_final_save_that_fails_on_one_rank_lets_all_go_on_and_the_next_start_trains_again(job):
    full_disk = at("saving", events.raises(OSError(28, "full")), rank=1, when=lambda me: me.guard.steps == 12)
    options = {"save_every_steps": 5}
    output = job.run(full_disk, codes=[0, 0], options=options, env=internals.restart_env("job"))
    assert output.count("has no final checkpoint") == 1
    assert results(job.sandbox.folder) == undisturbed(2)
    job.finishes_exactly(env=internals.restart_env("job", 1), resumes_at=10)


def test_a_teardown_that_destroys_the_group_does_not_spoil_a_stop(job):
    job.run(send("USR2", 3), at("teardown", destroy_the_group), codes=[75, 75])
    assert job.events("end", "code") == [75]


def die_by_the_signal(_me):
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    events.send("USR2")


@pytest.mark.parametrize(
    "ending",
    [lambda _: sys.exit(0), lambda _: os._exit(0), raises(ZeroDivisionError), die_by_the_signal],
    ids=["sys.exit", "os._exit", "raises", "default action"],
)
def test_a_displaced_handler_runs_after_the_commit_and_cannot_change_the_exit(job, ending):
    def install(me):
        def mine(_signum, _frame):
            say(f"mine sees {os.listdir(me.guard.dir)}")
            ending(me)

        signal.signal(signal.SIGUSR2, mine)

    output = job.run(send("USR2", 3), codes=[75], before=install)
    assert output.count("mine sees") == 1
    assert "'step-3'" in output


def test_a_stolen_signal_is_taken_back_with_one_warning(job):
    def steal(me):
        signal.signal(signal.SIGUSR2, lambda *_: say("thief ran"))
        wait_for(lambda: internals.next_step_is_checked(me.guard), "the guard to notice", 1)

    output = job.run(at(2, steal), at(4, steal), send("USR2", 6), codes=[75])
    assert output.count("replaced the handler of SIGUSR2") == 1
    assert output.index("saved step 6") < output.index("thief ran")


def test_two_live_jobs_on_one_folder_are_refused(job):
    first = job.start(at(3, hold), size=1)
    first[0].wait_for_output("holding")
    output = job.run(codes=[1, 1])
    assert output.count(f"is in use by a live run (pid {first[0].pid}") >= 2
    first[0].signal(9)
    first.wait()
    job.finishes_exactly(1)


@pytest.mark.slow
@pytest.mark.parametrize("unrecorded", [0, 1])
def test_a_save_that_the_record_has_missed_counts_as_progress(job, unrecorded):
    """As when a background save is committed while its attempt dies."""
    for attempt in range(3):
        if attempt != unrecorded:
            job.run(send("KILL", 3 if attempt > unrecorded else 1, rank=1, attempt=None), codes=[75, -9])
            continue
        job.run(send("USR2", 2, attempt=None), codes=[75, 75])
        path = job.dir / "record.jsonl"
        kept = [each for each in map(json.loads, path.read_text().splitlines()) if each["event"] != "save"]
        path.write_text("".join(json.dumps({**each, "progressed": False}) + "\n" for each in kept))


@pytest.mark.slow
def test_three_attempts_with_no_new_step_end_the_cycle(job):
    crash = send("KILL", 1, rank=1, attempt=None)
    job.run(crash, codes=[75, -9])
    job.run(crash, codes=[75, -9])
    assert "3 attempts in a row have saved no new step" in job.run(crash, codes=[1, -9])


def test_a_new_job_with_more_epochs_goes_on(job):
    job.run(codes=[0, 0], epochs=2)
    assert "finished=False" in job.finishes_exactly(resumes_at=8)


def test_ranks_with_different_options_are_refused(job):
    output = job.run(codes=[1, 1], before=lambda me: me.spec["options"].update(save_every_steps=2 + me.rank))
    assert "save_every_steps=3 on rank 1, but 2 on rank 0" in output


def test_idle_steps_send_nothing_and_the_verdict_is_a_broadcast(job):
    def count(me):
        me.guard.step()
        assert internals.take_idle_steps(me.guard, 10_000) == 0
        internals.on_broadcast_of_a_notice(lambda what: say(f"broadcast of {what}"))
        dist.barrier()

    output = job.run(at(2, count), send("USR2", 10_004, rank=1), codes=[75, 75])
    assert output.count("broadcast of SIGUSR2") == 2


def test_a_stop_during_a_background_save_commits_the_newest_step(job):
    def stall(me):
        internals.before_each_commit(lambda: wait_for(lambda: internals.stop_was_agreed(me.guard)))

    job.run(at(1, stall), send("USR2", 7), codes=[75, 75], options={"save_every_steps": 5})
    assert job.events("save", "kind", "step") == [("periodic", 5), ("stop", 7)]
    job.finishes_exactly(resumes_at=7)
