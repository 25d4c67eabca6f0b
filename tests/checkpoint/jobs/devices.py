"""Where tensors and generators are after a resume, on the kind of device that is its argument."""

import sys

import pytest
import torch

import preempt
from preempt import _device
from preempt.checkpoint import transfer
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
    assert _device.for_collectives(KIND) == LAST


def a_rank_may_return_on_another_device():
    with pytest.raises(preempt.Preempted):
        train("moved", LAST, stop_at=2)
    assert train("moved", max(LAST - 2, 0)) == train("unmoved", max(LAST - 2, 0))


def a_checkpoint_from_a_device_is_a_plain_torch_file():
    transfer.CHUNK = 1000
    weights = torch.rand(50, 70)
    state = {"a": (a := weights.to(on(LAST))), "view": a[3:].t(), "host": weights, "empty": a[:0].clone()}
    run = Run("plain")
    for path in (run.save(1, state=state).path, run.start(2, state=state).result(30).path):
        loaded = torch.load(path / "preempt/state.pt", map_location="cpu", weights_only=True)["state"]
        assert all(torch.equal(loaded[key], value.cpu()) for key, value in state.items())
    run.restore(state=(restored := {"a": torch.empty_like(a)}))
    assert all(torch.equal(restored[key].cpu(), value.cpu()) for key, value in state.items())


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
    _device.choose([small, large])
    torch.acted.set_device(1)
    assert (_device.own(KIND), _device.for_collectives(KIND)) == (2, 2)
    _device.choose([small.to(on(1)), large])  # The script's own choice wins, if it has tensors there.
    assert (_device.own(KIND), _device.for_collectives(KIND)) == (1, 1)
    torch.acted.set_device(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "3")
        _device.choose([])
        assert _device.for_collectives(KIND) == 3
        patch.setattr(torch.acted, "memory_allocated", lambda index: 512 * (index == 0))
        assert _device.for_collectives(KIND) == 3
        _device.choose([])
        assert _device.for_collectives(KIND) == 0


every_tensor_and_generator_comes_back()
a_rank_may_return_on_another_device()
a_checkpoint_from_a_device_is_a_plain_torch_file()
if KIND == "acted":
    a_start_copies_nothing_to_the_host_and_a_save_only_small_pieces()
    the_device_is_chosen_once()
