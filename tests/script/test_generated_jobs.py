"""A job with several trainings takes each step once, and ends as if it had never been interrupted."""

import pytest
import torch

from tests.script import jobs
from tests.script.runs import differences, leaves

CI_SEEDS = range(10)
ONCE_WRONG = (46, 62)
SEEDS = [
    *CI_SEEDS,
    *(pytest.param(seed, marks=() if seed in ONCE_WRONG else pytest.mark.soak) for seed in range(10, 150)),
]


def results(folder):
    found = [torch.load(folder / f"result-{number}.pt") for number in range(jobs.TRAININGS)]
    return dict(leaves("results", found))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_interrupted_job_ends_like_an_undisturbed_one(sandbox, seed):
    plan, calm, interrupted = jobs.choose(seed), sandbox.folder / "calm", sandbox.folder / "interrupted"
    print(f"{plan}\n{plan.script}")
    steps = jobs.run(plan, calm, ())
    assert {line.split()[0] for line in steps} == {"0", "1", "2"}
    assert jobs.run(plan, interrupted, plan.interruptions) == steps
    assert not differences(results(calm), results(interrupted))


@pytest.mark.parametrize(
    ("choice", "values"),
    [
        ("difference", jobs.DIFFERENCES),
        ("driver", {*jobs.IN_ONE_PROCESS, *jobs.IN_COMMANDS}),
        ("folder", jobs.FOLDERS),
        ("noise", jobs.NOISES),
        ("skips", (False, True)),
        ("resubmits", (False, True)),
    ],
)
def test_the_seeds_of_ci_make_every_choice(choice, values):
    assert {getattr(jobs.choose(seed), choice) for seed in CI_SEEDS} == set(values)
