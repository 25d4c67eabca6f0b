"""Ranks that raise, die, freeze, hang or lose count, and children that die."""

import atexit
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from preempt._torch.versions import records_gloo_collectives
from tests.support import internals
from tests.support.events import (
    awaits,
    awaits_file,
    awaits_save,
    hang,
    hang_in_native_code,
    raises,
    say,
    says,
    signals,
    sleeps,
    touches,
)
from tests.support.jobs import at, results, send, undisturbed
from tests.support.processes import wait_for

QUICK = {"peer_timeout_s": 5}


@pytest.mark.parametrize("sync", ["notify", pytest.param("broadcast", marks=pytest.mark.slow)])
@pytest.mark.parametrize("failing", [0, 2])
def test_a_rank_that_raises_is_the_only_traceback(job, failing, sync):
    ranks = job.start(at(3, raises(ValueError("bad batch")), rank=failing), size=3, options={"sync": sync})
    assert ranks.wait() == [1, 1, 1], ranks.output
    assert ranks.output.count("Traceback") == ranks[failing].output.count("Traceback") == 1
    for rank in {0, 1, 2} - {failing}:
        assert re.search(rf"rank {failing} \(.+\) failed: ValueError: bad batch", ranks[rank].output)
        assert "tears down" in ranks[rank].output
    assert job.checkpoints() == [] and "c10d" not in ranks.output
    assert job.events("end", "outcome", "code") == [("failed", 1)]


@pytest.mark.parametrize("others", [hang_in_native_code, hang], ids=["native", "python"])
def test_the_others_leave_even_from_where_they_are_stuck(job, others):
    ranks = job.start(at(3, raises(ZeroDivisionError), rank=1), at(3, others, rank=0))
    assert ranks.wait() == [1, 1], ranks.output
    assert "failed: ZeroDivisionError" in ranks[0].output
    assert ("tears down" in ranks[0].output) == (others is hang)


def test_a_teardown_that_a_broken_collective_began_is_not_cut_short(job):
    """A second after a failure, a rank that has not left is interrupted. This one is on its way out."""

    def note_interruptions(_me):
        kill = signal.pthread_kill
        signal.pthread_kill = lambda *args: (kill(*args), Path("told").touch())

    def tear_down_slowly(_me):
        if sys.exc_info()[0] is RuntimeError:
            wait_for(Path("told").exists)
        say("done")

    fail = at(3, lambda _: atexit.register(os._exit, 1), raises(ZeroDivisionError), rank=1)
    ranks = job.start(fail, at(3, rank=0), at("teardown", tear_down_slowly), before=note_interruptions)
    assert ranks.wait() == [1, 1], ranks.output
    assert "done" in ranks[0].output.splitlines() and "Traceback" not in ranks[0].output


def test_ranks_that_all_raise_keep_their_own_errors(job):
    assert job.run(at(3, lambda me: {}[me.rank]), codes=[1, 1]).count("Traceback") == 2


def test_the_sigterm_after_a_failure_is_no_preemption(job):
    job.run(
        at(3, raises(ZeroDivisionError), rank=1),
        at(3, awaits(internals.failure_is_known), signals("TERM"), rank=0),
        codes=[1, 1],
    )
    assert job.checkpoints() == []


def test_a_failure_after_a_warning_still_comes_back(job):
    output = job.run(at(3, signals("USR2"), raises(OSError("disk gone")), rank=1), codes=[75, 75])
    assert "Traceback" in output and "OSError: disk gone" in output
    assert job.checkpoints() == []


def test_a_failed_save_after_a_warning_still_comes_back(job):
    events = send("USR2", 3, rank=1), at("saving", raises(OSError("quota")), rank=1)
    assert "quota" in job.run(*events, codes=[75, 75])
    assert job.checkpoints() == []


def test_the_third_failed_periodic_save_in_a_row_is_an_error(job):
    full = at("saving", raises(OSError("quota")), when=lambda me: me.guard.steps >= 4)
    output = job.run(full, codes=[1, 1], options={"save_every_steps": 2})
    assert output.count("a periodic save failed") == 2
    assert "3 periodic saves in a row have failed" in output
    assert job.checkpoints() == ["step-2"]


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize(
    "others", [(), pytest.param((hang_in_native_code,), marks=pytest.mark.slow)], ids=["gloo", "stuck"]
)
def test_a_killed_rank_is_named_and_the_job_comes_back(job, lost, others):
    events = [at(7, awaits_save(6), signals("KILL"), rank=lost), at(7, *others, rank=2)]
    ranks = job.start(*events, size=3, options={"save_every_steps": 3})
    assert ranks.wait() == [-9 if rank == lost else 75 for rank in range(3)], ranks.output
    assert re.search(rf"rank {lost} \(.+\) vanished", ranks[2].output)
    assert "Traceback" not in ranks.output
    assert job.events("end", "outcome") == ["lost"]
    job.finishes_exactly(3, resumes_at=6)


