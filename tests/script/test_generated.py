"""Ordinary scripts, with no edit for it, end with the same results whether or not they were stopped.

To look into a failure, `python -m tests.script.generator SEED --into FOLDER` writes the seed's script.
"""

import ast

import pytest
import torch

from tests.script import generator, plan
from tests.script.runs import Run, differences, leaves

CI_SEEDS = range(36)
SOAK_SEEDS = range(36, 536)
ONCE_WRONG = (202,)
SEEDS = [
    *CI_SEEDS,
    *(pytest.param(seed, marks=() if seed in ONCE_WRONG else pytest.mark.soak) for seed in SOAK_SEEDS),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stopped_script_ends_like_an_undisturbed_one(sandbox, seed):
    # pytest shows what was printed if the test fails, for whichever reason.
    print(f"The script of seed {seed}:\n\n{generator.listing(seed)}")
    undisturbed = Run(seed, sandbox.folder / "undisturbed").finish()
    stops = plan.choose(seed).stop_steps(undisturbed.steps)
    print(f"It takes {undisturbed.steps} steps, and is stopped after {stops}.")
    stopped = Run(seed, sandbox.folder / "stopped").finish(stops)
    found = differences(undisturbed.results(), stopped.results())
    assert not found, f"seed {seed}, stopped after {stops}, differs in:\n" + "\n".join(found[:20])


@pytest.mark.parametrize(
    ("choice", "values"),
    [
        ("home", plan.HOMES),
        ("loop", plan.LOOPS),
        ("iteration", plan.ITERATIONS),
        ("loader", (*plan.EPOCH_LOADERS, *plan.UNTIL_STEP_LOADERS, None)),
        ("stop", plan.STOPS),
        ("break_after", ("steps", "batches", None)),
        ("accumulates", (False, True)),
        ("has_epoch_function", (False, True)),
        ("has_lines_below_step", (False, True)),
        ("saves_after_batches", (False, True)),
        ("ends_inside_guard", (False, True)),
    ],
)
def test_the_seeds_of_ci_make_every_choice(choice, values):
    assert {getattr(plan.choose(seed), choice) for seed in CI_SEEDS} == set(values)


def test_the_seeds_of_ci_have_every_kind_of_state():
    kinds = {*plan.SCHEDULES, *plan.AVERAGES, *plan.METRICS, *plan.REPLAYS, *plan.OTHER_STATE}
    assert {kind for seed in CI_SEEDS for kind in plan.choose(seed).state} == kinds


def test_a_seed_always_gives_the_same_valid_script():
    for seed in CI_SEEDS:
        files = generator.files(seed)
        assert files == generator.files(seed)
        assert all(ast.parse(text).body for text in files.values())


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        (torch.ones(2), torch.ones(2).nextafter(torch.tensor(2.0))),
        (torch.ones(2), torch.ones(2, dtype=torch.float64)),
        (0.0, -0.0),
        (1, 1.0),
        ([1, 2], (1, 2)),
        ([1], [1, 1]),
        ({"best": None}, {}),
    ],
)
def test_the_comparison_sees_the_smallest_difference(expected, found):
    assert differences(dict(leaves("value", expected)), dict(leaves("value", found)))
