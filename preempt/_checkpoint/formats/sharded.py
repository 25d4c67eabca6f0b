"""Saves DTensors in pieces, and fills tensors of any sharding from those pieces.

The part of a DTensor that one rank holds is a box: a block of the whole tensor, which begins at some offset
in each dimension. At a save, each rank writes its boxes to its own file, and we call a saved box a piece.
Rank 0 joins the ranks' lists of pieces into one index, `shards.json`. At a load, a rank copies from each
piece the elements that lie in its own box. So the world size and the sharding may change between the two.

None of this is a collective. `torch.distributed.checkpoint` works in a similar way, but it plans over the
process group, so it cannot run on a thread while training goes on. It also takes a millisecond for each
tensor.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from preempt._checkpoint.disk.files import Writer, naming
from preempt._checkpoint.disk.manifest import OURS, SHARD_INDEX
from preempt._checkpoint.encoding.codec import ShardedRef, is_dtensor, local_part
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.formats import stored
from preempt._torch import versions
from preempt.errors import CheckpointError

Box = tuple[tuple[int, ...], torch.Tensor]
"""The offsets of a block in the whole tensor, and that block. It is stored, so it must be a plain tuple."""


class Piece(NamedTuple):
    """A saved block of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    open: Callable[[], Any]
    """Returns the block as a tensor or a `StoredTensor`. This may open another rank's file."""

    @classmethod
    def of(cls, offsets: tuple[int, ...], tensor: Any) -> Piece:
        """Return the piece for a block whose file is open already."""
        return cls(offsets, tuple(tensor.shape), lambda: tensor)


@dataclasses.dataclass(frozen=True)
class TensorInPieces:
    """A saved tensor with the list of its pieces, from which it can be gathered."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[Piece]


class BoxFinder:
    """Finds the boxes of a tensor that this rank holds.

    Asking torch is slow, and many tensors have the same shape and sharding. So we remember the answers.
    """

    def __init__(self) -> None:
        self._offsets_by_layout: dict[tuple[Any, ...], tuple[int, ...]] = {}

    def boxes(self, tensor: Any) -> list[Box]:
        """Return this rank's boxes. A tensor that is no DTensor is a single box."""
        if not is_dtensor(tensor):
            return [((0,) * tensor.dim(), tensor)]
        if tensor.device_mesh.get_coordinate() is None:  # This rank is not in the tensor's mesh.
            return []
        local = local_part(tensor)
        if not is_dense(local):  # A shard of a tensor subclass may hold several boxes.
            return _ask_torch_for_boxes(tensor)
        layout = tensor.shape, tensor.placements, tensor.device_mesh
        if layout not in self._offsets_by_layout:
            offsets, _ = _ask_torch_for_boxes(tensor)[0]
            self._offsets_by_layout[layout] = offsets
        return [(self._offsets_by_layout[layout], local)]


