"""A new job in a folder that holds a run, and scripts that load a checkpoint of their own."""

import argparse
import contextlib
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from preempt import Guard, Preempted, PreemptError
from preempt._script.identity import settings
from tests.run.starts import train

CHANGES = {
    "the seed was 0 and is 1 now": {"seed": 1},
    "the optimizer's lr was 0.1 and is 0.3 now": {"lr": 0.3},
}


pytestmark = pytest.mark.usefixtures("starts", "as_new_jobs")


@pytest.mark.parametrize("stop_at", [None, 3])
@pytest.mark.parametrize("told", CHANGES)
def test_another_identity_is_refused_and_leaves_the_run_as_it_was(warnings, told, stop_at):
    with contextlib.suppress(Preempted):
        train(dir="run", stop_at=stop_at)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(PreemptError, match=rf"{told}.*another dir.*on_change='continue'"):
        train(dir="run", epochs=4, **CHANGES[told])
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before

    assert train(dir="run", epochs=4, on_change="continue", **CHANGES[told])[1] == (stop_at or 6)
    assert told in warnings()
    assert train(dir="run", epochs=5, **CHANGES[told])[1] == 8  # It is this training's run now.


def test_a_run_with_no_checkpoint_holds_nobody_up():
    with pytest.raises(KeyError), Guard(dir="run") as guard:
        torch.manual_seed(1)
        guard.resume(state={})
        guard.step()
        raise KeyError
    assert train(2, dir="run")[1] == 0 and Path("run/step-6").is_dir()


@pytest.mark.parametrize(
    ("words", "evaluates", "is_refused"),
    [
        ([], False, False),
        (["--drop", "0.5"], False, True),
        (["--port", "1"], False, False),
        (["-e"], True, False),
    ],
)
def test_a_finished_run_is_not_handed_to_other_arguments(monkeypatch, words, evaluates, is_refused):
    def script():
        state = {"total": 0}
        with Guard(dir="run") as guard:
            guard.resume(state=state)
            if "-e" in sys.argv:
                return state["total"]
            while guard.steps < 3:
                state["total"] += 1
                guard.step()
        return state["total"]

    totals = []
    while len(totals) < 2:
        monkeypatch.setattr("sys.argv", ["train.py", *(words if totals else [])])
        try:
            totals.append(script())
        except PreemptError as error:
            totals.append(str(error))
    assert totals[0] == 3
    assert (
        ("--drop on the command line was None and is 0.5 now" in totals[1]) if is_refused else totals[1] == 3
    )


