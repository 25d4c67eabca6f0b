"""What trains under a memory limit also saves and resumes under it, and tensors keep their devices."""

import gc
import resource
import warnings
import weakref

import psutil
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import preempt
from preempt._checkpoint.disk import copy_buffer
from preempt._checkpoint.formats import format1
from preempt._checkpoint.formats.stored import Reader, is_stored, read_all
from preempt._checkpoint.save import memory
from tests.checkpoint.helpers import JOBS, frozen

MIB = 1 << 20


class Average:
    """Like many a script's own: it keeps a copy of the weights, and copies what it is given into that."""

    def __init__(self, model):
        self.shadow = [weight.detach().clone() for weight in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        for mine, saved in zip(self.shadow, state["shadow"], strict=True):
            mine.copy_(saved)


def limited(limit, stop_at, folder):
    """Trains 240 MiB of state, in tensors of 4 MiB, with room for 36 MiB more."""
    torch.optim.SGD([torch.ones(1)]).step()  # Its imports take memory too.
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.rand(MIB) for _ in range(12))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    average, extra = Average(model), {"replay": [torch.rand(MIB) for _ in range(24)]}
    with preempt.Guard(dir=folder, save_every_steps=2) as guard:
        used = psutil.Process().memory_info()
        now = {"RLIMIT_DATA": used.data, "RLIMIT_AS": used.vms, "RLIMIT_RSS": used.rss}[limit]
        resource.setrlimit(getattr(resource, limit), (now + (48 + 36) * MIB, resource.RLIM_INFINITY))
        guard.resume(model=model, optimizer=optimizer, average=average, extra=extra)
        while guard.steps < 4:
            for weight, shadow in zip(model, average.shadow, strict=True):
                weight.grad = extra["replay"][guard.steps]
                shadow.lerp_(weight.detach(), 0.5)
            optimizer.step()
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    print("sum", sum(shadow.sum().item() for shadow in average.shadow))


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["RLIMIT_DATA", "RLIMIT_AS", "RLIMIT_RSS"])
@pytest.mark.soak_cases("RLIMIT_DATA")
def test_a_job_with_no_room_for_a_copy_saves_and_resumes(sandbox, limit):
    outputs = []
    for stop_at, folder, code in ((3, "run", 75), (None, "run", 0), (None, "whole", 0)):
        process = sandbox.call(limited, limit, stop_at, folder, env={"MALLOC_ARENA_MAX": 1})
        assert process.wait() == code, process.output
        outputs.append(process.output)
    assert "does not fit in memory" in outputs[0] and "saved step 2" in outputs[0]
    assert "resumed at step 3" in outputs[1] and "not what was saved" not in outputs[1]
    assert outputs[1].partition("\nsum ")[2] == outputs[2].partition("\nsum ")[2] != ""


def test_a_copy_that_an_object_has_loaded_from_is_freed_with_no_garbage_collection(run):
    class Watched(Average):
        def load_state_dict(self, state):
            self.given = [weakref.ref(each) for each in state["shadow"]]
            super().load_state_dict(state)

    run.save(1, average=(average := Watched(torch.nn.Linear(64, 64))))
    gc.disable()
    try:
        run.restore(average=average)
        assert [each() for each in average.given] == [None, None]
    finally:
        gc.enable()


def test_a_limit_that_shows_only_as_the_copy_is_made_sends_the_state_to_disk(run, monkeypatch):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(copy_buffer.mmap, "mmap", refuse)
    future = run.start(1, state={"value": (value := torch.arange(1e6))})
    value.zero_()
    future.result(30)
    assert torch.equal(run.value(), torch.arange(1e6))


def test_an_object_that_clears_itself_as_it_loads_is_right_when_memory_is_tight(run, monkeypatch):
    class Clearing(Average):
        def load_state_dict(self, state):
            for mine, saved in zip(self.shadow, state["shadow"], strict=True):
                mine.zero_().add_(saved)

    first, second = (Clearing(torch.nn.Linear(1000, 1000)) for _ in range(2))
    run.save(1, average=first)
    monkeypatch.setattr(memory, "spare_memory", lambda: 0)
    run.restore(average=second)
    assert all(map(torch.equal, first.shadow, second.shadow))


def test_a_file_that_is_read_lazily_gives_what_torch_load_does(tmp_path):
    base, tied = torch.rand(60, 70), torch.rand(5000)
    state = {
        "plain": base,
        "view": base[3:].t(),
        "gaps": base[::2, ::3],
        "tied": [tied, tied],
        "conjugate": torch.rand(3000, dtype=torch.complex64).conj(),
        "small": torch.ones(3),
        "empty": torch.ones(0, 4),
        "half": torch.rand(9000).bfloat16(),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rare = {
            "subclass": TwoTensor(tied.detach(), torch.rand(5000)),
            "sparse": base.to_sparse(),
            "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
        }
        for name, tensor in {"none": tied, **rare}.items():
            torch.save({**state, name: tensor}, tmp_path / name)
            with torch.serialization.safe_globals([TwoTensor]):
                lazy = format1.open_file(tmp_path / name, files := Reader())
            assert name != "none" or is_stored(lazy["view"])
            if is_stored(lazy["view"]):
                lazy["view"].read_into(target := torch.empty(70, 57))
                assert torch.equal(target, state["view"])
            read = read_all(lazy)
            files.close()
            torch.testing.assert_close({key: read[key] for key in state}, state, rtol=0, atol=0)
            assert type(read[name]) is type(tensor) and repr(read[name]) == repr(tensor)
            assert read["tied"][0].data_ptr() == read["tied"][1].data_ptr()
            assert read["view"].data_ptr() == read["plain"][3].data_ptr()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_tensor_lr_stays_the_scripts_own_unless_training_replaces_it(tmp_path, replaced):
    def train(folder, stop_at=None):
        weight, lr = torch.nn.Parameter(torch.ones(3)), torch.tensor(0.5)
        optimizer = torch.optim.SGD([weight], lr)
        with preempt.Guard(dir=tmp_path / folder) as guard:
            guard.resume(optimizer=optimizer, state={"weight": weight})
            while guard.steps < 4:
                weight.grad = torch.ones(3)
                optimizer.step()
                if replaced:
                    optimizer.param_groups[0]["lr"] = lr / (guard.steps + 2)
                else:
                    lr.mul_(0.5)
                if guard.steps + 1 == stop_at:
                    guard.request_stop()
                guard.step()
        return frozen(optimizer=optimizer, state={"weight": weight})

    with pytest.raises(preempt.Preempted):
        train("stopped", stop_at=2)
    assert train("stopped") == train("whole")


@pytest.mark.slow
def test_every_tensor_returns_to_its_device(sandbox):
    pytest.importorskip("tests.support.acted_device", exc_type=ImportError)  # An older torch cannot act one.
    process = sandbox.start("python", JOBS / "devices.py", "acted")
    assert process.wait(300) == 0, process.output
