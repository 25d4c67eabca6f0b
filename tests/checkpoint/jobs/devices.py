"""Where tensors and generators are after a resume, on the kind of device that is its argument."""

import sys

import pytest
import torch

import preempt
from preempt._checkpoint.disk import transfer
from preempt._torch import rank_device
from tests.checkpoint.helpers import Run
from tests.support import acted_device

KIND = sys.argv[1]
if KIND == "acted":
    acted_device.install()
COUNT = torch.get_device_module(KIND).device_count()
LAST = COUNT - 1


def on(index):
    return torch.device(KIND, index % COUNT)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Offloading(torch.optim.Optimizer):
    """Keeps one statistic beside its parameter and one on the host, and leaves loading to torch."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["near"] = state.get("near", 0) + weight.grad
                state["far"] = state.get("far", 0) + weight.grad.cpu()
                weight -= (state["near"] + state["far"].to(weight.device)) * group["lr"]


def train(folder, index, stop_at=None):
    """Never calls set_device. Returns the devices and the values of all its tensors."""
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).to(on(index))
    lr = torch.tensor(0.5).to(on(index))
    optimizer = Offloading(model.parameters(), lr)
    extra = {"host": torch.zeros(2000), "other": torch.zeros(2000).to(on(index - 1))}
    holder = Holder(torch.zeros(2000).to(on(index)))
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=model, optimizer=optimizer, extra=extra, holder=holder)
        while guard.steps < 4:
            for weight in model.parameters():
                weight.grad = torch.empty_like(weight).uniform_()
            optimizer.step()
            lr.mul_(0.5)
            extra["new"] = extra.get("new", 0) + torch.empty(2000, device=on(index - 1)).uniform_()
            extra["other"] += extra["new"]
            holder.value = holder.value + torch.empty_like(holder.value).uniform_()
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    assert optimizer.param_groups[0]["lr"] is lr
    state = [value for each in optimizer.state.values() for value in each.values()]
    tensors = [*model.parameters(), *state, lr, *extra.values(), holder.value]
    return [(tensor.device, tensor.detach().cpu().tolist()) for tensor in tensors]


def every_tensor_and_generator_comes_back():
    with pytest.raises(preempt.Preempted):
        train("stopped", LAST, stop_at=2)
    assert train("stopped", LAST) == train("whole", LAST)
    assert rank_device.for_collectives(KIND) == LAST


def a_rank_may_return_on_another_device():
    with pytest.raises(preempt.Preempted):
        train("moved", LAST, stop_at=2)
    assert train("moved", max(LAST - 2, 0)) == train("unmoved", max(LAST - 2, 0))


def a_checkpoint_from_a_device_is_read_on_the_host():
    transfer.CHUNK = 1000
    weights = torch.rand(50, 70)
    state = {"a": (a := weights.to(on(LAST))), "view": a[3:].t(), "host": weights, "empty": a[:0].clone()}
    run = Run("plain")
    for path in (run.save(1, state=state).path, run.start(2, state=state).result(30).path):
        loaded = preempt.load(path, "state")
        assert all(torch.equal(loaded[key], value.cpu()) for key, value in state.items())
    run.restore(state=(restored := {"a": torch.empty_like(a)}))
    assert all(torch.equal(restored[key].cpu(), value.cpu()) for key, value in state.items())


def small_tensors_in_a_long_list_return_to_their_devices():
    def make(first):
        base = torch.arange(first, first + 4.0).to(on(LAST))
        rows = [(torch.full((2,), first + n).to(on(n)), torch.tensor(n), n) for n in range(300)]
        return [*rows, (base, base[2:], 0)]

    run, saved = Run("long"), make(5)
    run.save(1, state={"value": saved})
    found = run.value()
    for before, after in zip(saved, found, strict=True):
        assert [(t.device, t.cpu().tolist()) for t in after[:2]] == [
            (t.device, t.cpu().tolist()) for t in before[:2]
        ]
    assert found[-1][1].data_ptr() == found[-1][0][2:].data_ptr()
    assert all(row[0].is_cpu for row in preempt.load(run.folder / "step-1", "state")["value"])


def frozen_weights_are_shared_by_their_contents():
    transfer.CHUNK = 100_000
    model = torch.nn.Linear(600, 600).requires_grad_(False).to(on(LAST))
    run, name = Run("frozen", keep=4), "preempt/state-tensors-1.bin"
    paths = [run.save(1, model=model).path, run.start(2, model=model).result(30).path]
    model.weight.data[-1].mul_(2)
    paths.append(run.start(3, model=model).result(30).path)
    assert [(path / name).stat().st_nlink for path in paths] == [2, 2, 1]
    run.restore(model=(other := torch.nn.Linear(600, 600).to(on(LAST))))
    assert torch.equal(other.weight.detach().cpu(), model.weight.cpu())


def a_start_copies_nothing_to_the_host_and_a_save_only_small_pieces():
    transfer.CHUNK = 1000
    run, state = Run("pieces"), {"a": torch.rand(100_000).to(on(1))}
    acted_device.to_host.clear()
    run.restore(state=state)
    assert acted_device.to_host == []
    run.save(1, state=state)
    assert (max(acted_device.to_host), sum(acted_device.to_host)) == (1000, 400_000)


def the_device_is_chosen_once():
    small, large = torch.zeros(1).to(on(0)), torch.zeros(9).to(on(2))
    rank_device.choose([small, large])
    torch.acted.set_device(1)
    assert (rank_device.own(KIND), rank_device.for_collectives(KIND)) == (2, 2)
    rank_device.choose([small.to(on(1)), large])  # The script's own choice wins, if it has tensors there.
    assert (rank_device.own(KIND), rank_device.for_collectives(KIND)) == (1, 1)
    torch.acted.set_device(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "3")
        rank_device.choose([])
        assert rank_device.for_collectives(KIND) == 3
        patch.setattr(torch.acted, "memory_allocated", lambda index: 512 * (index == 0))
        assert rank_device.for_collectives(KIND) == 3
        rank_device.choose([])
        assert rank_device.for_collectives(KIND) == 0


every_tensor_and_generator_comes_back()
a_rank_may_return_on_another_device()
a_checkpoint_from_a_device_is_read_on_the_host()
small_tensors_in_a_long_list_return_to_their_devices()
frozen_weights_are_shared_by_their_contents()
if KIND == "acted":
    a_start_copies_nothing_to_the_host_and_a_save_only_small_pieces()
    the_device_is_chosen_once()