@pytest.mark.parametrize("words", [[], ["--drop", "0.5"]])
def test_an_array_task_goes_on_with_anothers_run_only_if_their_arguments_are_equal(monkeypatch, words):
    outcomes = []
    while len(outcomes) < 2:
        task, arguments = len(outcomes), words if outcomes else []
        variables = {
            "SLURM_JOB_ID": 8 + task,
            "SLURM_ARRAY_JOB_ID": 8,
            "SLURM_ARRAY_TASK_ID": task,
            "PATH": "",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(settings, "_texts_in", lambda _file: frozenset())  # This file names the variable.
        monkeypatch.setattr("sys.argv", ["train.py", *arguments])
        try:
            outcomes.append(train(dir="run", stop_at=3, requeue=False)[1])
        except (Preempted, PreemptError) as error:
            outcomes.append(str(error))
    assert "the run of array task 8_0" in outcomes[1] if words else outcomes[1] == 3


@pytest.mark.parametrize("config", [dict, argparse.Namespace, lambda **values: OmegaConf.create(values)])
def test_a_new_value_in_a_tracked_config_applies_and_a_counter_is_restored(config):
    found = []
    for steps in (2, 4, 6):
        state = {"config": config(steps=steps), "began": time.time(), "count": steps // 6}
        with Guard(dir="run") as guard:
            guard.resume(state=state)
            values = state["config"]
            while guard.steps < (values["steps"] if isinstance(values, dict) else values.steps):
                state["count"] += 1
                guard.step()
        found.append(state["count"])
    assert found == [2, 4, 6]


def test_a_learning_rate_that_the_script_has_loaded_is_no_change():
    began = []
    while len(began) < 2:
        has_loaded = bool(began)
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        model.weight.data += has_loaded
        optimizer = torch.optim.SGD(model.parameters(), 0.01 if has_loaded else 0.1)
        with contextlib.suppress(Preempted), Guard(dir="run") as guard:
            began.append(guard.resume(model=model, optimizer=optimizer) and guard.steps)
            guard.request_stop()
            guard.step()
    assert began == [None, 1]


def with_own_checkpoint(*, passes_start, dies_in=None, saves_in=None):
    """Returns the number of updates that the weights have had."""
    torch.manual_seed(0)
    model, done = torch.nn.Linear(2, 1), 0
    model.register_buffer("updates", torch.tensor(0))
    if Path("mine.pt").exists():
        weights, done = torch.load("mine.pt")
        model.load_state_dict(weights)
    with Guard(dir="run") as guard:
        guard.resume(model=model)
        for epoch in guard.epochs(5, start=done if passes_start else 0):
            for index, _ in guard.batches(range(2)).enumerate():
                model.updates += 1
                guard.step()
                if (epoch, index) == (saves_in, 0):
                    guard.save()
                if epoch == dies_in and index:
                    raise KeyError
            torch.save((model.state_dict(), epoch + 1), "mine.pt")
    return model.updates.item()


@pytest.mark.parametrize("saves_in", [None, 1])
def test_a_script_with_its_own_checkpoint_trains_each_epoch_once(warnings, saves_in):
    for dies_in in (2, 3):
        with pytest.raises(KeyError):
            with_own_checkpoint(passes_start=True, dies_in=dies_in, saves_in=saves_in)
    assert with_own_checkpoint(passes_start=True) == 10 and not warnings()


@pytest.mark.parametrize("dies_in", [0, 2])
def test_one_that_does_not_pass_its_epoch_is_refused_before_it_repeats_any(monkeypatch, dies_in):
    monkeypatch.setattr(
        settings, "_variables", lambda _frame: {}
    )  # `dies_in` is no argument of a real script.
    outcomes = []
    for each in (dies_in, None, None):
        try:
            outcomes.append(with_own_checkpoint(passes_start=False, dies_in=each))
        except (KeyError, PreemptError) as error:
            outcomes.append("guard.epochs(n, start=epoch)" in str(error))
    assert outcomes == ([False, True, True] if dies_in else [False, 10, 10])


def test_the_sampler_is_told_the_first_epoch():
    sampler = torch.utils.data.DistributedSampler(range(2), 1, 0)
    loader = torch.utils.data.DataLoader(range(2), 2, sampler=sampler)
    with Guard() as guard:
        assert [sampler.epoch for _ in guard.epochs(5, start=3) for _ in guard.batches(loader)] == [3, 4]
        assert not list(guard.epochs(2, start=7))
        with pytest.raises(PreemptError, match=r"epochs\(start=\) takes a whole number, 0 or more, not -1"):
            guard.epochs(5, start=-1)


def test_a_run_that_was_stopped_after_its_last_step_finishes_whatever_its_arguments():
    with pytest.raises(Preempted):
        train(dir="run", stop_at=6)
    with pytest.raises(PreemptError, match="has trained no step"):
        train(dir="run", epochs=1)
    assert train(dir="run")[1] == 6


EDITED = """
import json, torch, preempt
class CFG:
    std = {std}
DROPOUT = {dropout}
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, {width}), torch.nn.Dropout(DROPOUT), torch.nn.Linear(4, 1))
with preempt.Guard(dir="run") as guard:
    guard.resume(model=model)
    for _ in guard.epochs(2):
        model(torch.ones(2) * CFG.std), json.load
        guard.step()
"""


def run_edited(**edits):
    script = Path(f"train-{len(list(Path().glob('*.py')))}.py")
    script.write_text(EDITED.format(**{"std": 1, "dropout": 0.1, "width": 4, **edits}))
    return runpy.run_path(str(script))["guard"].steps


@pytest.mark.parametrize(
    ("edit", "told"), [({"dropout": 0.5}, "DROPOUT was 0.1"), ({"std": 2}, "CFG.std was 1")]
)
def test_a_script_with_an_edited_constant_does_not_get_the_finished_run(edit, told):
    run_edited()
    with pytest.raises(PreemptError, match=told):
        run_edited(**edit)


def test_a_script_whose_bug_is_fixed_trains_in_the_same_dir():
    with pytest.raises(RuntimeError, match="shapes"):
        run_edited(width=3)
    assert run_edited() == 2
