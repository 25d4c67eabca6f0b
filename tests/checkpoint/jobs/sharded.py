"""FSDP2 and other DTensors: saved by two ranks, then resumed by two and by three."""

import resource
from collections import defaultdict

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullStateDictConfig, StateDictType, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import ones as sharded_ones
from torch.testing._internal.two_tensor import TwoTensor

import preempt
from tests.checkpoint.helpers import frozen, network, train
from tests.checkpoint.jobs.common import RANK, SIZE, all_fail, main, run_in


class RowWise(torch.optim.Optimizer):
    """Has state that is not shaped like its parameter."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.dim() == 2:
                rows = self.state[p]["rows"] = self.state[p].get("rows", 1) + p.grad.square().sum(1, True)
                p.sub_(self.param_groups[0]["lr"] * p.grad / rows)


def build(seed, width=8, optimizer=torch.optim.Adam, shard=True):
    model = network(seed, width)
    if shard:
        mesh = init_device_mesh("cpu", (SIZE,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.1)}


def resumes_exactly():
    for optimizer in (torch.optim.Adam, RowWise):
        run = run_in(optimizer.__name__)
        first, second = build(0, optimizer=optimizer), build(1, optimizer=optimizer)
        assert run.restore(**first) is None
        assert not first["optimizer"].state
        train(**first, steps=range(3), rank=RANK)
        expected = frozen(**first)
        if RANK == 0:
            torch.save(expected, f"{optimizer.__name__}.pt")
        future = run.start(3, **first)
        bias = first["model"][3].bias.detach().to_local()
        kept = bias.clone()
        bias.zero_()
        path = future.result(60).path
        bias.copy_(kept)
        assert preempt.load(path, "model")["3.bias"].tolist() == expected["model", "3.bias"][1]
        run.restore(**second)
        assert frozen(**second) == expected
        for objects in (first, second):
            train(**objects, steps=range(3, 6), rank=RANK)
        assert frozen(**second) == frozen(**first)


def reshards():
    for optimizer in (torch.optim.Adam, RowWise):
        objects = build(1, optimizer=optimizer)
        run_in(optimizer.__name__).restore(**objects)
        assert frozen(**objects) == torch.load(f"{optimizer.__name__}.pt")
        train(**objects, steps=[3], rank=RANK)


def an_unsharded_checkpoint_is_split():
    run, whole, split = run_in(f"whole-{SIZE}"), build(0, shard=False), build(1)
    train(**whole, steps=[0])
    run.save(1, **whole)
    run.restore(**split)
    assert frozen(**split) == frozen(**whole)
    train(**split, steps=[1], rank=RANK)


def dtensors_in_a_dict():
    run, mesh, data = run_in("dict"), init_device_mesh("cpu", (SIZE,)), torch.arange(36.0).view(6, 6)
    if SIZE == 2:
        ema = defaultdict(list, columns=distribute_tensor(data, mesh, [Shard(1)]))
        run.save(1, state={"ema": ema, "all": distribute_tensor(data, mesh, [Replicate()])})
    state = {"all": (live := sharded_ones(6, 6, device_mesh=mesh, placements=[Shard(0)]))}
    run.restore(state=state)
    assert state["ema"]["columns"].placements == (Shard(1),)
    assert torch.equal(state["ema"]["columns"].full_tensor(), data)
    assert torch.equal(live.full_tensor(), data)


def stages_keep_their_own_tensors():
    mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("stage", "shard"))["shard"]
    run, blank = run_in("stages"), sharded_ones(4, device_mesh=mesh, placements=[Shard(0)])
    run.save(1, state={"w": blank * (RANK + 2)})
    run.restore(state={"w": blank})
    assert blank.to_local().tolist() == [RANK + 2] * 4


def replicas_of_a_shard_are_written_once():
    run, mesh = run_in("replicas"), init_device_mesh("cpu", (SIZE, 1))

    def make(scale):
        one = sharded_ones(20_000, device_mesh=mesh, placements=[Replicate(), Shard(0)])
        return {key: one * scale * key for key in range(8)}

    saved, state = run.start(1, state=make(1)).result(60), make(0)
    assert saved.bytes < 1.2 * 8 * 80_000
    assert all(path.stat().st_size for path in saved.path.rglob("*.distcp"))
    run.restore(state=state)
    assert frozen(state=state) == frozen(state=make(1))


def a_subclass_inside_an_optimizers_dtensor_stays_one():
    torch.serialization.add_safe_globals([TwoTensor])
    run, first, second = run_in("subclass"), build(0), build(1)
    weight = first["model"][0].weight
    pair = TwoTensor(*(torch.full_like(weight.to_local(), RANK + n) for n in (1, 5)))
    first["optimizer"].state[weight] = {
        "step": torch.ones(()),
        "pair": DTensor.from_local(pair, weight.device_mesh, weight.placements),
    }
    run.start(1, **first).result(60)
    run.restore(**second)
    loaded = second["optimizer"].state[second["model"][0].weight]["pair"].to_local()
    assert torch.equal(loaded.a, pair.a) and torch.equal(loaded.b, pair.b)


def fsdp1_resumes_exactly_in_each_mode():
    def make(seed, *mode, **options):
        torch.manual_seed(seed)
        layers = torch.nn.Sequential(
            torch.nn.Embedding(4999, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
        )
        layers[0] = FSDP(layers[0], device_id=torch.device("cpu"), **options)
        model = FSDP(layers, device_id=torch.device("cpu"), **options)
        FSDP.set_state_dict_type(model, *mode)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1111, 4321 + RANK])).square().sum().backward()
        optimizer.step()
        return [each.tolist() for each in (*model.parameters(), *model.buffers())]

    full, sharded, local = (StateDictType[f"{name}_STATE_DICT"] for name in ("FULL", "SHARDED", "LOCAL"))
    for name, (mode, options) in {
        "full": ([full], {}),
        "rank0": ([full, FullStateDictConfig(rank0_only=True)], {"use_orig_params": True}),
        "sharded": ([sharded], {}),
        "original": ([sharded], {"use_orig_params": True}),
        "mesh": ([sharded], {"device_mesh": init_device_mesh("cpu", (SIZE,))}),
        "local": ([local], {}),
    }.items():
        run, first, second = run_in(f"fsdp1-{name}"), make(0, *mode, **options), make(1, *mode, **options)
        step(**first)
        path = run.save(1, **first).path
        with FSDP.state_dict_type(first["model"], full):
            whole = first["model"].state_dict()
        if name != "local":
            torch.testing.assert_close(preempt.load(path, "model", rank=RANK), whole, rtol=0, atol=0)
        run.restore(**second)
        assert step(**second) == step(**first), name
    with all_fail("shards of FSDP1 whose places it does not record"):
        preempt.load(path, "model")
    with all_fail("model is whole in the checkpoint and in the shards of 2 ranks now"):
        run_in("fsdp1-full").restore(**make(0, sharded))


def frozen_shards_are_written_once_and_views_without_their_storage():
    mesh, flat = init_device_mesh("cpu", (SIZE,)), torch.arange(1e6) + RANK
    state = {
        "frozen": sharded_ones(1 << 20, device_mesh=mesh, placements=[Shard(0)]),
        "columns": DTensor.from_local(flat[100:112].view(4, 3), mesh, [Shard(1)]),
    }
    run = run_in("frozen")
    first, second = (run.save(step, state=state) for step in (1, 2))
    name = f"preempt/rank-{RANK}-tensors-1.bin"
    assert (first.path / name).samefile(second.path / name) and second.bytes < 1.01 * (4 << 20)
    found = preempt.load(second.path, "state")
    assert all(torch.equal(found[key], value.full_tensor()) for key, value in state.items())


def faults():
    with all_fail(r"model\['0.weight'\] has shape \(8, 4\) in the checkpoint and \(9, 4\) now"):
        run_in("Adam").restore(**build(0, width=9))
    run, mesh = run_in("faults"), init_device_mesh("cpu", (SIZE,))
    with all_fail("pending reduction"):
        run.restore(state={"sum": sharded_ones(2, device_mesh=mesh, placements=[Partial()])})
    with all_fail("state.w is not tracked on all ranks"):
        run.save(1, state={"w": sharded_ones(4, device_mesh=mesh, placements=[Shard(0)])} if RANK else {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if RANK == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    with all_fail(r"step-1: on rank 1, .*File too large: .*rank-1-tensors-1.bin"):
        run.save(1, state={"w": sharded_ones(1 << 20, device_mesh=mesh, placements=[Shard(0)])})
    assert run.names() == []


if SIZE == 2:
    main(
        resumes_exactly,
        dtensors_in_a_dict,
        stages_keep_their_own_tensors,
        replicas_of_a_shard_are_written_once,
        a_subclass_inside_an_optimizers_dtensor_stays_one,
        fsdp1_resumes_exactly_in_each_mode,
        frozen_shards_are_written_once_and_views_without_their_storage,
        faults,
    )
else:
    main(reshards, dtensors_in_a_dict, an_unsharded_checkpoint_is_split)
