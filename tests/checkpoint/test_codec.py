import argparse
import dataclasses
import datetime
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import preempt
from preempt._checkpoint.encoding import packing
from preempt._checkpoint.encoding.codec import decode
from preempt.errors import CheckpointError

Point = namedtuple("Point", "x y")


class Phase(enum.IntEnum):
    WARM = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float
    where: Path


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Opaque:
    pass


SHARED = torch.arange(4.0)
VALUES = [
    *(None, True, -0.0, float("inf"), 2j, 2**70, -(2**5000), "", "é\ud800", b"", b"\xff", bytearray(b"a")),
    *((), [], {}, {1: (2, [3])}, {(1, 2): 3}, {Path("a"): 1}, {np.int64(3): 1}, {"__preempt__": "path"}),
    *({1}, frozenset({(1, 2)}), range(1, 9, 2), deque([1.5], maxlen=3), OrderedDict(b=1, a=2)),
    *(Counter({3: 2}), defaultdict(list, a=[np.float32(1)]), Path("/a b"), Decimal("0.10"), Fraction(1, 3)),
    *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.date(2020, 1, 2)),
    *(datetime.timedelta(1, 2, 3), argparse.Namespace(lr=0.1), SimpleNamespace(a=Path("b"))),
    *(
        np.float64(0.1),
        np.float16(3),
        np.bool_(True),
        np.str_("ab"),
        np.str_(""),
        np.datetime64("2020-01-02"),
    ),
    *(np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 3)), np.array(["a", "bc"])),
    *(np.array([(1, 2.5)], [("a", "i2"), ("b", ">f8")]), np.array([None, [1]], object)),
    *(np.broadcast_to(np.ones(1), 3), (SHARED, SHARED.numpy()), SHARED[1::2], torch.eye(2).to_sparse()),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2]), torch.ones(2, dtype=torch.bfloat16)),
    *(Point(1, np.int8(2)), Phase.WARM, Best(0.5, Path("x")), Attributes(a=1)),
    *(OmegaConf.create({"a": [1, {"b": "???"}]}), OmegaConf.create([1])),
]


def can_pack(value):
    try:
        packing.pack(value)
    except packing.Unpackable:
        return False
    return True


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("padding", [0, 1000], ids=["walked", "packed"])
def test_what_people_keep_comes_back_with_its_type(run, padding):
    values = [*(each for each in VALUES if not padding or can_pack(each)), *[None] * padding]
    assert len(values) >= len(VALUES) + padding - 4
    assert run.restore(state={"value": values}) is None
    saved = run.save(1, state={"value": values})
    for found in (run.value(), preempt.load(saved.path, "state")["value"]):
        for before, after in zip(values, found, strict=True):
            assert type(after) is type(before)
            assert repr(after) == repr(before)


def test_generators_go_on_where_they_were(run):
    def make(seed):
        numpy = [np.random.default_rng(seed), np.random.RandomState(seed)]
        return [random.Random(seed), *numpy, torch.Generator().manual_seed(seed)]

    def draw(generators):
        return [*(g.random() for g in generators[:3]), torch.rand(1, generator=generators[3]).item()]

    first, second = make(1), make(2)
    run.save(1, state={"value": first})
    run.restore(state={"value": list(second)})
    assert draw(first) == draw(second) == draw(run.value())


def test_part_of_a_config_keeps_the_values_that_it_points_to(run):
    run.save(1, state={"value": OmegaConf.create({"lr": 0.1, "optim": {"lr": "${lr}"}}).optim})
    assert run.value().lr == 0.1


def unsavable():
    @dataclasses.dataclass
    class Local:
        x: int

    loop = []
    loop.append(loop)
    return [
        (Opaque(), r"state\['a'\]\[1\] is a .*Opaque.*add_safe_globals"),
        (lambda: 1, r"state\['a'\]\[1\] is a builtins.function"),
        (torch.nn.Linear(1, 1), "name of its own"),
        (Local(1), r"state\['a'\]\[1\] could not be loaded back.*Local is not defined at the top level"),
        (torch.empty(1, device="meta"), "meta device"),
        (loop, "state contains itself"),
    ]


@pytest.mark.parametrize(("value", "message"), unsavable())
def test_state_that_would_not_load_is_reported_at_the_start_and_never_committed(run, value, message):
    with pytest.raises(CheckpointError, match=message):
        run.restore(state={"a": [0, value]})
    with pytest.raises(CheckpointError, match=message):
        run.save(1, state={"a": [0, value]})
    assert run.names() == []


def test_an_unsavable_item_of_a_long_list_is_named(run):
    with pytest.raises(CheckpointError, match=r"state\['a'\]\[1000\] is a .*Opaque"):
        run.save(1, state={"a": [*range(1000), Opaque()]})


def test_views_of_one_storage_keep_their_layouts_and_share_it_again(run):
    base, turned = torch.rand(6, 4), torch.rand(4, 3, dtype=torch.complex64).conj()
    views = [base, base.view(torch.int32), base[3:].t(), base[::2], base[0, 0], turned, turned.imag]
    run.save(1, state={"value": [*views, torch.empty(0), torch.empty(0)]})
    *found, empty, other_empty = run.value()
    torch.testing.assert_close(found, views, rtol=0, atol=0)
    assert [each.stride() for each in found[:6]] == [each.stride() for each in views[:6]]
    assert len({each.untyped_storage().data_ptr() for each in found[:5]}) == 1
    assert empty.resize_(2).data_ptr() != other_empty.resize_(2).data_ptr()


def test_a_type_that_the_user_allowed_is_accepted(run):
    with torch.serialization.safe_globals([Opaque]):
        run.save(1, state={"value": Opaque()})
        assert isinstance(run.value(), Opaque)


@pytest.mark.parametrize("kind", ["enum", "namedtuple", "dataclass", "mapping"])
@pytest.mark.parametrize("name", ["builtins:print", "pathlib:Path", "this:x"])
def test_decoding_neither_imports_nor_calls_what_a_file_names(kind, name):
    with pytest.raises(CheckpointError, match="not defined"):
        decode({"__preempt__": kind, "value": (name, {})})
