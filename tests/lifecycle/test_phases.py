"""The table of transitions, and the phases that a real guard goes through."""

import contextlib
import json
import os
import threading

import pytest
import torch.distributed as dist

import preempt
from preempt._lifecycle import phases
from preempt._lifecycle.lifecycle import Lifecycle
from preempt._lifecycle.phases import TRANSITIONS, Phase
from preempt._outcome import Outcome
from preempt.notice import Failure, FailureKind
from preempt.sync.gate import Gate
from tests.support.jobs import recorded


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
    lifecycle = Lifecycle(preempt.Config(), Gate(), handled.append)

    def fail(rank):
        start.wait()
        lifecycle.post(Failure(FailureKind.LOST, "", rank))

    threads = [threading.Thread(target=fail, args=(rank,)) for rank in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert (handled, lifecycle.phase) == ([lifecycle.event(Failure)], Phase.FAILING)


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

    monkeypatch.setattr("preempt._lifecycle.lifecycle.next_phase", next_phase)
    with contextlib.suppress(preempt.Preempted, ZeroDivisionError), preempt.Guard(dir=tmp_path) as guard:
        guard.resume()
        action(guard)
        guard.step()
    assert list(filter(None, seen)) == [Phase.JOINED, Phase.RUNNING, *middle, Phase.EXITING, Phase.CLOSED]


def test_an_outcome_keeps_the_keys_that_other_versions_read(tmp_path):
    with pytest.raises(preempt.Preempted), preempt.Guard(dir=tmp_path) as guard:
        guard.request_stop()
        guard.step()
    stored = json.loads((tmp_path / ".ending-0").read_text())
    assert (
        " ".join(stored)
        == "case progress code reason detail standing to_requeue comes_back problem unsettled"
    )
    assert " ".join(stored["case"]) == "notice trouble may_requeue max_requeues requeues stalls"
    assert (
        " ".join(stored["progress"])
        == "step checkpoint saved_step progressed self_saved run_dir attempt resume_with"
    )
    assert json.loads(json.dumps(Outcome.from_json(stored).to_json())) == stored


def test_a_save_after_a_finish_with_no_resume(sandbox):
    def script():
        dist.init_process_group(
            "gloo", init_method=f"file://{os.path.abspath('store')}", rank=0, world_size=1
        )
        with preempt.Guard(dir="run") as guard:
            dist.destroy_process_group()
            guard.finish()
            guard.save()

    process = sandbox.call(script)
    assert process.wait() == 0, process.output
    assert recorded(sandbox.folder, "end", "outcome") == ["finished"]