@pytest.mark.slow
def test_a_rank_killed_on_another_host_is_found_by_roll_call(job):
    output = job.run(
        send("KILL", 3, rank=1),
        codes=[75, -9, 75],
        before=lambda _: internals.pretend_peers_are_on_other_hosts(),
    )
    assert len(re.findall(r"rank 1 \(.+\) vanished", output)) == 2


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.slow
def test_a_frozen_rank_is_named(job, frozen):
    ranks = job.start(send("STOP", 3, rank=frozen), size=3, options=QUICK)
    for rank in {0, 1, 2} - {frozen}:
        assert ranks[rank].wait() == 75
        assert re.search(rf"rank {frozen} \(.+\) has fallen silent", ranks[rank].output), ranks.output
    ranks[frozen].signal(signal.SIGKILL)


@pytest.mark.parametrize(
    "events",
    [
        [at("entered", lambda me: me.spec.update(epochs=1), rank=1)],
        [at(2, lambda me: internals.count_a_step_twice(me.guard), rank=1), send("USR2", 5, rank=0)],
        [at("validation", lambda me: me.guard.save(), rank=1)],
    ],
    ids=["leaves early", "counts twice", "saves alone"],
)
@pytest.mark.slow
def test_ranks_out_of_step_are_named(job, events):
    ranks = job.start(*events, options=QUICK)
    assert 0 not in ranks.wait(), ranks.output
    assert all(re.search(r"out of step: rank \d \(.+\) (waits|is) at", rank.output) for rank in ranks), (
        ranks.output
    )


@pytest.mark.parametrize(
    ("size", "collective"),
    [(2, lambda _: dist.barrier()), (3, lambda _: dist.all_gather_object([0] * 3, 0))],
    ids=["barrier", "all_gather"],
)
@pytest.mark.slow
@pytest.mark.skipif(not records_gloo_collectives(), reason="this torch waits for the group's timeout")
def test_a_rank_that_validates_while_the_others_train_is_named(job, size, collective):
    ranks = job.start(at(3, collective, rank=1), size=size, options=QUICK)
    assert ranks.wait() == [1] * size, ranks.output
    for rank in ranks:
        assert re.search(r"out of step: .*rank 1 \(\S+\) (waits )?in gloo:(barrier|all_gather) ", rank.output)


def hold_the_gil_for_5_s(_me):
    million_s = timeit.timeit(lambda: sum(range(10**6)), number=1)
    sum(range(10**6 * int(5 / million_s)))


@pytest.mark.parametrize(
    "event",
    [
        at(1, sleeps(5), rank=1),
        at(2, hold_the_gil_for_5_s, rank=1),
        at("saving", sleeps(5), rank=0),
        at("end", sleeps(5), rank=0),
    ],
    ids=["compile", "holding the GIL", "save", "export"],
)
@pytest.mark.slow
def test_a_slow_rank_is_no_failure(job, event):
    job.run(event, codes=[0, 0], options={"peer_timeout_s": 4})


@pytest.mark.slow
def test_a_job_suspended_as_a_whole_is_no_failure(job):
    ranks = job.start(
        at(3, says("ready"), awaits_file("go")), options={"peer_timeout_s": 4, "hang_timeout_s": 4}
    )
    for rank in ranks:
        rank.wait_for_output("ready")
    for rank in ranks:
        rank.signal(signal.SIGSTOP)
    time.sleep(5)  # The suspension itself, which must outlast both timeouts.
    (job.sandbox.folder / "go").touch()
    for rank in ranks:
        rank.signal(signal.SIGCONT)
    assert ranks.wait() == [0, 0], ranks.output
    assert results(job.sandbox.folder) == undisturbed(2)


def test_a_hung_job_dumps_its_stacks_and_names_the_rank(job):
    ranks = job.start(at(3, hang, rank=1), options={"hang_timeout_s": 2})
    assert ranks.wait() == [75, 75], ranks.output
    assert re.search(r"hang_timeout_s=2 after step 2; the others wait for rank 1 \(", ranks[0].output)
    assert "in backward" in ranks[0].output and ", in hang\n" in ranks[1].output


