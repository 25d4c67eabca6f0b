"""Takes one rank's state from the tracked objects, and divides it among the files of a checkpoint.

Most state is the same on all ranks, so only rank 0 writes it, to `state.bin`. Each rank also writes a file of
its own. That file has the values in which the rank differs from rank 0, its `per_rank` objects, its pieces of
DTensors, and the guard's own state.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from preempt._checkpoint.collective import describe
from preempt._checkpoint.disk.manifest import STATE, rank_file
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import Encoder, local_part
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.formats.archive import Archive, LinkGroups, StorageId, storage_id
from preempt._checkpoint.formats.sharded import OwnPieces
from preempt._checkpoint.tracking.handlers import Stateful
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._torch import rank_device
from preempt.errors import CheckpointError

_LEAST_LINKED_TENSOR_BYTES = 1 << 16
_LEAST_LINKED_GROUP_BYTES = 1 << 20  # Writing less than this again is quicker than giving it a file.

Differences = dict[str, dict[tree.Keys, Any]]
"""The values in which a rank's state differs from rank 0's, by the object's name and the value's keys."""


class Capture:
    """One rank's encoded state. Its tensors are still the objects' own, so training must wait meanwhile.

    Making one is a collective if the `state_dict` of any object is. `private` is the guard's own state, such
    as the random generators and the positions of the loaders. Pass `trial` before training has started, when
    some objects must not be asked for their state.
    """

    def __init__(self, tracked: Tracked, private: Any, *, trial: bool = False) -> None:
        self._tracked = tracked
        self.shared: dict[str, Any] = {}
        """The states that should be equal on all ranks, by name."""
        self._own: dict[str, Any] = {}  # The states that each rank saves by itself.
        self._notes: dict[str, Any] = {}
        self._subclass_shards: dict[str, torch.Tensor] = {}
        self._maybe_frozen: dict[str, list[torch.Tensor]] = {}
        # Each encoder collects the tensors that it meets, so two of them tell us the size of each file.
        self._shared_encoder = Encoder()
        self._own_encoder = Encoder()

        for name, handler in (tracked.items | tracked.extras).items():
            try:
                state = handler.peek() if trial else handler.get()
            except Exception as error:
                raise CheckpointError(f"the state of {name} could not be taken: {describe(error)}") from error
            self._add(name, handler, state)
        self._private = self._own_encoder.encode("the guard's own state", private)

        dtensors = self._shared_encoder.dtensors | self._own_encoder.dtensors
        self.has_dtensors = bool(dtensors)
        self.pieces = OwnPieces(dtensors)
        self.is_on_cpu = all(tensor.is_cpu for tensor in self._shared_encoder.tensors)
        """Whether all plain tensors of the `shared` states are on the CPU."""

    def _add(self, name: str, handler: Stateful, state: Any) -> None:
        """Encode one object's state, and take its notes."""
        if self._tracked.is_saved_per_rank(handler):
            states, encoder = self._own, self._own_encoder
        else:
            states, encoder = self.shared, self._shared_encoder
        tensors_before = len(encoder.tensors)
        dtensors_before = len(encoder.dtensors)
        states[name] = encoder.encode(name, state, handler.open_levels)
        new_dtensors = list(encoder.dtensors.items())[dtensors_before:]
        shards = {key: local_part(dtensor) for key, dtensor in new_dtensors}

        if handler.kind != "optimizer":  # An optimizer's state changes at every step.
            self._maybe_frozen[name] = [*encoder.tensors[tensors_before:], *shards.values()]
        if not handler.fills_in_place:
            # A shard may be of a tensor subclass, as 8-bit moments are. From its pieces it would come back as
            # a plain tensor, so we also store it as it is.
            for key, shard in shards.items():
                if not is_dense(shard):
                    self._subclass_shards[key] = self._own_encoder.encode(key, shard)
        self._notes[name] = {
            "kind": handler.kind,
            "partitioned": handler.partitioned,
            **_device_notes(handler, states[name]),
            **handler.describe(),
        }

    def size(self, *, with_shared: bool) -> int:
        """Estimate the bytes that this rank writes. The estimate leaves out differences from rank 0."""
        encoders = [self._own_encoder]
        if with_shared:
            encoders.insert(0, self._shared_encoder)
        sizes: dict[object, int] = {}  # By storage, so that tied weights count once.
        for tensor in itertools.chain(self.pieces.tensors(), *(encoder.tensors for encoder in encoders)):
            if is_dense(tensor):
                sizes[storage_id(tensor)] = tensor.untyped_storage().nbytes()
            else:
                sizes[id(tensor)] = tensor.numel() * tensor.element_size()
        return sum(sizes.values()) + sum(encoder.packed_bytes for encoder in encoders)

    def shared_archive(self) -> Archive:
        """Return the archive for `state.bin`, which only rank 0 writes."""
        return Archive(STATE, self.shared, self._link_groups)

    def own_archive(self, rank: int, differences: Differences) -> Archive:
        """Return the archive for this rank's own file. Its keys are part of the checkpoint format."""
        contents = {
            "objects": self._own,
            "differences": differences,
            "notes": self._notes,
            "private": self._private,
            "pieces": self.pieces.boxes,
            "shards": self._subclass_shards,
        }
        return Archive(rank_file(rank), contents, self._link_groups)

    @functools.cached_property
    def _link_groups(self) -> LinkGroups:
        """The large tensors that no optimizer trains, which the next checkpoint may link to.

        Tensors of the same object and the same role form a group. A wrong guess here only costs time, since
        a file is linked only if its checksum has stayed the same.
        """
        candidates = {name: _large_storages(tensors) for name, tensors in self._maybe_frozen.items()}
        if not any(candidates.values()):
            return {}
        roles = _roles_of_weights(self._tracked)
        groups: dict[Hashable, dict[StorageId, int]] = defaultdict(dict)
        for name, storages in candidates.items():
            for storage, size in storages.items():
                role = roles.get(storage)  # It is None for a buffer, and for any other tensor.
                if role != "trained":
                    groups[name, role][storage] = size

        link_groups: dict[StorageId, Hashable] = {}
        for group, storages in groups.items():
            if sum(storages.values()) >= _LEAST_LINKED_GROUP_BYTES:
                link_groups.update(dict.fromkeys(storages, group))
        return link_groups


