"""A run that is stopped at every safe point in turn ends like one that never was."""

import time
from datetime import timedelta
from pathlib import Path

import pytest

from preempt import Preempted
from tests.integrations.lightning import train
from tests.integrations.lightning.conftest import needs_newest
from tests.support.events import at
from tests.support.jobs import results, send

pytestmark = pytest.mark.filterwarnings("ignore")
AT_ONCE = [send("USR2", step, attempt=None) for step in [*range(1, 30), "validation"]]
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}

CASES = {
    "ordinary": {},
    "no validation": {"trainer": {"limit_val_batches": 0}, "monitor": "loss_epoch"},
    "validation in mid-epoch": {"trainer": {"val_check_interval": 3}},
    "validation across epochs": {"trainer": {"val_check_interval": 3, "check_val_every_n_epoch": None}},
    "validation every other epoch": {"trainer": {"check_val_every_n_epoch": 2}},
    "accumulation": {"trainer": {"accumulate_grad_batches": 3, "val_check_interval": 2}},
    "max_steps": {"trainer": {"max_steps": 6, "val_check_interval": 2}},
    "max_steps in mid-epoch": {"trainer": {"max_steps": 7}},
    "limit_train_batches": {"trainer": {"limit_train_batches": 2}},
    "early stopping": {"epochs": 9, "early": {"patience": 2, "min_delta": 9}},
    "early stopping in mid-epoch": {
        "early": {"patience": 2, "min_delta": 9},
        "trainer": {"val_check_interval": 2},
    },
    "early stopping below min_epochs": {
        "epochs": 9,
        "early": {"patience": 1, "min_delta": 9},
        "trainer": {"min_epochs": 3, "limit_train_batches": 2},
    },
    "estimated_stepping_batches": {"estimates": True},
    "estimated_stepping_batches with workers": {"estimates": True, "loader": WORKERS, "samples": 8},
    "estimated_stepping_batches of a stream": {"estimates": True, "stream": True},
    "manual optimization": {"manual": True},
    "workers": {"loader": WORKERS, "samples": 12},
    "persistent workers": {"loader": {**WORKERS, "persistent_workers": True}, "samples": 12},
    "a cycling loader": {"combine": "max_size_cycle"},
    "a loader that runs out": {"combine": "max_size"},
    "the shortest loader": {"combine": "min_size"},
    "a stream": {"stream": True},
    "a stream beside a cycling loader": {"stream": True, "combine": "max_size_cycle"},
    "reloaded loaders": {"epochs": 4, "trainer": {"reload_dataloaders_every_n_epochs": 2}},
    "an accumulation schedule": {
        "callbacks": lambda: [train.pl.callbacks.GradientAccumulationScheduler({1: 2})]
    },
    "a stateful loader": {"epochs": 2, "stateful": True},
    "averaged weights": {"epochs": 2, "callbacks": lambda: [train.pl.callbacks.WeightAveraging()]},
    "pruning": {"callbacks": lambda: [train.pl.callbacks.ModelPruning("l1_unstructured", amount=0.2)]},
    "pruning that keeps its masks": {
        "trainer": {"limit_val_batches": 0},
        "monitor": None,
        "callbacks": lambda: [
            train.pl.callbacks.ModelPruning("l1_unstructured", amount=0.2, make_pruning_permanent=False)
        ],
    },
    "a progress bar": {"epochs": 2, "trainer": {"enable_progress_bar": True}},
}


def outcome(folder, spec, monkeypatch):
    """Run until the job finishes. Returns its results, its log and the steps at which it stopped."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    stops = []
    while len(stops) < 50:
        try:
            train.train({"options": {"dir": "run"}, **spec})
            break
        except Preempted as stop:
            stops.append(stop.step)
    (log,) = Path("csv-0").glob("*/metrics.csv")
    return results(folder), log.read_text(), stops


@pytest.mark.parametrize("case", CASES)
@pytest.mark.soak_cases(
    "persistent workers",
    "estimated_stepping_batches with workers",
    "pruning that keeps its masks",
    keep_one_in=3,
)
def test_a_stop_at_every_safe_point_changes_nothing(case, tmp_path, monkeypatch):
    spec = CASES[case]
    if case == "averaged weights" and not hasattr(train.pl.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    (expected,), expected_log, _ = outcome(tmp_path / "calm", spec, monkeypatch)
    (found,), log, stops = outcome(tmp_path / "stopped", {**spec, "events": AT_ONCE}, monkeypatch)
    assert found["trace"] == expected["trace"]
    assert found == expected
    assert log == expected_log
    steps = len({row[2] for row in found["trace"] if row[0] == "batch"})
    assert set(stops) >= set(range(1, steps))


@pytest.mark.parametrize(
    "case", ["ordinary", "a cycling loader", "reloaded loaders", "estimated_stepping_batches"]
)
def test_the_callback_does_not_change_a_run(case, tmp_path, monkeypatch):
    stock = outcome(tmp_path / "stock", {**CASES[case], "stock": True}, monkeypatch)
    assert outcome(tmp_path / "guarded", CASES[case], monkeypatch) == stock


@pytest.mark.parametrize("validations", [0, 1])
def test_stochastic_weight_averaging_survives_every_stop(validations, tmp_path, monkeypatch):
    spec = {
        "one_scheduler": True,
        "monitor": None,
        "trainer": {"limit_val_batches": validations, "limit_train_batches": 2},
        "callbacks": lambda: [train.pl.callbacks.StochasticWeightAveraging(0.05, 2, 2, device=None)],
    }
    (expected,), expected_log, _ = outcome(tmp_path / "calm", spec, monkeypatch)
    (found,), log, stops = outcome(tmp_path / "stopped", {**spec, "events": AT_ONCE}, monkeypatch)
    assert set(stops) >= set(range(1, 7))
    # In the extra epoch for BatchNorm a resumed run has no scheduler, whose last rate no step would use.
    for result in (found, expected):
        result["trace"] = [row for row in result["trace"] if row[2] < result["steps"]]
    assert (found, log) == (expected, expected_log)


@needs_newest
def test_validations_and_saves_that_go_by_the_clock_carry_their_time_over_stops(tmp_path, monkeypatch):
    """Each step takes an hour, and each attempt one step."""
    hours, monotonic = [0], time.monotonic
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: monotonic() + 3600 * hours[0])})
    for module in ("loops.fit_loop", "loops.evaluation_loop", "loops.training_epoch_loop"):
        monkeypatch.setattr(f"{train.pl.__name__}.{module}.time", clock)
    monkeypatch.setattr(f"{train.pl.__name__}.callbacks.model_checkpoint.time", clock)
    monkeypatch.setattr("preempt.integrations._lightning.state.time", clock)
    spec = {
        "epochs": 2,
        "monitor": None,
        "trainer": {"val_check_interval": timedelta(hours=2.5), "enable_checkpointing": True},
        "callbacks": lambda: [
            train.pl.callbacks.ModelCheckpoint(
                "kept", "{step}", train_time_interval=timedelta(hours=3.5), save_top_k=-1
            )
        ],
        "events": [
            *AT_ONCE,
            *(at(step, lambda _: hours.insert(0, hours[0] + 1), attempt=None) for step in range(1, 9)),
        ],
    }
    (found,), _, stops = outcome(tmp_path / "stopped", spec, monkeypatch)
    assert set(stops) >= set(range(1, 8))
    assert [row[2] for row in found["trace"] if row[0] == "validation"] == [3, 6]
    assert sorted(path.name for path in Path("kept").iterdir()) == ["step=4.ckpt", "step=8.ckpt"]
