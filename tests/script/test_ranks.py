"""Each rank gets its own variables back, and the ranks wait for the end of the loop's body together."""

from pathlib import Path

import pytest

JOB = Path(__file__).with_name("ranks_job.py")


def run(sandbox, kind, folder, stop_at, code):
    ranks = sandbox.ranks(JOB, kind, stop_at, size=2, env={"RUN": folder})
    assert ranks.wait() == [code, code], ranks.output
    return ranks


def results(ranks):
    return [rank.output.rpartition("result")[2] for rank in ranks]


@pytest.mark.parametrize("kind", ["replicated", "sharded", "even under join"])
def test_each_rank_goes_on_with_its_own_state(sandbox, kind):
    expected = results(run(sandbox, kind, "calm", 0, 0))
    assert expected[0] != expected[1]
    run(sandbox, kind, "run", 1, 75)
    run(sandbox, kind, "run", 4, 75)
    assert results(run(sandbox, kind, "run", 0, 0)) == expected


def test_weights_that_all_ranks_have_alike_are_written_once(sandbox):
    run(sandbox, "replicated", "run", 1, 75)
    (own,) = sandbox.folder.glob("run/step-*/preempt/rank-1.bin")
    assert own.stat().st_size < 300 * 300  # A quarter of the moving average.


def test_uneven_inputs_under_join_are_refused_at_the_first_step(sandbox):
    output = run(sandbox, "uneven", "run", 0, 1).output
    assert "the ranks have 3, 4 batches under join()" in output and "finished epoch" not in output


def test_uneven_streams_under_join_are_refused_after_the_first_epoch(sandbox):
    output = run(sandbox, "uneven streams", "run", 0, 1).output
    assert "the ranks have 3, 4 batches under join()" in output and "finished epoch 1" not in output
