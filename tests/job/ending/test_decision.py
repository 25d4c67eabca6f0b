"""The cause table and the timers' arithmetic."""

import itertools
import math

import pytest

from preempt._base.notice import Cause, FailureKind, Notice, merge
from preempt._base.outcome import ExitContext
from preempt._base.scheduler import JobInfo, JobState
from preempt._job.ending.deadline import give_up_at, margin_s
from preempt._job.ending.decision import decide


def context(cause=None, failure=None, requeue=True, **rest):
    return ExitContext(
        cause and Notice(Cause(cause), "", requeue=requeue), failure and FailureKind(failure), **rest
    )


@pytest.mark.parametrize(
    ("given", "state", "code", "requeue"),
    [
        (context("warning", "aborted"), "preempted", 130, False),
        (context(None, "failed"), "running", 1, False),
        (context("terminated", "failed"), "running", 1, False),
        (context("terminated", "failed"), "preempted", 75, True),
        (context("warning", "failed"), "running", 75, True),
        (context("warning"), "cancelled", 143, False),
        (context(None, "lost"), "cancelled", 143, False),
        (context("interrupted"), "requeued", 75, False),
        (context("interrupted"), "preempted", 130, False),
        (context("interrupted", "lost"), "running", 130, False),
        (context("requested", requeue=False), "preempted", 143, False),
        (context("warning", requeues=2, max_requeues=2), "running", 1, False),
        (context("warning", requeues=1, max_requeues=2), "running", 75, True),
        (context("warning", stalls=3), "running", 1, False),
        (context("warning", stalls=2), "running", 75, True),
        (context("terminated", stalls=3), "preempted", 75, True),
        (context("terminated", "lost"), "running", 75, True),
        (context(None, "hung"), "no slurm", 75, False),
        (context("terminated"), "time limit", 75, True),
        (context("deadline", "late"), "running", 75, True),
        (context("requested"), "running", 75, True),
        (context("warning", may_requeue=False), "running", 75, False),
        (context("warning"), "unknown", 75, True),
        (context("terminated"), "unknown", 143, False),
        (context("terminated"), "running", 143, False),
        (context("terminated", "late", stalls=3), "no slurm", 143, False),
    ],
)
def test_the_first_row_that_matches_wins(given, state, code, requeue):
    decided = decide(given, JobState(state))
    assert (decided.code, decided.requeue) == (code, requeue)


def test_notices_merge_alike_in_any_order():
    notices = [
        Notice(None, "periodic", periodic=True),
        Notice(None, "save", requests=("a",)),
        Notice(Cause.REQUESTED, "stop", requeue=False),
        Notice(Cause.WARNING, "warning", at=5),
    ]
    assert {merge(order) for order in itertools.permutations(notices)} == {
        Notice(Cause.WARNING, "warning", at=5, requeue=False, requests=("a",))
    }
    assert not merge(notices[:2]).periodic


@pytest.mark.parametrize(
    ("allotted_s", "step_s", "save_s", "expected"),
    [(86400, 1, 5, 120), (60, 0.1, 0.1, 30), (86400, 100, 200, 453), (60, 100, 200, 54)],
)
def test_the_margin_leaves_room_for_steps_and_saves_and_scales_down(allotted_s, step_s, save_s, expected):
    assert margin_s(120, allotted_s, step_s, save_s) == expected


@pytest.mark.parametrize(
    ("cause", "state", "end_time", "expected"),
    [
        ("warning", "running", 1300, 1290),
        ("warning", "no slurm", None, 1120),
        ("terminated", "preempted", 1020, 1015),
        ("terminated", "time limit", 990, 1025),
        ("terminated", "running", 9000, 1120),
        ("interrupted", "no slurm", None, math.inf),
    ],
)
def test_how_long_a_stop_is_waited_for(cause, state, end_time, expected):
    stops = {Cause(cause): Notice(Cause(cause), "", at=1000)}
    assert give_up_at(stops, JobInfo(JobState(state), end_time), 120, lambda: 30) == expected
