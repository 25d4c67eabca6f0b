"""Encodes a state as a tree that has only primitives and tensors, and decodes it again.

The files of a checkpoint can hold only a few types, so that loading them cannot run code. The `Encoder`
replaces every other value:

- A value of a type that `values` knows, such as a set or a NumPy array, becomes the dict
  `{"__preempt__": tag, "value": parts}`.
- A long container becomes one `Packed` leaf (see `packing`).
- A DTensor becomes a `ShardedRef`, and its pieces are stored separately (see `sharded`).

Tensors are not copied. An encoded state that was read from a file has a `StoredTensor` in the place of each
plain tensor, until `decode` or a load reads it.

`_encode` and `decode` run for every value of a state, so their cases are inline and cost no calls.
"""

from __future__ import annotations

import dataclasses
import io
import sys
from collections import OrderedDict
from typing import Any

import torch

from preempt._checkpoint.encoding import packing, tree, values
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.packing import Buffers, Packed
from preempt._checkpoint.formats.stored import StoredTensor
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

TAG = "__preempt__"
"""The key that marks a dict as the encoded form of another value."""
ALL_LEVELS = sys.maxsize
"""As the `open_levels` of `Encoder.encode`, this turns packing off."""
SIMPLE_TYPES = frozenset({torch.dtype, torch.device, torch.Size})
"""The types of torch that stay in an encoded state as they are."""
_UNCHANGED_TYPES = tree.PRIMITIVES | SIMPLE_TYPES


@dataclasses.dataclass(frozen=True)
class ShardedRef:
    """Stands for a DTensor in an encoded state. The ranks store its pieces under `key`."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[int | None, ...]
    """For each dimension of the mesh, the dimension of the tensor that it shards, or None for replicas."""


def is_dtensor(value: object) -> bool:
    # Importing this module takes most of a second, and a script that has a DTensor has imported it already.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> Any:
    """Return this rank's shard of a DTensor, and any other value as it is."""
    if type(tensor) is torch.Tensor or not is_dtensor(tensor):
        return tensor
    # This is several times quicker than `to_local`, and a resume asks a dozen times for each tensor.
    wrapped = private.wrapped_tensors(tensor)
    if wrapped is None:
        local = tensor.to_local()
    else:
        inner_tensors, _ = wrapped
        local = inner_tensors[0]
    return local.detach() if local.requires_grad else local


def is_any_tensor(leaf: Any) -> bool:
    """Return whether a leaf of an encoded state is a tensor, or stands for one."""
    return type(leaf) in (StoredTensor, ShardedRef) or isinstance(leaf, torch.Tensor)


