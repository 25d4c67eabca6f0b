"""DDP, ZeRO and per-rank state: saved by two ranks, then resumed by two and by three."""

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor

from preempt._checkpoint.markers import per_rank
from tests.checkpoint.helpers import frozen, network, train
from tests.checkpoint.jobs.common import RANK, SIZE, everyones, main, run_in


def build(seed, *, zero, broadcast=True):
    model = DistributedDataParallel(network(seed), broadcast_buffers=broadcast)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "rate": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    }


def work(steps, model, optimizer, rate):
    for step in steps:
        train(model, optimizer, [step], RANK)
        rate.step()


def resumes_exactly():
    for zero, broadcast in ((False, True), (False, False), (True, True)):
        run = run_in(f"ddp-{zero}-{broadcast}")
        first, second = (build(seed, zero=zero, broadcast=broadcast) for seed in (0, 1))
        assert run.restore(**first) is None
        work(range(3), **first)
        run.start(3, **first).result(60)
        run.restore(**second)
        assert frozen(**second) == frozen(**first)
        means = everyones(second["model"].module[1].running_mean.tolist())
        assert means[0] != means[1]
        for objects in (first, second):
            work(range(3, 6), **objects)
        assert frozen(**second) == frozen(**first)


def replicas_are_written_once_and_differences_by_each():
    def make():
        model = torch.nn.Linear(300, 300)
        model.register_buffer("mask", torch.ones(300, 300))
        model.register_buffer("seen", torch.zeros(5000))
        return model

    run, first, second = run_in("once"), DistributedDataParallel(make()), make()
    first.module.seen[-1] = RANK
    unmarked = {"loss": RANK, "weights": torch.full((5000,), RANK)}
    lopsided = {"best": 1} if RANK == 0 else {}
    saved = run.save(1, model=torch.compile(first, backend="eager"), unmarked=unmarked, lopsided=lopsided)
    assert saved.bytes < 1.3 * 2 * first.module.weight.nbytes
    objects = {"model": second, "unmarked": {}, "lopsided": {}}
    run.restore(**objects)
    assert frozen(**objects) == frozen(model=first, unmarked=unmarked, lopsided=lopsided)


def one_element_that_differs_comes_back():
    def make(rank):
        tensors = {kind: torch.zeros(300, 300) for kind in ("plain", "sparse", "wrapped")}
        for tensor in tensors.values():
            tensor[123, 45] = rank
        wrapped = TwoTensor(torch.zeros(300, 300), tensors["wrapped"])
        return {**tensors, "sparse": tensors["sparse"].to_sparse(), "wrapped": wrapped}

    torch.serialization.add_safe_globals([TwoTensor])
    run, state = run_in("element"), {}
    for save in (run.save, lambda *args, **objects: run.start(*args, **objects).result(60)):
        save(1, state=make(RANK))
        run.restore(state=state)
        found = state["plain"], state["sparse"].to_dense(), state["wrapped"].b
        assert [tensor[123, 45] for tensor in found] == [RANK] * 3


def one_ranks_bad_weights_and_bad_load_are_named():
    run, model = run_in("checks"), torch.nn.Linear(2, 2)
    model.bias.data[0] = torch.nan if RANK else 0
    run.save(1, expert=model)

    def spoil(*_):
        model.weight.data.mul_(1 + RANK)

    model.register_load_state_dict_post_hook(spoil)
    run.restore(expert=model)


def marked_state_goes_to_its_rank():
    run, state = run_in("marked"), {}
    if SIZE == 2:
        run.save(1, private=RANK, state=per_rank({"rank": RANK}))
    found = run.restore(state=per_rank(state))
    assert (state, found.private, found.world_size) == ({"rank": RANK % 2}, RANK if SIZE == 2 else 0, 2)


def zero_is_dealt_out_again():
    plain, merged, zero = (build(1, zero=zero) for zero in (False, False, True))
    run_in("ddp-False-True").restore(**plain)
    run_in("ddp-True-True").restore(**merged)
    run_in("ddp-True-True").restore(**zero)
    assert frozen(**merged) == frozen(**plain)
    assert sum(everyones(len(zero["optimizer"].optim.state))) == 6
    for objects in (plain, zero):
        work(range(3, 5), **objects)
    assert frozen(model=zero["model"]) == frozen(model=plain["model"])


if SIZE == 2:
    main(
        resumes_exactly,
        replicas_are_written_once_and_differences_by_each,
        one_element_that_differs_comes_back,
        one_ranks_bad_weights_and_bad_load_are_named,
        marked_state_goes_to_its_rank,
    )
else:
    main(marked_state_goes_to_its_rank, zero_is_dealt_out_again)
