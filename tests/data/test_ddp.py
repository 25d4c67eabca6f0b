"""A DDP model that is built anew, as on a resume, sums its gradients as the old one would have."""

import json

import pytest

from tests.data.harness import JOBS

OPTIONS = ["plain", "static_graph", "find_unused_parameters", "gradient_as_bucket_view", "hook"]
TRACKED = ["inner", "outer", "nothing", "compiled", "builtin hook", "used before"]


@pytest.mark.parametrize(("size", "cases"), [(3, OPTIONS + TRACKED), (4, OPTIONS)])
def test_the_first_steps_of_a_new_model_match_later_steps_of_an_old_one(sandbox, size, cases):
    job = sandbox.ranks(JOBS / "buckets.py", json.dumps(["unfixed", *cases]), size=size)
    assert job.wait() == [0] * size, job.output
    assert "preempt:" not in job.output
    results = json.loads(job[0].output.splitlines()[-1])
    assert results == {"unfixed": False, "overlap": True, **dict.fromkeys(cases, True)}
