"""What is looked at in the state itself: digests, the state after a load, and weights that are not finite."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from preempt._checkpoint.encoding import digests, tree
from preempt._checkpoint.encoding.digests import digest, digest_of_beginning
from preempt._checkpoint.save.differences import Digests
from preempt._checkpoint.tracking.dicts import Dict
from preempt._checkpoint.tracking.tracked import Tracked
from tests.checkpoint.helpers import Run, network, train

TENSORS = {
    "plain": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "transposed": lambda x: x.view(300, 200).T,
    "strided": lambda x: x.repeat_interleave(2)[::2],
    "expanded": lambda x: x.expand(2, -1),
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "sparse": lambda x: x.to_sparse(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "wrapper": lambda x: TwoTensor(torch.ones_like(x), x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TENSORS)
def test_one_element_of_any_kind_of_tensor_changes_its_digest(kind, monkeypatch):
    monkeypatch.setattr(digests, "_CHUNK", 1 << 14)
    found = set()
    for place in (None, 0, 31_337, 59_999):
        values = torch.ones(60_000)
        if place is not None:
            values[place] = 2
        assert digest(TENSORS[kind](values)) == digest(TENSORS[kind](values.clone()))
        found.add(digest(TENSORS[kind](values)))
    assert len(found) == 4


def test_what_cannot_be_hashed_differs():
    assert digest(step := lambda: None) != digest(step)


@pytest.mark.parametrize("most", [3, 8192])
def test_the_differences_turn_rank_0s_state_into_this_ranks(most, monkeypatch):
    def state(rank):
        tensors = [torch.tensor(rank if n == 17 else -1) for n in range(30)]
        return {"same": torch.ones(9), "log": [{"loss": 0.5}] * 1000, "list": tensors, "rank": {"n": rank}}

    monkeypatch.setattr("preempt._checkpoint.save.differences._MOST_DIGESTS", most)
    first = Digests(state(0))
    assert Digests(state(0)).differences(first.text) == {}
    differences = Digests(state(1)).differences(first.text)
    assert repr(tree.replace(state(0), differences)) == repr(state(1))
    assert ("log",) not in differences and len(first.text) <= 16 * (most + 1)
    assert most == 3 or list(differences) == [("list", 17), ("rank",)]


class Meter:
    def __init__(self, count, restores=True):
        self.state, self.restores = {"seen": {"count": torch.tensor(count), "tags": {"a", "b"}}}, restores

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        if self.restores:
            self.state = {"new default": 0, **state}


class Rounding(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        for each in self.state.values():
            each["exp_avg"] = each["exp_avg"].half().float()


def test_what_a_load_has_not_restored_is_named(run, caplog):
    def objects(seed, **more):
        return {"model": (model := network(seed)), "optimizer": Rounding(model.parameters()), **more}

    first = objects(0, good=Meter(1), lazy=Meter(1))
    train(first["model"], first["optimizer"], [0])
    run.save(1, **first)
    run.restore(**objects(1, good=Meter(0), lazy=Meter(0, restores=False)))
    (message,) = caplog.messages
    assert "optimizer['state'][0]['exp_avg']" in message and "lazy['seen']['count'] is not" in message
    assert "model" not in message.replace(str(run.folder), "") and "good" not in message


def test_a_hook_that_renames_keys_and_a_sampler_that_loads_later_are_no_mismatch(run, caplog):
    class Sampler(Meter):
        def __iter__(self):
            yield 0

    def rename(_module, state, *_):
        for key in list(state):
            state[key.replace("old", "new")] = state.pop(key)

    run.save(1, model=nn.ModuleDict({"old": (old := network(0))}), sampler=Sampler(1))
    model = nn.ModuleDict({"new": network(1)})
    model.register_load_state_dict_pre_hook(rename)
    run.restore(model=model, sampler=Sampler(0, restores=False))
    assert torch.equal(model["new"][0].weight, old[0].weight) and caplog.text == ""


def test_a_state_with_a_clock_in_it_still_resumes(run):
    meter = Meter(1)
    meter.state_dict = lambda: {"at": time.time()}
    run.save(1, meter=meter)
    assert run.restore(meter=meter).step == 1


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_the_last_finite_checkpoint_outlives_those_that_are_not(tmp_path, caplog, value):
    run, model = Run(tmp_path, keep=2), network()
    for step in range(1, 7):
        if step == 3:
            model[3].weight.data[2, 1] = value
        run.start(step, model=model).result(30) if step % 2 else run.save(step, model=model)
    assert run.names() == ["step-2", "step-5", "step-6"]
    assert caplog.text.count("model['3.weight'] has NaN or infinite values") == 1
    assert Run(tmp_path).restore(model=network()).step == 6
    assert caplog.text.count("NaN or infinite") == 2
    run.save(7, model=network())
    assert run.names() == ["step-6", "step-7"]


def test_a_save_that_sees_no_weights_does_not_make_a_step_finite(tmp_path):
    run, weight = Run(tmp_path, keep=1), nn.Parameter(torch.ones(2))
    for step in (1, 2):
        tracked = Tracked({})
        tracked.add_extra(Dict("found", {"w": weight}))
        run.manager.save(tracked, step=step, info={}, private=None, hooks=[])
        weight.data[0] = torch.nan
    (run := Run(tmp_path, keep=1)).restore()
    run.save(2)
    assert run.names() == ["step-1", "step-2"]


def test_large_weights_and_an_infinite_mask_are_fine(run, caplog):
    model = nn.Linear(300, 300).half()
    nn.init.constant_(model.weight, 60_000)
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    run.save(1, model=model, best={"loss": torch.tensor(torch.inf)})
    assert caplog.text == ""


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_large_array_does_not_hide_the_fields_around_it(zeros):
    values = [(before, zeros(1000), after) for before in "ab" for after in "ab"]
    assert len({digest_of_beginning(each, 500) for each in values}) == 4