def _ask_torch_for_boxes(tensor: Any) -> list[Box]:
    """Return this rank's boxes of a DTensor, as `torch.distributed.checkpoint` would write them."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner({"tensor": tensor})
    items: list[Any] = planner.create_local_plan().items
    with torch.no_grad():
        return [(tuple(item.index.offset), planner.lookup_object(item.index).detach()) for item in items]


# Saving.


class OwnPieces:
    """The pieces that this rank writes, given all of its DTensors by their keys."""

    def __init__(self, dtensors: dict[str, Any]) -> None:
        self.boxes: dict[str, list[Box]] = {}
        """The boxes to write, by the key of their DTensor."""
        finder = BoxFinder()
        for key, dtensor in dtensors.items():
            if _is_written_by_this_rank(key, dtensor):
                boxes = finder.boxes(dtensor)
                self.boxes[key] = [
                    (offsets, _with_own_storage(block)) for offsets, block in boxes if block.numel()
                ]
        self._whole_sizes = {key: dtensor.numel() for key, dtensor in dtensors.items()}

    def tensors(self) -> list[torch.Tensor]:
        return [block for boxes in self.boxes.values() for _, block in boxes]

    def write_report(self, writer: Writer, rank: int) -> None:
        """Tell rank 0's `write_index` which pieces this rank has.

        The report is a file, because on a thousand ranks the reports add up to more than the store can carry.
        """
        places = {}
        for key, boxes in self.boxes.items():
            places[key] = [(offsets, block.shape) for offsets, block in boxes]
        path = _report_path(writer, rank)
        with naming(path):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps([self._whole_sizes, places]))


def _is_written_by_this_rank(key: str, dtensor: Any) -> bool:
    """Return whether this rank writes its shard. Among ranks that have the same shard, exactly one does."""
    mesh = dtensor.device_mesh
    replicated_dims = [dim for dim, placement in enumerate(dtensor.placements) if placement.is_replicate()]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return False
    # The replicas share the work, by a hash of the key. But a tensor that is replicated over the whole mesh
    # may be a metric that only the first rank keeps up to date, so that rank writes it.
    is_fully_replicated = len(replicated_dims) == mesh.ndim
    turn = 0 if is_fully_replicated else zlib.crc32(key.encode())
    return all(coordinate[dim] == turn % mesh.size(dim) for dim in replicated_dims)


def _with_own_storage(block: torch.Tensor) -> torch.Tensor:
    """Return the block with a storage that has only its own elements, since a storage is saved whole."""
    if not is_dense(block) or block.untyped_storage().nbytes() == block.nbytes:
        return block
    if not block.is_contiguous() or block.is_conj() or block.is_neg():
        return block.clone()
    start = int(block.storage_offset()) * block.element_size()
    same_memory = block.untyped_storage()[start : start + block.nbytes]  # A slice of a storage is no copy.
    return block.new_empty(0).set_(same_memory, 0, block.shape, block.stride())


def _report_path(writer: Writer, rank: int) -> Path:
    return writer.folder / OURS / f"report-{rank}"


def write_index(writer: Writer, ranks: list[int]) -> None:
    """On rank 0: join the reports of these ranks into the index of all pieces, and delete the reports."""
    whole_sizes: dict[str, int] = {}
    pieces: dict[str, list[Any]] = defaultdict(list)
    for rank in ranks:
        path = _report_path(writer, rank)
        sizes, places = json.loads(path.read_text())
        path.unlink()
        whole_sizes |= sizes
        for key, boxes in places.items():
            pieces[key] += [(rank, number, offsets, shape) for number, (offsets, shape) in enumerate(boxes)]
    for key, whole_size in whole_sizes.items():
        saved_size = sum(math.prod(shape) for *_, shape in pieces[key])
        if saved_size < whole_size:
            raise CheckpointError(f"the DTensor {key} is not tracked on all ranks of its mesh")
    writer.write(SHARD_INDEX, [json.dumps(pieces).encode()])


# Loading.


def fill(box: Box, pieces: Iterable[Piece]) -> int:
    """Copy into `box` the elements that the pieces have of it, and return the number of those elements."""
    offsets, target = box
    count = 0
    for piece in pieces:
        # In each dimension, the overlap begins at the later start and ends at the earlier end.
        starts = list(map(max, offsets, piece.offsets))
        dimensions = zip(offsets, target.shape, piece.offsets, piece.shape, starts, strict=True)
        lengths = [
            min(box_offset + box_size, piece_offset + piece_size) - start
            for box_offset, box_size, piece_offset, piece_size, start in dimensions
        ]
        if min(lengths, default=1) <= 0:  # They do not overlap. Two scalars, with no dimensions, always do.
            continue
        source = _narrowed(piece.open(), piece.offsets, starts, lengths)
        destination = _narrowed(target, offsets, starts, lengths)
        if stored.is_stored(source) and is_dense(destination):
            source.read_into(destination)
        else:
            destination.copy_(stored.read(source))
        count += math.prod(lengths)
    return count


def _narrowed(block: Any, offsets: tuple[int, ...], starts: list[int], lengths: list[int]) -> Any:
    """Return a view of a part of the block at `offsets`. `starts` are positions in the whole tensor."""
    for dim, length in enumerate(lengths):
        if length != block.shape[dim]:
            block = block.narrow(dim, starts[dim] - offsets[dim], length)
    return block


def _dtensor_module() -> Any:
    """Import this module only when there are DTensors, since that takes most of a second."""
    return importlib.import_module("torch.distributed.tensor")


def empty_for(saved: ShardedRef, mesh: Any) -> Any:
    """Return an empty tensor to load `saved` into.

    It is sharded as before if `mesh` has as many dimensions as the old mesh, and otherwise replicated.
    Without a mesh it is a whole tensor on the CPU.
    """
    if mesh is None:
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    module = _dtensor_module()
    sharded_dims = saved.placements
    if len(sharded_dims) != mesh.ndim:
        sharded_dims = (None,) * mesh.ndim
    placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in sharded_dims]
    return module.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)


def shard_fits(shard: torch.Tensor, saved: ShardedRef, template: Any) -> bool:
    """Return whether the `shard` that this rank has saved can be its shard of a DTensor like `template`."""
    sharded_dims = tuple(getattr(placement, "dim", None) for placement in template.placements)
    return sharded_dims == saved.placements and shard.shape == local_part(template).shape


def dtensor_from_shard(shard: torch.Tensor, model: Any) -> Any:
    """Return a DTensor that is laid out like the DTensor `model`, and has `shard` as this rank's part."""
    return _dtensor_module().DTensor.from_local(
        shard.to(model.device), model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def distribute_like(whole: torch.Tensor, template: Any) -> Any:
    """Return a tensor that was saved whole as a DTensor like `template`. This is not a collective."""
    return versions.split_locally(whole, template.device_mesh, template.placements)
