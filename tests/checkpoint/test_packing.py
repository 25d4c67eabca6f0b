"""Long containers of small values come back exactly, whether they are named in resume() or found."""

import dataclasses
import gc
import pickle
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import preempt
from preempt._checkpoint.encoding import packing
from preempt._checkpoint.encoding.codec import Encoder
from preempt._checkpoint.encoding.digests import digest
from preempt._checkpoint.encoding.safe_pickle import Maker, SafePickler, SafeUnpickler
from preempt.errors import CheckpointError

LONG = 300
Transition = namedtuple("Transition", "before action after")


@dataclasses.dataclass
class Row:
    step: int
    loss: float


@dataclasses.dataclass
class Launcher:
    command: str

    def __call__(self):
        raise AssertionError("a checkpoint has run code")


class Memory:
    def __init__(self, items=()):
        self.items = deque(items, maxlen=LONG)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


SHAPES = {
    "dicts": lambda n: {"step": n, "loss": n / 7},
    "numpy scalars": lambda n: (np.float32(n / 7), np.float16(n), np.uint64(2**64 - 1), np.bool_(n % 2)),
    "a NaN's bits": lambda n: np.array([0x7F800001 + n], np.uint32).view(np.float32)[0],
    "small arrays": lambda n: Transition(np.full((2, 3), n, ">i2"), n, np.array(n)),
    "larger arrays": lambda n: np.full((40, 30), n, np.float32).T,
    "tensors": lambda n: [torch.full((3,), n, dtype=torch.bfloat16), torch.tensor(n)],
    "dataclasses": lambda n: Row(n, n / 7),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_container_is_one_leaf_and_comes_back(run, shape, caplog):
    memory = Memory(map(SHAPES[shape], range(LONG)))
    assert type(Encoder().encode("memory", memory.state_dict())) is packing.Packed
    run.start(1, memory=memory).result(30)
    run.restore(memory=(found := Memory()))
    assert digest(found.items) == digest(memory.items) and found.items.maxlen == LONG
    assert "not what was saved" not in caplog.text


def test_objects_that_long_containers_share_are_shared_again(run):
    frames = [np.full(200, n, np.float32) for n in range(LONG + 1)]
    run.save(1, state={"value": {"before": frames[:-1], "after": frames[1:], "last": frames[-1]}})
    found = run.value()
    assert found["before"][1] is found["after"][0] and found["last"] is found["after"][-1]
    found["last"] += 1
    assert found["after"][-1][0] == LONG + 1


def test_a_models_state_in_a_long_dict_keeps_its_versions(run):
    state = torch.nn.Sequential(*(torch.nn.BatchNorm1d(1) for _ in range(LONG // 4))).state_dict()
    run.save(1, state={"value": state})
    assert type(run.value()) is OrderedDict and run.value()._metadata == state._metadata


def test_references_into_a_long_list_stay_good(run):
    def make(value):
        return {"rows": [{"seen": [value]} for _ in range(LONG)], "sums": [torch.tensor(value)] * LONG}

    saved = make(1)
    saved["rows"][8]["seen"].append(2)
    run.save(1, state=saved)
    for state, keeps_a_reference in ((make(0), True), (make(0), False)):
        rows, inner = state["rows"], state["rows"][7]["seen"] if keeps_a_reference else [1]
        run.restore(state=state)
        assert (rows, inner) == (saved["rows"], [1])
    run.restore(state=(state := {"rows": [{"seen": []}] * LONG}))
    assert state["rows"] == saved["rows"]


@pytest.mark.parametrize("kind", [list, deque])
def test_a_dict_lets_go_of_its_old_arrays_before_the_new_ones_are_read(run, kind):
    def make(value):
        return {"frames": kind(np.full(20_000, value, np.uint8) for _ in range(LONG))}

    run.save(1, state=make(1))
    tracemalloc.start()
    try:
        state = make(0)
        frames, size = state["frames"], tracemalloc.get_traced_memory()[0]
        run.restore(state=state)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * size
    finally:
        tracemalloc.stop()
    assert state["frames"] is frames and len(frames) == LONG and frames[-1][0] == 1


def test_a_list_that_training_has_taken_out_of_a_dict_keeps_its_items(run):
    run.save(1, state={"samples": None, "losses": [0.5] * LONG})
    samples = list(range(LONG))
    run.restore(state=(state := {"samples": samples, "losses": []}))
    assert state["samples"] is None and len(samples) == LONG


def test_items_that_refer_to_each_other_come_back(run):
    def make():
        nodes = [{"number": n} for n in range(LONG)]
        for node in nodes:
            node["first"], node["all"] = nodes[0], nodes
        return {"nodes": nodes}

    assert run.restore(state=make()) is None
    run.save(1, state=make())
    run.restore(state=(state := make()))
    assert state["nodes"][7]["all"] is state["nodes"] and state["nodes"][7]["first"] is state["nodes"][0]


def test_a_weight_in_a_long_list_stays_the_optimizers(run):
    run.save(1, state={"value": [*range(LONG), torch.nn.Parameter(torch.ones(2)), 0]})
    weight = torch.nn.Parameter(torch.zeros(2))
    run.restore(state=(state := {"value": [*range(LONG), weight, 0]}))
    assert state["value"][LONG] is weight and weight.tolist() == [1, 1]


@pytest.mark.parametrize("is_linked", [False, True])
def test_equal_items_with_another_pickle_are_no_mismatch(run, caplog, is_linked):
    class Counting(Memory):
        def state_dict(self):
            return {"step": 3, "items": self.items}  # After a load, the items have a "step" of their own.

    memory = Counting(map(SHAPES["dicts"], range(LONG)))
    memory.items[0]["all"] = memory.items if is_linked else None
    run.save(1, memory=memory)
    run.restore(memory=(found := Counting()))
    assert len(found.items) == LONG and caplog.text == ""


def test_an_item_that_an_object_does_not_restore_is_named(run, caplog):
    class Forgetful(Memory):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.items[200]["loss"] = 0.0

    run.save(1, memory=Memory(map(SHAPES["dicts"], range(LONG))))
    run.restore(memory=Forgetful())
    assert "[200]['loss'] is not what was saved" in caplog.text


@pytest.mark.parametrize(
    "value", [print, Counter(), np.dtype("f"), torch.ones(1)], ids=lambda v: type(v).__name__
)
def test_a_pickle_that_names_anything_else_is_refused(value):
    with pytest.raises(CheckpointError, match="which ours never do"):
        SafeUnpickler(pickle.dumps(value), {}).load()
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((Maker("dataclass", f"{__name__}:Launcher"), ()), "not defined"),
        ((Maker("value"), ("dataclass", (f"{__name__}:Launcher", {}))), "packed Launcher"),
        ((Maker("namedtuple", "pathlib:Path"), ((),)), "not defined"),
        ((Maker("array", "O", (1,)), (bytes(8),)), "OBJECT array"),
        ((Maker("value"), ("numpy_scalar", ("O", "00" * 8))), "array of objects"),
    ],
)
def test_a_pickle_cannot_make_what_could_run_code(call, message):
    class Forger(SafePickler):
        def reducer_for(self, cls):
            return lambda *_: call

    with pytest.raises((CheckpointError, ValueError), match=message):
        packing.unpickler([Forger().dumps(object())], []).load()


def test_a_dataclass_that_can_be_called_is_saved_without_packing(run):
    run.save(1, state={"value": [Launcher("a")] * LONG})
    assert run.value() == [Launcher("a")] * LONG


def train(folder, make, stop_at=None, *, holds_settings=False):
    settings, memory, columns = {"steps": 0}, deque(maxlen=2 * LONG), {"a": [], "b": []}
    newest = episode = None
    with preempt.Guard(dir=folder) as guard:
        guard.resume()
        while guard.steps < 4:
            if newest is not None:  # These changes must show in all that hold the two.
                newest["age"] += 1
                episode.append(guard.steps)
            settings["steps"] += 1
            episode = [make(guard.steps)]
            for n in range(LONG):
                newest = {"age": 0, "item": make(n), "episode": episode}
                memory.append((newest, settings) if holds_settings and n == 5 else newest)
                columns["a"].append(newest)
                columns["b"].append(newest["item"])
            if guard.steps + 1 == stop_at:
                guard.request_stop()
            guard.step()
    assert columns["a"][LONG]["item"] is columns["b"][LONG] or type(columns["b"][0]) is not dict
    return digest([memory, columns])


@pytest.mark.parametrize(("shape", "holds_settings"), [*((each, False) for each in SHAPES), ("dicts", True)])
def test_long_containers_that_the_guard_finds_go_on_exactly(tmp_path, shape, holds_settings):
    with pytest.raises(preempt.Preempted):
        train(tmp_path / "stopped", SHAPES[shape], 3, holds_settings=holds_settings)
    is_packed = b"packed\x94K" in (tmp_path / "stopped/step-3/preempt/state.bin").read_bytes()
    assert is_packed != holds_settings
    found, expected = (
        train(tmp_path / name, SHAPES[shape], holds_settings=holds_settings) for name in ("stopped", "whole")
    )
    assert found == expected


def test_namespaces_that_refer_to_each_other_are_not_packed():
    root = SimpleNamespace(children=[])
    root.children += [SimpleNamespace(parent=root) for _ in range(LONG)]
    with pytest.raises(packing.Unpackable):
        packing.pack([root, *root.children])


def test_a_long_container_keeps_its_factories_and_the_memory_that_its_arrays_share(run):
    def build():
        tensors = [torch.zeros(2) for _ in range(LONG)]
        tables = [defaultdict(lambda: 0.5) for _ in range(LONG)]
        return tensors, {"rows": [each.numpy() for each in tensors], "tables": tables}

    _, state = build()
    state["rows"][0] += 1
    run.save(1, state=state)
    tensors, state = build()
    run.restore(state=state)
    assert tensors[0].tolist() == [1, 1] and state["tables"][0]["new"] == 0.5


def activation(x):
    return x


def test_an_allowed_function_comes_back_and_does_not_keep_others_from_being_read(run):
    with torch.serialization.safe_globals([activation]):
        path = run.save(
            1, state={"function": activation, "w": torch.ones(2)}, other={"w": torch.ones(1)}
        ).path
        run.restore(state=(found := {}), other={})
    assert found["function"] is activation
    assert preempt.load(path, "other") == {"w": 1}
    with pytest.raises(CheckpointError, match=r"state\['function'\].*add_safe_globals"):
        preempt.load(path, "state")
