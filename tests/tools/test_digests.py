import collections
import dataclasses
import random

import numpy as np
import pytest
import torch

from preempt._tools.drill.digests import digests_by_key


@dataclasses.dataclass(eq=False)
class Box:
    held: object


def circle(n):
    box = Box(None)
    box.held = {box, n}
    return box


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.nn.Parameter(torch.full((3,), float(n))),
        lambda n: torch.full((3, 2), n, dtype=torch.bfloat16).T,
        lambda n: torch.tensor([0.0, n]).to_sparse(),
        lambda n: torch.tensor(n * 1j),
        lambda n: torch.tensor(0.0) * (-1) ** n,
        lambda n: np.array([{"a": n}], dtype=object),
        lambda n: [torch.zeros(2)] * 100 + [torch.tensor([n])],
        lambda n: collections.UserDict(ids=torch.tensor([n])),
        lambda n: collections.deque([n]),
        lambda n: Box(Box(np.arange(n))),
        lambda n: torch.Generator().manual_seed(n),
        np.random.default_rng,
        np.random.RandomState,
        np.float32,
        random.Random,
        circle,
    ],
)
def test_equal_state_reads_alike_and_any_change_shows(make):
    assert digests_by_key("x", make(1)) == digests_by_key("x", make(1)) != digests_by_key("x", make(2))
