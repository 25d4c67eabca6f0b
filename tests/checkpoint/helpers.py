"""Short ways to save, restore and compare, for tests and for the ranks that they start."""

from pathlib import Path

import torch
from torch import nn

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import is_dtensor
from preempt._checkpoint.manager import CheckpointManager
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._ranks.peers import Alone

JOBS = Path(__file__).with_name("jobs")


class Run:
    """A manager that takes objects by keyword, as the guard does."""

    def __init__(self, folder, peers=None, keep=2):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(exist_ok=True)
        self.manager = CheckpointManager(self.folder, peers or Alone(), keep=keep)

    def save(self, step, hooks=(), private=None, **objects):
        return self.manager.save(Tracked(objects), step=step, info={"at": step}, private=private, hooks=hooks)

    def start(self, step, hooks=(), **objects):
        return self.manager.save_in_background(
            Tracked(objects), step=step, info={}, private=None, hooks=hooks
        )

    def restore(self, **objects):
        return self.manager.restore(Tracked(objects))

    def value(self):
        """The one value that most tests save, as `state={"value": ...}`."""
        state = {}
        self.restore(state=state)
        return state["value"]

    def names(self):
        return sorted(path.name for path in self.folder.iterdir())

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}


def network(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 5))


def batch(step, rank=0):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(100 * step + rank))


def train(model, optimizer, steps, rank=0):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, rank).to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()


def frozen(**objects):
    """A copy of the objects' state that `==` compares bit for bit. A collective if any is sharded."""

    def freeze(leaf):
        leaf = leaf.full_tensor() if is_dtensor(leaf) else leaf
        return (leaf.dtype, leaf.tolist()) if torch.is_tensor(leaf) else repr(leaf)

    return {keys: freeze(leaf) for keys, leaf in leaves(Tracked(objects).local_state())}


def leaves(node, keys=()):
    if tree.is_branch(node) and node:
        for key, child in tree.children(node):
            yield from leaves(child, (*keys, key))
    else:
        yield keys, node


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
