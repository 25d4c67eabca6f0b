"""The table of transitions, and the phases that a real guard goes through."""

import contextlib
import threading
import types

import pytest

import preempt
from preempt._base.notice import Failure, FailureKind
from preempt._ranks.gate import Gate
from preempt._training import phases
from preempt._training.phases import TRANSITIONS, Phase
from preempt._training.state import AttemptState


def reachable(start):
    found = [start]
    for phase in found:
        found += set(TRANSITIONS[phase].values()) - set(found)
    return set(found)


def test_every_phase_is_reached_and_can_be_closed():
    assert reachable(Phase.ENTERED) == set(Phase)
    assert all(TRANSITIONS[phase][phases.Closed] is Phase.CLOSED for phase in set(Phase) - {Phase.CLOSED})


def test_a_failure_counts_until_the_outcome_is_final():
    too_late = {phase for phase in Phase if Failure not in TRANSITIONS[phase]}
    assert too_late == reachable(Phase.FAILING) == {Phase.FAILING, Phase.EXITING, Phase.CLOSED}


def test_a_stop_never_becomes_a_finish():
    assert not {Phase.RUNNING, Phase.FINISHING, Phase.FINISHED} & reachable(Phase.STOPPING)


def test_of_failures_on_many_threads_one_is_the_first():
    handled, start = [], threading.Barrier(8, timeout=30)
    state = AttemptState(preempt.Config(), Gate())
    state.set_failure_listener(types.SimpleNamespace(on_first_failure=handled.append))

    def fail(rank):
        start.wait()
        state.post(Failure(FailureKind.LOST, "", rank))

    threads = [threading.Thread(target=fail, args=(rank,)) for rank in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert (handled, state.phase) == ([state.event(Failure)], Phase.FAILING)


@pytest.mark.parametrize(
    ("action", "middle"),
    [
        (lambda guard: None, [Phase.FINISHING, Phase.FINISHED]),
        (lambda guard: guard.request_stop(), [Phase.STOPPING]),
        (lambda guard: 1 / 0, [Phase.FAILING]),
    ],
    ids=["finish", "stop", "failure"],
)
def test_the_phases_of_a_guard(tmp_path, monkeypatch, action, middle):
    seen = []

    def next_phase(*args):
        seen.append(phases.next_phase(*args))
        return seen[-1]

    monkeypatch.setattr("preempt._training.state.next_phase", next_phase)
    with contextlib.suppress(preempt.Preempted, ZeroDivisionError), preempt.Guard(dir=tmp_path) as guard:
        guard.resume()
        action(guard)
        guard.step()
    assert list(filter(None, seen)) == [Phase.JOINED, Phase.RUNNING, *middle, Phase.EXITING, Phase.CLOSED]
