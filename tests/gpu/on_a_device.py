"""Trainings under `torch.set_default_device`, on the kind of device that is the first argument.

The other arguments name the checks. The device `acted` has no backward pass, so the steps do without one.
"""

import contextlib
import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import preempt
from tests.support import acted_device

KIND = sys.argv[1]
if KIND == "acted":
    acted_device.install()
    os.environ["PREEMPT_IGNORE"] = "generators,to_host"  # The guard would take these for the script's state.
torch.set_default_device(KIND)


def noise(size):
    return torch.empty(size).uniform_()


class Numbers(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index


class ShuffledOnTheDevice(Sampler):
    def __iter__(self):
        keys = noise(8).tolist()
        return iter(sorted(range(8), key=keys.__getitem__))


class DrawnOnTheDevice(IterableDataset):
    """The step at which `resumes_exactly` stops is in the middle of its second block."""

    def __iter__(self):
        for size in (2, 6):
            yield from noise(size).tolist()


LOADERS = {
    "in order": lambda: DataLoader(Numbers(), 2, collate_fn=sum),
    "sampler": lambda: DataLoader(Numbers(), 2, sampler=ShuffledOnTheDevice(), collate_fn=sum),
    "stream": lambda: DataLoader(DrawnOnTheDevice(), 2, collate_fn=sum),
    "list": lambda: [noise(4) for _ in range(4)],
}


def train(folder, loader_name, stop_at=None):
    """Only the model is given to `resume()`. The guard has to find `total` and `table`."""
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(4, 1), LOADERS[loader_name]()
    total, table = torch.zeros(4), torch.zeros(50_000)
    with preempt.Guard(dir=folder) as guard:
        guard.resume(model=model)
        for _ in guard.epochs(2):
            for batch in guard.batches(loader):
                total = total * 0.5 + noise(4) * batch
                table += noise(50_000)
                model.weight.data.add_(total)
                if guard.steps + 1 == stop_at:
                    guard.request_stop()
                guard.step()
    return [(tensor.device, tensor.tolist()) for tensor in (model.weight, total, table)]


def resumes_exactly():
    for name in LOADERS:
        with pytest.raises(preempt.Preempted):
            train(f"stopped {name}", name, stop_at=6)
        assert train(f"stopped {name}", name) == train(f"whole {name}", name), name


def tells_other_data_apart():
    def start(offset):
        torch.manual_seed(0)
        model, data = torch.nn.Linear(4, 1), noise((3, 5000)) + offset
        with pytest.raises(preempt.Preempted), preempt.Guard(dir="data") as guard:
            guard.resume(model=model)
            for _ in guard.batches(data):
                guard.request_stop()
                guard.step()
        return guard.steps

    assert [start(0), start(0), start(1)] == [1, 2, 1]


@contextlib.contextmanager
def without_synchronizing():
    if KIND == "acted":
        acted_device.to_host.clear()
        yield
        assert acted_device.to_host == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def an_idle_step_does_not_synchronize():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.5))
    rows = [noise(4) for _ in range(8)]
    for number, loader in enumerate([rows, DataLoader(rows, None), (row for row in rows)]):
        with preempt.Guard(dir=f"run-{number}") as guard, contextlib.ExitStack() as watch:
            guard.resume(model=model, optimizer=optimizer)
            for batch in guard.batches(loader):
                model.weight.data.add_(batch)
                guard.step()
                if guard.steps == 1:
                    watch.enter_context(without_synchronizing())
                elif guard.steps == len(rows):
                    watch.close()
        assert guard.steps == len(rows)


def capture():
    return acted_device.capture() if KIND == "acted" else torch.cuda.graph(torch.cuda.CUDAGraph())


def a_stop_waits_for_the_end_of_a_capture():
    model, total = torch.nn.Linear(4, 1), torch.zeros(4)
    with pytest.raises(preempt.Preempted), preempt.Guard(dir="captured step") as guard:
        guard.resume(model=model)
        while guard.steps < 5:
            is_captured = guard.steps == 2
            with capture() if is_captured else contextlib.nullcontext():
                total += 1
                if is_captured:
                    guard.request_stop()
                guard.step()
    assert guard.steps == 4


def a_loop_inside_a_capture_is_left_alone():
    model, total = torch.nn.Linear(4, 1), torch.zeros(4)
    with preempt.Guard(dir="captured loop") as guard:
        guard.resume(model=model)
        with capture():
            for _ in range(2):
                total += 1
                guard.step()
        while guard.steps < 4:
            guard.step()
    assert guard.steps == 4


for check in sys.argv[2:]:
    globals()[check]()
