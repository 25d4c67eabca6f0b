"""The objects that a run tracks, and their state as one rank saves it.

Most state is the same on all ranks, so only rank 0 writes it. The other ranks compare digests of their
values with rank 0's, and write the values that differ to files of their own.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint import tree
from preempt._checkpoint.archive import Address, Archive, Groups, address_of
from preempt._checkpoint.codec import Encoder, local_part
from preempt._checkpoint.collective import describe
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.kinds import Stateful
from preempt._checkpoint.manifest import STATE, rank_file
from preempt._checkpoint.marks import PerRank
from preempt._checkpoint.sharded import Shards
from preempt._checkpoint.wrappers import adapt
from preempt._torch import rank_device
from preempt.errors import CheckpointError

_LARGE_BYTES = 1 << 16
_SHARED_BYTES = 1 << 20  # Less than this is quicker to write again than to give a file of its own.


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

    def is_apart(self, name: str, item: Stateful) -> bool:
        """Whether each rank saves its own state of this object, without comparing it to rank 0's."""
        return name in self.per_rank or item.partitioned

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
                yield from tree.find(item.get(), torch.is_tensor, by_samples=True).values()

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
        self.shared: dict[str, Any] = {}  # What all ranks should have alike.
        self._own: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}
        self._whole_shards: dict[str, torch.Tensor] = {}
        self._encoders = common, own = Encoder(), Encoder()
        self._tracked = tracked
        self._may_stay: dict[str, list[torch.Tensor]] = {}
        for name, item in (tracked.items | tracked.extras).items():
            try:
                state = item.peek() if trial else item.get()
            except Exception as error:
                raise CheckpointError(f"the state of {name} could not be taken: {describe(error)}") from error
            home, encoder = (self._own, own) if tracked.is_apart(name, item) else (self.shared, common)
            tensors_before, shards_before = len(encoder.tensors), len(encoder.sharded)
            home[name] = encoder.encode(name, state, item.open_levels)
            shards = {key: local_part(each) for key, each in list(encoder.sharded.items())[shards_before:]}
            if item.kind != "optimizer":
                self._may_stay[name] = [*encoder.tensors[tensors_before:], *shards.values()]
            for key, shard in () if item.fills_in_place else shards.items():
                # From its pieces, a subclass such as 8-bit moments would come back as a plain tensor.
                if not is_dense(shard):
                    self._whole_shards[key] = own.encode(key, shard)
            self._notes[name] = {
                "kind": item.kind,
                "partitioned": item.partitioned,
                **_devices(item, home[name]),
                **item.describe(),
            }
        self._private = own.encode("the guard's own state", private)
        self.has_shards = bool(common.sharded or own.sharded)
        self.shards = Shards(common.sharded | own.sharded)
        self.on_cpu = all(tensor.is_cpu for tensor in common.tensors)

    def size(self, *, with_shared: bool) -> int:
        """About the bytes that this rank writes, if its shared state equals rank 0's."""
        encoders = self._encoders if with_shared else self._encoders[1:]
        sizes: dict[object, int] = {}
        for tensor in itertools.chain(self.shards.tensors(), *(each.tensors for each in encoders)):
            if is_dense(tensor):
                sizes[address_of(tensor)] = tensor.untyped_storage().nbytes()
            else:
                sizes[id(tensor)] = tensor.numel() * tensor.element_size()
        return sum(sizes.values()) + sum(each.packed_bytes for each in encoders)

    def shared_archive(self) -> Archive:
        return Archive(STATE, self.shared, self._groups)

    def own_archive(self, rank: int, differences: dict[str, dict[tree.Keys, Any]]) -> Archive:
        contents = {
            "objects": self._own,
            "differences": differences,
            "notes": self._notes,
            "private": self._private,
            "pieces": self.shards.boxes,
            "shards": self._whole_shards,
        }
        return Archive(rank_file(rank), contents, self._groups)

    @functools.cached_property
    def _groups(self) -> Groups:
        """The large tensors that no optimizer trains. A wrong guess here costs only time."""
        large = {name: _large_storages(tensors) for name, tensors in self._may_stay.items()}
        if not any(large.values()):
            return {}
        roles: dict[Address, str] = {}
        for item in sorted(self._tracked.items.values(), key=lambda item: item.kind == "optimizer"):
            weights = [weight for _, weight in item.weights() if not torch.nn.parameter.is_lazy(weight)]
            roles |= dict.fromkeys(_large_storages(map(local_part, weights)), "weight")
            trainable = _large_storages(local_part(weight) for weight in weights if weight.requires_grad)
            roles |= dict.fromkeys(trainable, "trained" if item.kind == "optimizer" else "trainable")
        groups: dict[Hashable, dict[Address, int]] = defaultdict(dict)
        for name, storages in large.items():
            for address, size in storages.items():
                if roles.get(address) != "trained":
                    groups[name, roles.get(address)][address] = size
        worth_a_file = {group: each for group, each in groups.items() if sum(each.values()) >= _SHARED_BYTES}
        return {address: group for group, storages in worth_a_file.items() for address in storages}


def _large_storages(tensors: Iterable[torch.Tensor]) -> dict[Address, int]:
    large = (each for each in tensors if is_dense(each) and each.nbytes >= _LARGE_BYTES)
    return {address_of(each): each.nbytes for each in large}


def _devices(item: Stateful, state: Any) -> dict[str, Any]:
    """Where the tensors are that a load would not put there by itself."""
    if rank_device.accelerator() is None:
        return {"devices": {}}
    devices = {keys: tensor.device for keys, tensor in tree.find(state, torch.is_tensor).items()}
    apart = {keys: device for keys, device in devices.items() if item.home(keys) not in (None, device)}
    distances = {keys: far for keys, device in apart.items() if (far := rank_device.distance(device))}
    return {
        "devices": {keys: device.type for keys, device in apart.items()},
        **({"device_distances": distances} if distances else {}),
    }
