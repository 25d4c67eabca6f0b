import copy
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import preempt
from preempt._checkpoint.markers import per_rank
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import batch, frozen, network, train


def test_local_state_shares_its_tensors():
    model = network()
    state = Tracked({"model": per_rank(model)}).local_state()
    assert state["model"]["0.weight"].data_ptr() == model[0].weight.data_ptr()


def workload(seed):
    model = nn.Sequential(network(seed), nn.Linear(5, 5), nn.Linear(5, 5))
    model[2].weight = model[1].weight
    temperature = nn.Parameter(torch.rand(()))
    optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": [temperature]}], lr=0.1)
    stages = [
        lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (4 - n)),
        lr_scheduler.MultiStepLR(optimizer, [3]),
    ]
    return {
        "extra": {"temperature": temperature, "losses": []},
        "optimizer": optimizer,
        "model": model,
        "schedule": lr_scheduler.SequentialLR(optimizer, stages, [2]),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "ema": swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)),
    }


def work(steps, extra, optimizer, model, schedule, plateau, scaler, ema):
    for step in steps:
        optimizer.zero_grad()
        loss = (model(batch(step)) * extra["temperature"]).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        plateau.step(loss.item())
        ema.update_parameters(model)
        extra["losses"].append(np.float32(loss.item()))


@pytest.mark.parametrize("stop", [0, 3])
def test_a_resumed_workload_equals_one_that_never_met_us(run, stop):
    undisturbed = workload(0)
    work(range(7), **undisturbed)

    first = workload(0)
    rng = torch.get_rng_state()
    assert run.restore(**first) is None
    assert torch.equal(rng, torch.get_rng_state())
    work(range(stop), **first)
    run.save(stop, **first)
    second = workload(1)
    run.restore(**second)
    for objects in (first, second):
        work(range(stop, 7), **objects)
        assert frozen(**objects) == frozen(**undisturbed)
    assert second["model"][1].weight is second["model"][2].weight


def test_tied_weights_are_written_once(run):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000))
    model[1].weight = model[0].weight
    assert run.save(1, model=model).bytes < 1.2 * model[0].weight.nbytes


def test_compile_wrappers_come_and_go(run):
    def variants(seed):
        inside = network(seed)
        inside[1] = torch.compile(inside[1], backend="eager")
        return [network(seed), torch.compile(network(seed), backend="eager"), inside]

    for saved in variants(0):
        path = run.save(1, model=saved).path
        network().load_state_dict(preempt.load(path, "model"))
        for model in variants(1):
            run.restore(model=model)
            assert frozen(model=model) == frozen(model=network(0))


def test_float32_moments_of_a_bfloat16_model_are_not_rounded(run):
    def make():
        return torch.optim.SGD([nn.Parameter(torch.ones(2, dtype=torch.bfloat16))])

    first, second = make(), make()
    first.state[first.param_groups[0]["params"][0]]["master"] = torch.tensor([1.0001, 2.0001])
    run.save(1, optimizer=first)
    run.restore(optimizer=second)
    assert frozen(optimizer=second) == frozen(optimizer=first)


def test_lazy_layers_take_their_shapes_from_the_checkpoint(run):
    first, second = nn.LazyLinear(2), nn.LazyLinear(2)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (first, second)]
    assert run.restore(optimizer=optimizers[0], model=first) is None
    run.save(0, optimizer=optimizers[0], model=first)
    run.restore(optimizer=optimizers[0], model=first)
    train(first, optimizers[0], [0])
    run.save(1, optimizer=optimizers[0], model=first)
    run.restore(optimizer=optimizers[1], model=second)
    assert frozen(m=second, o=optimizers[1]) == frozen(m=first, o=optimizers[0])


class Growing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("seen", torch.ones(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_layer_that_resizes_itself_on_loading_may(run):
    run.save(1, model=nn.Sequential(Growing(3)))
    run.restore(model=(model := nn.Sequential(Growing(0))))
    assert model[0].seen.tolist() == [1, 1, 1]


def test_a_stateful_loader_is_not_started_by_the_checks(run):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(range(9), shuffle=True)
    rng = torch.get_rng_state()
    run.restore(loader=loader)
    assert torch.equal(rng, torch.get_rng_state())


def test_references_into_a_dict_stay_good(run):
    def make(n):
        counts = defaultdict(lambda: 7, {n: n})
        return {"list": [n] * n, "inner": {"t": torch.full((2,), n), "a": np.full(2, n)}, "counts": counts}

    run.save(1, state=make(3))
    state = {**make(1), "stale": 0}
    history, tensor, array = state["list"], state["inner"]["t"], state["inner"]["a"]
    run.restore(state=state)
    assert (history, tensor.tolist(), array.tolist()) == ([3, 3, 3], [3, 3], [3, 3])
    assert list(state) == ["list", "inner", "counts"]
    assert state["counts"] == {3: 3}
    assert state["counts"]["new"] == 7


def test_refilling_a_dict_never_writes_through_an_alias(run):
    best = copy.deepcopy(network(1).state_dict())
    run.save(1, model=network(0), state={"best": best, "sums": [torch.zeros(1), torch.ones(1)]})
    model = network(2)
    state = {"best": model.state_dict(), "sums": [torch.empty(1)] * 2}
    run.restore(model=model, state=state)
    assert frozen(model=model) == frozen(model=network(0))
    assert frozen(best=state["best"]) == frozen(best=best)
    assert [total.item() for total in state["sums"]] == [0, 1]


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise KeyError("epoch")


def adam(width=8):
    return torch.optim.Adam(network(width=width).parameters())


MISFITS = [
    (
        {"model": network(width=9)},
        r"model\['0.weight'\] has shape \(8, 4\) in the checkpoint and \(9, 4\) now",
    ),
    ({"model": network().append(nn.Linear(1, 1))}, "checkpoint lacks '4.weight', '4.bias' of model"),
    ({"model": network()[:3]}, "checkpoint has '3.weight', '3.bias', which model lacks"),
    ({"model": {}}, "model is a module in the checkpoint and a dict now"),
    ({"optimizer": adam(9)}, r"parameter 0 of optimizer has shape \(8, 4\) in the checkpoint and \(9, 4\)"),
    ({"optimizer": torch.optim.SGD(network().parameters())}, "Adam in the checkpoint and SGD now"),
    ({"optimizer": torch.optim.Adam(network()[0].parameters())}, r"\[6\] parameters .* and \[2\] now"),
    ({"extra": {"t": nn.Parameter(torch.ones(3))}}, r"extra\['t'\] has shape \(2,\) .* and \(3,\) now"),
    ({"scheduler": {}}, "nothing for 'scheduler'"),
    ({"optimizer": None}, r"holds 'optimizer', which resume\(\) was not given"),
]


@pytest.mark.parametrize(("change", "message"), MISFITS)
def test_a_misfit_is_named_and_changes_nothing(run, change, message):
    for step in (1, 2):
        run.save(step, model=network(), optimizer=adam(), extra={"t": torch.ones(2)})
    objects = {"model": network(1), "optimizer": adam(), "extra": {}, **change}
    objects = {name: obj for name, obj in objects.items() if obj is not None}
    files, state = run.snapshot(), frozen(**objects)
    with pytest.raises(CheckpointError, match=f"{run.folder}/step-2.*{message}"):
        run.restore(**objects)
    assert (run.snapshot(), frozen(**objects)) == (files, state)


def test_an_object_that_refuses_its_state_is_named(run):
    run.save(1, clock=Picky())
    with pytest.raises(CheckpointError, match=r"step-1.*clock refused its state: KeyError: 'epoch'"):
        run.restore(clock=Picky())