@pytest.mark.parametrize("place", [3, "teardown"])
@pytest.mark.slow
def test_a_warned_job_that_is_stuck_comes_back_at_the_deadline(job, place):
    options = {"lead_s": 2 if place == 3 else 6}  # The save comes first, and must fit on a busy machine.
    output = job.run(
        send("USR2", 3, rank=1), at(place, hang_in_native_code, rank=1), codes=[75, 75], options=options
    )
    assert "in time after step" in output
    assert len(job.checkpoints()) == (place == "teardown")


def child(code):
    return subprocess.Popen(["sh", "-c", code], stdout=subprocess.PIPE)


def forked(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    return process


@pytest.mark.parametrize(
    "waiting", [lambda _: os.read(os.pipe()[0], 1), hang_in_native_code], ids=["pipe", "native"]
)
def test_a_dead_child_fails_the_job_by_name(job, waiting):
    def watch_the_dead(me):
        me.children = child("exit 3"), child("kill -ABRT $$")
        for each in me.children:
            os.waitid(os.P_PID, each.pid, os.WEXITED | os.WNOWAIT)
        me.guard.watch(*me.children)

    output = job.run(at(3, watch_the_dead, waiting, rank=1), codes=[1, 1])
    assert len(re.findall(r"rank 1 .* exited with code 3, and .* was killed by SIGABRT", output)) >= 2


def test_watching_leaves_statuses_alone_and_ignores_what_is_no_failure(job):
    def watch(me):
        clean, unwatched, worker = child("true"), child("exit 4"), forked(int)
        me.guard.watch(clean, worker)
        wait_for(lambda: not internals.watches_children(me.guard))
        worker.join()
        assert (clean.wait(), unwatched.wait(), worker.exitcode) == (0, 4, 0)

    job.run(at(3, watch), codes=[0])


def test_a_child_killed_by_the_preempting_signal_is_no_failure(job):
    def signal_the_tree(me):
        me.guard.watch(child("exec sleep 999"))
        os.killpg(0, signal.SIGTERM)
        wait_for(lambda: not internals.watches_children(me.guard))

    assert "watched" not in job.run(at(3, signal_the_tree), codes=[143])
    assert job.checkpoints() == ["step-3"]


def test_the_siblings_of_a_dead_child_do_not_keep_the_job_alive(job):
    def lose_one_of_two(me):
        workers = [forked(time.sleep, 999) for _ in range(2)]
        me.guard.watch(*workers)
        workers[0].terminate()

    assert "was killed by SIGTERM" in job.run(at(3, lose_one_of_two, hang), codes=[1])


@pytest.mark.parametrize("teardown_s", [2, 999])
@pytest.mark.slow
def test_an_error_is_still_the_reason_when_its_finally_destroys_the_group(job, teardown_s):
    ranks = job.start(
        at(3, raises(ValueError("real")), rank=1),
        at("teardown", lambda _: dist.destroy_process_group(), touches("gone"), sleeps(teardown_s), rank=1),
        at(3, awaits_file("gone"), raises(RuntimeError("gloo: Connection closed by peer")), rank=0),
    )
    assert ranks.wait() == [1, 1], ranks.output
    assert "failed: ValueError: real" in ranks[0].output and "Traceback" in ranks[1].output


def test_a_failure_before_the_ranks_have_met_is_not_taken_for_a_lost_rank(job):
    job.run(
        at("entered", lambda _: os._exit(1), rank=1, attempt=None),
        send("TERM", "entered", rank=0, attempt=None),
        codes=[1, 1],
        enter_first=True,
    )


@pytest.mark.slow
def test_ranks_that_wait_for_a_slow_one_in_different_groups_are_no_failure(job):
    def wait_for_rank_2(me):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 2])]
        if me.rank == 2:
            time.sleep(4)
        if me.rank != 1:
            dist.barrier(groups[0])
        if me.rank != 0:
            dist.all_reduce(torch.ones(1), group=groups[1])

    job.run(at(3, wait_for_rank_2), codes=[0] * 3, options=QUICK)


@pytest.mark.slow
def test_uneven_sends_are_not_taken_for_lost_count(job):
    def talk(me):
        if me.rank == 0:
            dist.send(torch.ones(1), 1)
            dist.send(torch.ones(1), 2)
        else:
            dist.recv(torch.ones(1), 0)

    job.run(at("end", talk), at("end", sleeps(4), rank=0), codes=[0] * 3, options={"peer_timeout_s": 4})