class Encoder:
    """Encodes states, and collects the tensors that it meets in them.

    It raises `CheckpointError` for any value that could not be loaded again, and it checks that at every
    save. If we checked only at the start, a value that arrives hours later could make the new checkpoints
    unreadable, and pruning would then remove the good ones.
    """

    def __init__(self) -> None:
        self.dtensors: dict[str, Any] = {}
        """The DTensors that it has met, by the `key` of their `ShardedRef`."""
        self.tensors: list[torch.Tensor] = []
        """All other tensors that it has met."""
        self.packed_bytes = 0
        """The size of the packed containers, without their tensors."""
        self._open_levels = 0
        self._loadable_subclasses: set[type] = set()
        self._first_rank_of_mesh: dict[int, int] = {}  # By the id of the mesh.

    def encode(self, name: str, state: Any, open_levels: int = 0) -> Any:
        """Return the encoded state of the object `name`. Its top `open_levels` are never packed."""
        self._open_levels = open_levels
        try:
            return self._encode(state, (name,))
        except RecursionError:
            raise CheckpointError(f"{name} contains itself, so it cannot be saved") from None

    def _encode(self, value: Any, keys: tree.Keys, *, may_pack: bool = True) -> Any:
        """Encode one value. `keys` is its path, which begins with the object's name."""
        cls = type(value)
        if cls in _UNCHANGED_TYPES:
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, keys)
        if cls is Buffers:  # The search for the script's variables packs its containers by itself.
            self.packed_bytes += sum(value.sizes)
            return value

        is_below_open_levels = len(keys) > self._open_levels
        if may_pack and is_below_open_levels and packing.is_worth_packing(value):
            try:
                return self._pack(value)
            except packing.Unpackable:
                pass  # We encode it item by item instead.

        is_plain_dict = cls in (dict, OrderedDict) and _has_plain_keys(value)
        if is_plain_dict or cls in (list, tuple):
            items = [self._encode(item, (*keys, key)) for key, item in tree.children(value)]
            return tree.rebuild(value, items)

        try:
            tag_and_parts = values.split(value)
        except CheckpointError as error:
            raise CheckpointError(f"{tree.spell(keys)} could not be loaded back: {error}") from None
        if tag_and_parts is None:
            _require_loadable(value, keys)
            return value
        tag, parts = tag_and_parts
        return {TAG: tag, "value": self._encode(parts, keys, may_pack=False)}

    def _pack(self, container: Any) -> Packed:
        """Pack a container, and collect its tensors and its size. Raises `Unpackable`."""
        packed = packing.pack(container)
        self.tensors += packed.tensors
        self.packed_bytes += sum(packed.buffers.sizes)
        return packed

    def _encode_tensor(self, tensor: torch.Tensor, keys: tree.Keys) -> Any:
        """Return the tensor itself, or what stands for a DTensor or for a lazy parameter."""
        # Nearly all tensors of a `state_dict` are ordinary, and this lets them skip the slower tests.
        is_ordinary = type(tensor) is torch.Tensor and not tensor.requires_grad
        if not is_ordinary and torch.nn.parameter.is_lazy(tensor):
            return {TAG: "lazy", "value": None}
        if tensor.is_meta:
            raise CheckpointError(
                f"{tree.spell(keys)} is on the meta device and has no data. Call to_empty() before resume()."
            )
        if not is_ordinary and is_dtensor(tensor):
            return self._collect_dtensor(tensor, keys)
        if not (is_ordinary and is_dense(tensor)):
            tensor = tensor.detach()  # This also drops its attributes, which torch would pickle with it.
        cls = type(tensor)
        if cls is not torch.Tensor and cls not in self._loadable_subclasses:
            _require_loadable(tensor, keys)
            self._loadable_subclasses.add(cls)
        self.tensors.append(tensor)
        return tensor

    def _collect_dtensor(self, tensor: Any, keys: tree.Keys) -> ShardedRef:
        """Add a DTensor to `dtensors`, under a key that is the same on all ranks of its mesh."""
        if any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(
                f"{tree.spell(keys)} is a DTensor with a pending reduction, which cannot be saved. "
                "Keep its full_tensor() instead."
            )
        key = ".".join(map(str, keys))
        # The stages of a pipeline use one path for different tensors. Their meshes tell them apart.
        mesh = tensor.device_mesh
        if id(mesh) not in self._first_rank_of_mesh:
            self._first_rank_of_mesh[id(mesh)] = int(mesh.mesh.min())
        first_rank = self._first_rank_of_mesh[id(mesh)]
        if first_rank != 0:
            key += f"@{first_rank}"
        while key in self.dtensors:  # Two paths such as ("a.b",) and ("a", "b") give the same text.
            key += "+"
        self.dtensors[key] = tensor
        sharded_dims = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        return ShardedRef(key, tuple(tensor.shape), tensor.dtype, sharded_dims)


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    """Return whether a dict can keep its keys in an encoded state. If not, it is stored as pairs."""
    if TAG in mapping:
        return False
    return tree.PRIMITIVES.issuperset(map(type, mapping)) or all(map(_is_plain_key, mapping))


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in tree.PRIMITIVES


def _require_loadable(value: Any, keys: tree.Keys) -> None:
    """Raise unless torch can save `value` and load it safely, as it can after `add_safe_globals`."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception as error:
        if hasattr(value, "state_dict"):
            fix = "Track it under a name of its own."
        else:
            fix = "Keep plain values or tensors there, or allow it with torch.serialization.add_safe_globals."
        raise CheckpointError(
            f"{tree.spell(keys)} is a {type(value).__module__}.{type(value).__qualname__}, which "
            f"could not be saved and loaded back with weights_only=True. {fix}"
        ) from error


def can_store(value: Any) -> bool:
    """Return whether a checkpoint can hold `value` as a part of a state."""
    try:
        Encoder().encode("", value)
    except CheckpointError:
        return False
    return True


def decode(node: Any) -> Any:
    """Return the state that `Encoder.encode` was given. Whatever is still in a file is read to the CPU."""
    cls = type(node)
    if cls is StoredTensor:
        return node.read()
    if cls is Packed:
        if not node.is_in_memory:
            node = node.in_memory(on_host=True)
        return node.unpack()
    if cls is Buffers:
        return Buffers.of(node.read())
    if cls not in tree.BRANCHES:
        return node
    if cls is dict and TAG in node:
        return values.join(node[TAG], decode(node["value"]))
    return tree.rebuild(node, [decode(child) for _, child in tree.children(node)])
