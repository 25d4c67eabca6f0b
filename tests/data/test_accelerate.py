"""A loop of the user's own on Accelerate, under the plain guard."""

import importlib.util
import json

import pytest

from tests.data.harness import JOBS
from tests.support.processes import HUGGING_FACE


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.soak_cases("0")
def test_a_prepared_loader_resumes_exactly_on_two_ranks(sandbox, workers):
    def run(folder, stop_at=0):
        ranks = sandbox.ranks(JOBS / "accelerated.py", folder, workers, stop_at, preload=HUGGING_FACE)
        assert ranks.wait() == [75 if stop_at else 0] * 2, ranks.output
        return [json.loads((sandbox.folder / f"{folder}-{rank}.json").read_text()) for rank in range(2)]

    whole = run("whole")
    assert set(whole[0]["seen"][:12] + whole[1]["seen"][:12]) == set(range(22))
    attempts = [run("run", stop_at) for stop_at in (4, 6, 0)]  # An epoch's last step, then the middle of one.
    for rank in range(2):
        assert [len(attempt[rank]["seen"]) for attempt in attempts] == [12, 6, 18]
        assert [index for attempt in attempts for index in attempt[rank]["seen"]] == whole[rank]["seen"]
        assert attempts[-1][rank]["weights"] == whole[rank]["weights"]
