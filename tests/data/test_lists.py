"""The top of an epoch passes over a large list of batches. A checkpoint must still hold its changes."""

import pytest
import torch

import preempt


def train(folder, stop_at=None):
    batches = [(torch.full((512,), float(index)),) for index in range(70)]
    state = {"total": 0.0}
    with preempt.Guard(dir=folder) as guard:
        guard.resume(state=state)
        for _ in guard.epochs(3):
            for index, (batch,) in enumerate(guard.batches(batches)):
                state["total"] += float(batch.sum())
                if index == 7:
                    batch.mul_(2)
                if guard.steps + 1 == stop_at:
                    guard.request_stop()
                guard.step()
    return state["total"], [float(batch[0]) for (batch,) in batches]


@pytest.mark.parametrize("stop_at", [70, 72, 100])
def test_a_batch_that_the_loop_changes_in_place_comes_back(tmp_path, stop_at):
    with pytest.raises(preempt.Preempted):
        train(tmp_path / "stopped", stop_at)
    assert train(tmp_path / "stopped") == train(tmp_path / "whole")
