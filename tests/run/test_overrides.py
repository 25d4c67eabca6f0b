"""What a checkpoint overrides, and scripts that load a checkpoint of their own."""

import argparse
import time
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from preempt import Guard, PreemptError
from tests.run.starts import train

pytestmark = pytest.mark.usefixtures("starts")


def scheduled(steps, lr=0.1, gamma=0.5, config=dict, drop=0.1, new_lr=None):
    optimizer = torch.optim.AdamW(torch.nn.Linear(2, 1).parameters(), lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
    state = {"config": config(drop=drop), "began": time.time(), "count": 0}
    with Guard(dir="run") as guard:
        guard.resume(optimizer=optimizer, scheduler=scheduler, state=state)
        if new_lr:
            optimizer.param_groups[0]["initial_lr"] = new_lr
        while guard.steps < steps:
            optimizer.step()
            scheduler.step()
            state["count"] += 1
            guard.step()


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"lr": 0.3}, "optimizer['lr'] is 0.1, not 0.3."),
        ({"gamma": 0.9}, "scheduler['gamma'] is 0.5, not 0.9."),
        ({"drop": 0.2}, "state['config']['drop'] is 0.1, not 0.2."),
    ],
)
@pytest.mark.parametrize("config", [dict, argparse.Namespace, lambda **values: OmegaConf.create(values)])
def test_a_change_that_the_checkpoint_overrides_is_named(warnings, config, change, told):
    scheduled(2, config=config)
    scheduled(4, config=config)
    assert not warnings()
    scheduled(6, config=config, **change)
    assert f"since the run began: {told}" in warnings()


def test_a_change_that_has_been_applied_is_named_no_more(warnings):
    scheduled(2)
    scheduled(4, lr=0.3, new_lr=0.3)
    scheduled(6, lr=0.3)
    assert warnings().count("overrides") == 1


def test_another_seed_in_the_same_folder_is_named(warnings):
    train(1, dir="run")
    train(2, dir="run")
    assert "torch's seed is 2, but the run in" in warnings()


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


@pytest.mark.parametrize(("dies_in", "warned"), [(0, 0), (2, 1)])
def test_one_that_does_not_pass_its_epoch_is_told_to(warnings, dies_in, warned):
    with pytest.raises(KeyError):
        with_own_checkpoint(passes_start=False, dies_in=dies_in)
    with_own_checkpoint(passes_start=False)
    assert warnings().count("guard.epochs(n, start=epoch)") == warned


def test_the_sampler_is_told_the_first_epoch():
    sampler = torch.utils.data.DistributedSampler(range(2), 1, 0)
    loader = torch.utils.data.DataLoader(range(2), 2, sampler=sampler)
    with Guard() as guard:
        assert [sampler.epoch for _ in guard.epochs(5, start=3) for _ in guard.batches(loader)] == [3, 4]
        assert not list(guard.epochs(2, start=7))
        with pytest.raises(PreemptError, match=r"epochs\(start=\) takes a whole number, 0 or more, not -1"):
            guard.epochs(5, start=-1)
