"""Writes a checkpoint with a little of everything, on two ranks, as `run/step-3`.

A new format version gets a copy of that in `tests/checkpoint/fixtures/`. The older ones never change.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from preempt import per_rank
from tests.checkpoint.jobs.common import RANK, main, run_in


def layer():
    """With a known weight, and a known momentum after one step."""
    made = torch.nn.Linear(2, 3, bias=False)
    made.weight.data = torch.arange(6.0).view(3, 2)
    return made


def write():
    sharded, replicated = fully_shard(layer()), torch.nn.Sequential(layer(), layer())
    optimizer = torch.optim.SGD(sharded.parameters(), lr=0, momentum=0.5)
    zero = ZeroRedundancyOptimizer(replicated.parameters(), torch.optim.SGD, lr=0, momentum=0.5)
    for parameter in (*sharded.parameters(), *replicated.parameters()):
        parameter.grad = 2 * parameter.detach()
    optimizer.step()
    zero.step()
    run_in("run").save(
        3,
        [lambda folder: (folder / f"note-{RANK}.txt").write_text("hello\n")],
        private={"rank": RANK},
        model=sharded,
        optimizer=optimizer,
        replicated=replicated,
        zero=zero,
        extra={"best": np.float32(0.5), "where": Path("a/b"), "seen": Counter(a=2), "loss": RANK},
        mine=per_rank({"rank": RANK}),
    )


main(write)
