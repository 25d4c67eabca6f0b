"""Turns state into a tree of plain values and tensors, and back.

A value of another type becomes a dict `{"__preempt__": kind, "value": parts}`, as `values` takes it apart. A
long container becomes one `Packed` leaf, and a DTensor a `Sharded` one. The tensors are not copied.
"""

from __future__ import annotations

import dataclasses
import io
import sys
from collections import OrderedDict
from typing import Any

import torch

from preempt._checkpoint import packing, tree, values
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.packing import Buffers, Packed
from preempt._checkpoint.stored import Stored
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

TAG = "__preempt__"
NEVER = sys.maxsize

SIMPLE_TYPES = frozenset({torch.dtype, torch.device, torch.Size})
_AS_THEY_ARE = tree.PRIMITIVES | SIMPLE_TYPES


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Stands for a DTensor, whose pieces the ranks have stored under `key`."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[int | None, ...]  # For each dimension of the mesh, the sharded one of the tensor.


def is_dtensor(value: object) -> bool:
    # Importing the module takes most of a second, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> Any:
    """The tensor that holds this rank's data."""
    if type(tensor) is torch.Tensor or not is_dtensor(tensor):
        return tensor
    # Several times quicker than `to_local`, and a resume asks a dozen times for each tensor.
    wrapped = private.wrapped_tensors(tensor)
    local = tensor.to_local() if wrapped is None else wrapped[0][0]
    return local.detach() if local.requires_grad else local


def is_any_tensor(leaf: Any) -> bool:
    """Whether a leaf of an encoded state is a tensor, or stands for one."""
    return type(leaf) in (Stored, Sharded) or isinstance(leaf, torch.Tensor)


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return type(key) in tree.PRIMITIVES


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    if TAG in mapping:
        return False
    return tree.PRIMITIVES.issuperset(map(type, mapping)) or all(map(_is_plain, mapping))


class Encoder:
    """Encodes state without copying tensors, and collects its DTensors in `sharded`.

    What it returns is known to load again. If we checked only at the start, a value that arrives hours later
    could make checkpoints unreadable, and pruning would then remove the good ones.
    """

    def __init__(self) -> None:
        self.sharded: dict[str, Any] = {}
        self.tensors: list[torch.Tensor] = []
        """All that it has met, but for the DTensors."""
        self.packed_bytes = 0
        self._open_levels = 0
        self._loadable: set[type] = set()
        self._first_ranks: dict[int, int] = {}

    def encode(self, name: str, state: Any, open_levels: int = 0) -> Any:
        """The first `open_levels` of the state keep their keys, however long they are."""
        self._open_levels = open_levels
        try:
            return self._encode(state, (name,))
        except RecursionError:
            raise CheckpointError(f"{name} contains itself, so it cannot be saved") from None

    def _encode(self, value: Any, keys: tree.Keys, *, may_pack: bool = True) -> Any:
        cls = type(value)
        if cls in _AS_THEY_ARE:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, keys)
        if cls is Buffers:
            self.packed_bytes += sum(value.sizes)
            return value
        if may_pack and len(keys) > self._open_levels and packing.is_worth_packing(value):
            try:
                return self._pack(value)
            except packing.Unpackable:
                pass
        if cls in (list, tuple) or (cls in (dict, OrderedDict) and _has_plain_keys(value)):
            return tree.like(value, [self._encode(item, (*keys, key)) for key, item in tree.children(value)])
        try:
            parts = values.split(value)
        except CheckpointError as error:
            raise CheckpointError(f"{tree.spell(keys)} could not be loaded back: {error}") from None
        if parts is None:
            return _checked_loadable(value, keys)
        return {TAG: parts[0], "value": self._encode(parts[1], keys, may_pack=False)}

    def _pack(self, container: Any) -> Packed:
        packed = packing.pack(container)
        self.tensors += packed.tensors
        self.packed_bytes += sum(packed.buffers.sizes)
        return packed

    def _tensor(self, tensor: torch.Tensor, keys: tree.Keys) -> Any:
        is_usual = type(tensor) is torch.Tensor and not tensor.requires_grad
        if not is_usual and torch.nn.parameter.is_lazy(tensor):
            return {TAG: "lazy", "value": None}
        if tensor.is_meta:
            raise CheckpointError(
                f"{tree.spell(keys)} is on the meta device and has no data. Call to_empty() before resume()."
            )
        if not is_usual and is_dtensor(tensor):
            return self._collect_dtensor(tensor, keys)
        if not (is_usual and is_dense(tensor)):
            tensor = tensor.detach()  # Also drops attributes, which torch would pickle along.
        if type(tensor) is not torch.Tensor and type(tensor) not in self._loadable:
            self._loadable.add(type(_checked_loadable(tensor, keys)))
        self.tensors.append(tensor)
        return tensor

    def _collect_dtensor(self, tensor: Any, keys: tree.Keys) -> Sharded:
        if any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(
                f"{tree.spell(keys)} is a DTensor with a pending reduction, which cannot be saved. "
                "Keep its full_tensor() instead."
            )
        key = ".".join(map(str, keys))
        mesh = tensor.device_mesh
        if id(mesh) not in self._first_ranks:
            self._first_ranks[id(mesh)] = int(mesh.mesh.min())
        # Pipeline stages use one key for different tensors.
        if first := self._first_ranks[id(mesh)]:
            key += f"@{first}"
        while key in self.sharded:
            key += "+"
        self.sharded[key] = tensor
        dims = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        return Sharded(key, tuple(tensor.shape), tensor.dtype, dims)


def can_store(value: Any) -> bool:
    try:
        Encoder().encode("", value)
    except CheckpointError:
        return False
    return True


def _checked_loadable(value: Any, keys: tree.Keys) -> Any:
    """`value`, if torch can save it and load it safely. Users can allow types with `add_safe_globals`."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception as error:
        fix = (
            "Track it under a name of its own."
            if hasattr(value, "state_dict")
            else "Keep plain values or tensors there, or allow it with torch.serialization.add_safe_globals."
        )
        raise CheckpointError(
            f"{tree.spell(keys)} is a {type(value).__module__}.{type(value).__qualname__}, which "
            f"could not be saved and loaded back with weights_only=True. {fix}"
        ) from error
    return value


def decode(node: Any) -> Any:
    """Undo `Encoder.encode`. Whatever is still in a file is read to the host."""
    cls = type(node)
    if cls is Stored:
        return node.read()
    if cls is Packed:
        return (node if node.is_in_memory else node.in_memory(on_host=True)).unpack()
    if cls is Buffers:
        return Buffers.of(node.read())
    if cls not in tree.BRANCHES:
        return node
    if cls is dict and TAG in node:
        return values.join(node[TAG], decode(node["value"]))
    return tree.like(node, [decode(child) for _, child in tree.children(node)])