def _roles_of_weights(tracked: Tracked) -> dict[StorageId, str]:
    """Return the role of each large weight.

    A weight is "frozen" if it needs no gradient. Otherwise it is "trained" if a tracked optimizer has it, and
    "trainable" if none has.
    """
    roles: dict[StorageId, str] = {}
    # Optimizers come last, so that "trained" replaces the "trainable" from the module that has the weight.
    for handler in sorted(tracked.items.values(), key=lambda handler: handler.kind == "optimizer"):
        weights = [weight for _, weight in handler.weights() if not is_lazy(weight)]
        roles |= dict.fromkeys(_large_storages(map(local_part, weights)), "frozen")
        with_gradients = _large_storages(local_part(weight) for weight in weights if weight.requires_grad)
        roles |= dict.fromkeys(with_gradients, "trained" if handler.kind == "optimizer" else "trainable")
    return roles


def _large_storages(tensors: Iterable[torch.Tensor]) -> dict[StorageId, int]:
    """Return the size of each large dense tensor, by its storage."""
    return {
        storage_id(tensor): tensor.nbytes
        for tensor in tensors
        if is_dense(tensor) and tensor.nbytes >= _LEAST_LINKED_TENSOR_BYTES
    }


def _device_notes(handler: Stateful, state: Any) -> dict[str, Any]:
    """Return the notes for the tensors that a load would not put on the right device by itself.

    A rank may get another GPU at the next start. So we store the type of each device, and the distance of
    its index from that of the rank's own device.
    """
    if rank_device.accelerator() is None:
        return {"devices": {}}
    types = {}
    distances = {}
    for keys, tensor in tree.find(state, torch.is_tensor).items():
        device = tensor.device
        if handler.home(keys) in (None, device):
            continue
        types[keys] = device.type
        distance = rank_device.distance(device)
        if distance:
            distances[keys] = distance
    notes: dict[str, Any] = {"devices": types}
    if distances:
        notes["device_distances"] = distances
    return notes
