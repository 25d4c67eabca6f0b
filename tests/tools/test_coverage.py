"""How far a drill goes, and where it stops the script."""

import pytest

from preempt._tools.drill.coverage import TrainingCoverage, not_reached, place_stops
from preempt._tools.drill.instructions import STOP_KINDS


def coverage_of(steps, *, learns=lambda step: True, epoch=None, ranks=1):
    """Of a run whose epochs have `epoch` steps. No step comes before the first to compare it with."""
    coverage = TrainingCoverage()
    for step in range(1, steps + 1):
        epochs = (step - 1) // epoch + 1 if epoch else 0
        has_learned = step > 1 and learns(step)
        coverage.add(
            {"step": step, "size": ranks, "has_weights": True, "has_learned": has_learned, "epochs": epochs}
        )
    return coverage


@pytest.mark.parametrize(
    ("run", "last_step"),
    [
        ({}, 22),
        ({"epoch": 100}, 121),
        ({"learns": lambda step: step > 100, "epoch": 10}, 121),
        ({"learns": lambda step: step % 32 == 0}, 64),
        ({"learns": lambda step: False}, None),
    ],
)
def test_a_run_ends_on_a_change_of_the_weights_some_steps_after_both_milestones(run, last_step):
    assert next((steps for steps in range(1, 150) if coverage_of(steps, **run).is_enough), None) == last_step


def test_stops_follow_the_seed_and_leave_a_step_to_compare():
    trainings = {"a": coverage_of(5), "b": coverage_of(30, ranks=4)}
    placings = [place_stops(trainings, 4, seed) for seed in range(200)]
    assert placings[7] == place_stops(trainings, 4, 7) and len(set(placings)) > 100
    for stops in placings:
        assert [stop.kind for stop in stops] == [*STOP_KINDS, STOP_KINDS[0]]
        assert [(stop.training, stop.step) for stop in stops] == sorted({(s.training, s.step) for s in stops})
        for stop in stops:
            assert (
                stop.step <= trainings[stop.training].steps - 2 and stop.rank < trainings[stop.training].ranks
            )
    assert [len(place_stops({"a": coverage_of(steps)}, 3, 0)) for steps in (2, 3, 5, 7)] == [0, 1, 2, 3]


@pytest.mark.parametrize("run", [{"epoch": 100}, {"learns": lambda step: step > 100}])
def test_stops_come_on_both_sides_of_the_milestone(run):
    trainings = {"a": coverage_of(121, **run)}
    for seed in range(50):
        assert [stop.step > 100 for stop in place_stops(trainings, 3, seed)] == [False, True, True]
        assert [stop.step > 100 for stop in place_stops(trainings, 1, seed)] == [True]


@pytest.mark.parametrize(
    ("run", "resumed_at", "missed"),
    [
        ({"epoch": 10}, 15, []),
        ({"epoch": 10}, 5, ["stop_after_epoch_end"]),
        ({"epoch": 100}, 15, ["epoch_end"]),
        ({"learns": lambda step: False}, 15, ["weight_change", "epoch_end"]),
    ],
)
def test_what_was_not_reached_is_listed(run, resumed_at, missed):
    gaps = not_reached({"a": coverage_of(20, **run)}, {"a": [resumed_at]})
    assert [gap.what for gap in gaps] == [*missed, "training_end"]
