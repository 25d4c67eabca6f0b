"""What CUDA and NCCL do to a rank, acted out by real processes on Gloo. tests/gpu has the real thing."""

import atexit
import ctypes
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import preempt
from preempt._ranks import store
from preempt._ranks.first_meeting import FirstMeeting
from tests.support import internals
from tests.support.events import at, awaits_file, hang, raises, say, sleeps
from tests.support.jobs import send

pytestmark = pytest.mark.slow
SHORT = {"peer_timeout_s": 2}
PATIENT = internals.waits_env(forced_exit_s=60)
"""A busy disk may hold a rank up inside its guard, and these tests are about what comes after the guard."""


def test_a_rank_that_keeps_the_gil_behind_a_collective_does_not_hang_the_agreement(job):
    """Rank 1 has run ahead to step 3, where its launch blocks until rank 0 has come to that step too."""

    def launch(_me):
        ctypes.PyDLL(None).system(b"touch ahead; until [ -e launched ]; do sleep 0.05; done")

    def ask_before_the_safe_point(me):
        def step(guard, stock=preempt.Guard.step):
            if guard.steps == 1:
                awaits_file("ahead")(me)
                guard.request_stop()
            stock(guard)

        preempt.Guard.step = step

    def reach_alone(me):
        type(me)._meet = lambda *_: None

    events = at(3, launch, rank=1), at(3, lambda _: Path("launched").touch(), rank=0)
    job.run(at(1, ask_before_the_safe_point, rank=0), *events, before=reach_alone, codes=[75, 75])
    assert job.steps("stop")[0] in (3, 4)
    job.finishes_exactly()


def destroy_process_group():
    say("waits in NCCL")
    while True:
        ctypes.CDLL(None).sleep(999)


def keep_the_gil():
    say("waits in NCCL")
    while True:
        ctypes.PyDLL(None).sleep(999)


def and_a_quick_exit_of(rank, before):
    """On a busy machine, even the healthy rank may need more than two seconds to unload torch."""

    def action(me):
        if me.rank == rank:
            atexit.register(os._exit, 1)
        before(me)

    return action


def around_the_guard(*, finally_call=None, except_call=None):
    """An action that puts the script's guard in a `try` block."""

    def action(me):
        def leave(guard, *error, stock=preempt.Guard.__exit__):
            try:
                return stock(guard, *error) or (error[1] and raises(error[1])(me))
            except BaseException:
                if except_call is None:
                    raise
            finally:
                if finally_call is not None and me.rank == 0:
                    finally_call()
            except_call(me)

        preempt.Guard.__exit__ = leave

    return action


@pytest.mark.parametrize(
    "before",
    [
        lambda me: me.rank or atexit.register(destroy_process_group),
        around_the_guard(finally_call=destroy_process_group),
        lambda me: me.rank or atexit.register(keep_the_gil),
    ],
    ids=["exit hook", "finally", "with the GIL"],
)
def test_after_a_failure_a_rank_ends_even_if_its_clean_up_never_does(job, before):
    events = at(3, raises(ValueError("a bug")), rank=1), at(3, hang, rank=0)
    before = and_a_quick_exit_of(1, before)
    output = job.run(*events, before=before, options=SHORT, env=PATIENT, codes=[-signal.SIGALRM, 1])
    assert "waits in NCCL" in output


def test_the_exit_of_the_rank_that_has_raised_is_bounded_too(job):
    events = at(3, raises(ValueError("a bug")), rank=1), at(3, hang, rank=0)
    before = and_a_quick_exit_of(0, lambda me: me.rank and atexit.register(destroy_process_group))
    assert "a bug" in job.run(*events, before=before, options=SHORT, env=PATIENT, codes=[1, -signal.SIGALRM])


def test_a_script_that_recovers_from_the_failure_is_left_alone(job):
    def go_on(me):
        for _ in range(6):
            sleeps(0.5)(me)
            sleeps(0.5)(me)
        say("recovered")
        os._exit(0)

    before = around_the_guard(except_call=go_on)
    output = job.run(at(3, raises(MemoryError())), before=before, options=SHORT, codes=[0, 0])
    assert output.count("recovered") == 2


def test_the_ranks_first_meet_with_no_collective(job):
    spec = {"before": lambda _: internals.pretend_collectives_need_a_device(), "trainings": 2}
    options = {"dir": None}
    job.run(send("USR2", 3, rank=1), options=options, codes=[75] * 3, **spec)
    job.run(options=options, codes=[0] * 3, **spec)


def meet_over_a_dead_ranks_greeting():
    dist.init_process_group("gloo")
    shared, rank = store.of_group(), dist.get_rank()
    if rank == 0:
        shared.set("preempt/greeting/1", "stale")
    dist.barrier()
    if rank == 1:
        shared.get("preempt/answer/stale")
    for number in range(3):
        assert FirstMeeting(shared).gather_and_broadcast("sum", number + rank, sum) == 2 * number + 1
    dist.barrier()


def test_a_first_meeting_is_not_misled_by_an_earlier_one(sandbox):
    (script := sandbox.folder / "meet.py").write_text(
        f"import {__name__} as m; m.meet_over_a_dead_ranks_greeting()"
    )
    ranks = sandbox.ranks(script)
    assert ranks.wait() == [0, 0], ranks.output


def test_pipeline_stages_whose_groups_share_a_name_are_not_out_of_step(job):
    def work_in_stages(me):
        internals.pretend_collectives_need_a_device()
        mine = [dist.new_group([rank]) for rank in range(2)][me.rank]
        dist.distributed_c10d._world.pg_names[mine] = "split"
        for _ in range(3 - me.rank):
            dist.all_reduce(torch.ones(1), group=mine)

    events = at("end", work_in_stages), at("end", sleeps(7), rank=0)
    job.run(*events, options={"peer_timeout_s": 4}, codes=[0, 0])
