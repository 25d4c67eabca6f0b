"""The objects that a run tracks, and their state as one rank saves it.

Most state is the same on all ranks, so only rank 0 writes it. The other ranks compare digests of their
values with rank 0's, and write the values that differ to files of their own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from preempt import _device
from preempt.checkpoint import tree
from preempt.checkpoint.codec import Encoder
from preempt.checkpoint.collective import describe
from preempt.checkpoint.digests import is_dense
from preempt.checkpoint.kinds import Stateful
from preempt.checkpoint.marks import PerRank
from preempt.checkpoint.wrappers import adapt
from preempt.errors import CheckpointError


class Tracked:
    """What `resume()` was given, by name."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.items: dict[str, Stateful] = {}
        self.per_rank = {name for name, obj in objects.items() if isinstance(obj, PerRank)}
        given = {name: obj.obj if isinstance(obj, PerRank) else obj for name, obj in objects.items()}
        for name, obj in given.items():
            if obj is None:  # Such as a scaler that is turned off.
                continue
            self.items[name] = adapt(name, obj, self.items.values(), given.values())
        self.extras: dict[str, Stateful] = {}
        """Our own additions, which a checkpoint of an earlier release lacks."""

    def add_extra(self, item: Stateful) -> None:
        self.extras[item.name] = item

    def only(self, names: Collection[str]) -> Tracked:
        part = Tracked({})
        part.items = {name: item for name, item in self.items.items() if name in names}
        part.per_rank = self.per_rank
        return part

    def objects(self) -> dict[str, Any]:
        """By name, with the parts of an `Accelerator` in its place."""
        return {name: part for item in self.items.values() for name, part in item.parts().items()}

    def local_state(self) -> dict[str, Any]:
        """This rank's state by name, sharing its tensors with the objects. Not a collective."""
        return {name: item.get() for name, item in self.items.items()}

    def tensors(self) -> Iterator[torch.Tensor]:
        """Those that tell where this rank works: its weights, and what its dicts hold. Not a collective."""
        for item in self.items.values():
            yield from (weight for _, weight in item.weights() if not torch.nn.parameter.is_lazy(weight))
            if item.kind == "dict":
                with contextlib.suppress(RecursionError):  # The save will say that the dict contains itself.
                    yield from tree.find(item.get(), torch.is_tensor).values()

    def weights(self) -> dict[str, torch.Tensor]:
        """The tensors that are being trained, each under its best name."""
        items = sorted((self.items | self.extras).values(), key=lambda item: item.kind != "module")
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name, weight in (pair for item in items for pair in item.weights()):
            found.setdefault(id(weight), (name, weight))
        return {name: each for name, each in found.values() if each.requires_grad or each.grad is not None}


class Capture:
    """One rank's state, encoded, and still sharing its tensors with the objects."""

    def __init__(self, tracked: Tracked, private: Any, *, trial: bool = False) -> None:
        self._tracked = tracked
        self.shared: dict[str, Any] = {}  # What all ranks should have alike.
        self._own: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}
        self._whole_shards: dict[str, torch.Tensor] = {}
        common, own = Encoder(), Encoder()
        for name, item in (tracked.items | tracked.extras).items():
            try:
                state = item.peek() if trial else item.get()
            except Exception as error:
                raise CheckpointError(f"the state of {name} could not be taken: {describe(error)}") from error
            apart = name in tracked.per_rank or item.partitioned
            home, encoder = (self._own, own) if apart else (self.shared, common)
            known = set(encoder.sharded)
            home[name] = encoder.encode(name, state)
            for key in () if item.fills_in_place else encoder.sharded.keys() - known:
                # DCP would give a subclass, such as 8-bit moments, back as a plain tensor.
                if not is_dense(shard := encoder.sharded[key].detach().to_local()):
                    self._whole_shards[key] = own.encode(key, shard)
            self._notes[name] = {
                "kind": item.kind,
                "partitioned": item.partitioned,
                **_devices(item, home[name]),
                **item.describe(),
            }
        self._private = own.encode("the guard's own state", private)
        self.sharded = common.sharded | own.sharded
        self.on_cpu = common.on_cpu
        self.shared_bytes, self.own_bytes = common.bytes, own.bytes

    def rank_state(self, differences: dict[str, dict[tree.Keys, Any]]) -> dict[str, Any]:
        """The contents of this rank's own file."""
        return {
            "objects": self._own,
            "differences": differences,
            "notes": self._notes,
            "private": self._private,
            **({"shards": self._whole_shards} if self._whole_shards else {}),
        }


def _devices(item: Stateful, state: Any) -> dict[str, Any]:
    """Where the tensors are that a load would not put there by itself."""
    devices = {keys: tensor.device for keys, tensor in tree.find(state, torch.is_tensor).items()}
    apart = {keys: device for keys, device in devices.items() if item.home(keys) not in (None, device)}
    distances = {keys: far for keys, device in apart.items() if (far := _device.distance(device))}
    return {
        "devices": {keys: device.type for keys, device in apart.items()},
        **({"device_distances": distances} if distances else {}),
    }
