"""Whole jobs under a real guard, stopped by real signals."""

import json
import re

import pytest

from tests.data.harness import JOBS
from tests.support.docs import python_blocks


@pytest.fixture
def job(sandbox):
    def run(folder, method, size, stop_at=0):
        ranks = sandbox.ranks(JOBS / "augmented.py", folder, method, stop_at, size=size)
        assert ranks.wait() == [75 if stop_at else 0] * size, ranks.output
        return [json.loads((sandbox.folder / f"{folder}-{rank}.json").read_text()) for rank in range(size)]

    return run


@pytest.mark.parametrize(("method", "size", "stop_at"), [("fork", 3, 6), ("spawn", 1, 15)])
def test_a_warning_to_every_process_costs_no_sample_and_no_bit(job, method, size, stop_at):
    whole = job("whole", "fork", size)
    first, second = job("run", method, size, stop_at), job("run", method, size)
    for rank in range(size):
        assert first[rank]["seen"] + second[rank]["seen"] == whole[rank]["seen"]
        assert second[rank]["weights"] == whole[rank]["weights"]


def test_with_more_ranks_the_epoch_goes_on_and_each_has_its_own_draws(job):
    first, second = job("run", "none", 1, stop_at=4), job("run", "none", 2)
    done = len(first[0]["seen"]) // 8 * 8
    rest = [index for rank in second for index in rank["seen"][: (48 - done) // 2]]
    assert sorted(first[0]["seen"][:done] + rest) == list(range(48))
    assert second[0]["draw"] != second[1]["draw"]


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_each_rank_keeps_the_gradients_that_wait_between_epochs(sandbox, kind):
    def run(folder, stop_in=-1):
        ranks = sandbox.ranks(JOBS / "leftovers.py", folder, kind, stop_in)
        assert ranks.wait() == [0 if stop_in < 0 else 75] * 2, ranks.output
        return ranks.output

    assert "saved step 2 " in run("run", stop_in=0)
    assert re.findall("weights .*", run("run")) == re.findall("weights .*", run("whole")) != []


@pytest.mark.parametrize(
    ("kind", "size", "cause"),
    [("FSDP2 unsynced", 2, "set_requires_gradient_sync(False)"), ("DDP view", 3, "gradient_as_bucket_view")],
)
def test_waiting_gradients_that_cannot_come_back_are_named_on_resume(sandbox, kind, size, cause):
    for stop_in, code in ((0, 75), (-1, 0)):
        ranks = sandbox.ranks(JOBS / "leftovers.py", "run", kind, stop_in, size=size)
        assert ranks.wait() == [code] * size, ranks.output
        assert ranks.output.count(cause) == (code == 0)


def test_the_loops_in_the_manual_resume_exactly(sandbox):
    blocks = python_blocks("docs/data.md")

    def run(how):
        process = sandbox.python(JOBS / "manual.py", how, *blocks)
        assert process.wait() == 0, process.output
        return [line.split(";")[2:] for line in process.output.splitlines() if line.startswith("seen;")]

    whole, first, second = run("whole"), run("stop"), run("resume")
    assert len(whole) == len(blocks)
    assert all(first) and all(second)
    assert [before + after for before, after in zip(first, second, strict=True)] == whole
