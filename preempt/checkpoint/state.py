"""The objects that a run tracks, and their state as one rank saves it.

Most state is the same on all ranks, so only rank 0 writes it. The other ranks compare fingerprints of their
values with rank 0's, and write the values that differ to files of their own.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash

from preempt.checkpoint import tree
from preempt.checkpoint.codec import Encoder
from preempt.checkpoint.collective import describe
from preempt.checkpoint.kinds import Stateful, adapt
from preempt.checkpoint.marks import PerRank
from preempt.errors import CheckpointError, ConfigError

_SAMPLE = 1024  # Elements.


class Tracked:
    """What `resume()` was given, by name."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.items: dict[str, Stateful] = {}
        self.per_rank = {name for name, obj in objects.items() if isinstance(obj, PerRank)}
        for name, marked in objects.items():
            obj = marked.obj if isinstance(marked, PerRank) else marked
            if (item := adapt(name, obj, self.items.values())) is None:
                fix = "an instance" if isinstance(obj, type) else f"it in a dict: {name}={{'value': ...}}"
                raise ConfigError(
                    f"resume({name}=...) got a {type(obj).__name__}, which has no state_dict() and "
                    f"load_state_dict(), and is no dict that could be refilled. Pass {fix}."
                )
            self.items[name] = item

    def local_state(self) -> dict[str, Any]:
        """This rank's state by name, sharing its tensors with the objects. Not a collective."""
        return {name: item.get() for name, item in self.items.items()}


class Capture:
    """One rank's state, encoded, and still sharing its tensors with the objects."""

    def __init__(self, tracked: Tracked, private: Any, *, trial: bool = False) -> None:
        self._tracked = tracked
        self.shared: dict[str, Any] = {}  # What all ranks should have alike.
        self._own: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}
        self._differences: dict[str, dict[tree.Keys, Any]] = {}
        self._fingerprints: dict[str, list[str]] = {}
        common, own = Encoder(), Encoder()
        for name, item in tracked.items.items():
            try:
                state = item.peek() if trial else item.get()
            except Exception as error:
                raise CheckpointError(f"the state of {name} could not be taken: {describe(error)}") from error
            apart = name in tracked.per_rank or item.partitioned
            home, encoder = (self._own, own) if apart else (self.shared, common)
            home[name] = encoder.encode(name, state)
            moved = {} if item.finds_devices else tree.find(home[name], _is_on_device)
            self._notes[name] = {
                "kind": item.kind,
                "partitioned": item.partitioned,
                "devices": {keys: tensor.device.type for keys, tensor in moved.items()},
                **item.describe(),
            }
        self._private = own.encode("the guard's own state", private)
        self.sharded = common.sharded | own.sharded
        self.shared_bytes, self.own_bytes = common.bytes, own.bytes

    def fingerprints(self) -> dict[str, list[str]]:
        """For each shared object, a digest of its keys, then one of each leaf."""
        for name, state in self.shared.items():
            if name not in self._fingerprints:
                found, buffers = dict(tree.leaves(state)), self._tracked.items[name].buffers()
                self._fingerprints[name] = [
                    _fingerprint(list(found), ()),
                    *(_fingerprint(v, buffers) for v in found.values()),
                ]
        return self._fingerprints

    def compare(self, reference: dict[str, list[str]]) -> None:
        """Keep for this rank's own file whatever differs from rank 0's, such as BatchNorm statistics."""
        for name, prints in self.fingerprints().items():
            state, theirs = self.shared[name], reference[name]
            if prints[0] != theirs[0]:
                self._differences[name] = {(): state}
            elif prints != theirs:
                rows = zip(tree.leaves(state), prints[1:], theirs[1:], strict=True)
                self._differences[name] = dict(leaf for leaf, mine, other in rows if mine != other)

    def rank_state(self) -> dict[str, Any]:
        """The contents of this rank's own file."""
        return {
            "objects": self._own,
            "differences": self._differences,
            "notes": self._notes,
            "private": self._private,
        }


def _is_on_device(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_cpu


def _fingerprint(leaf: Any, buffers: Collection[int]) -> str:
    if not isinstance(leaf, torch.Tensor):
        plain = type(leaf) in tree.PRIMITIVES or type(leaf) in tree.BRANCHES
        return xxhash.xxh3_64_hexdigest(repr(leaf).encode() if plain else pickle.dumps(leaf))
    digest = xxhash.xxh3_64(f"{leaf.dtype}{leaf.shape}".encode())
    if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_quantized and leaf.numel():
        # Reading all weights would cost as much as the copy for a background save, and more on a GPU.
        if leaf.numel() > _SAMPLE and leaf.data_ptr() not in buffers:
            leaf = _sample(leaf)
        flat = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf).view(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Sixteen short runs of elements, spread over the tensor."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    gap = tensor.numel() // 16
    return tensor.reshape(-1)[: 16 * gap].view(16, gap)[:, : _SAMPLE // 16]
