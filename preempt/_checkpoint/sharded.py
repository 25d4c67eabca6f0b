"""Saves DTensors in pieces, and fills tensors of any layout from those pieces.

A piece is a box: the part of a tensor that one rank holds, with its offsets in the whole. Each rank writes
its pieces to its own file, and rank 0 joins the ranks' lists of them into one index. To load, a rank copies
what the stored boxes have in common with its own. None of this is a collective.

`torch.distributed.checkpoint` works alike. But it plans over the process group, so it cannot run behind
training, and it takes a millisecond for each tensor.
"""

from __future__ import annotations

import importlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from preempt._checkpoint import stored
from preempt._checkpoint.codec import Sharded, is_dtensor, local_part
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.files import Writer, naming
from preempt._checkpoint.manifest import OURS, SHARD_INDEX
from preempt._torch import versions
from preempt.errors import CheckpointError

Box = tuple[tuple[int, ...], torch.Tensor]
"""The offsets of a part in the whole tensor, and that part."""


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    open: Callable[[], Any]
    """Gives the tensor, or a `Stored`."""

    @classmethod
    def of(cls, offsets: tuple[int, ...], tensor: Any) -> Piece:
        return cls(offsets, tuple(tensor.shape), lambda: tensor)


class Layouts:
    """Tells which part of a tensor this rank holds. Asking torch is slow, and many tensors are alike."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Any, ...], tuple[int, ...]] = {}

    def boxes(self, tensor: Any) -> list[Box]:
        if not is_dtensor(tensor):
            return [((0,) * tensor.dim(), tensor)]
        if tensor.device_mesh.get_coordinate() is None:
            return []
        local = local_part(tensor)
        if not is_dense(local):  # A subclass may hold several boxes.
            return _ask_torch(tensor)
        layout = tensor.shape, tensor.placements, tensor.device_mesh
        if layout not in self._offsets:
            self._offsets[layout] = _ask_torch(tensor)[0][0]
        return [(self._offsets[layout], local)]


def _ask_torch(tensor: Any) -> list[Box]:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner({"tensor": tensor})
    items: list[Any] = planner.create_local_plan().items
    with torch.no_grad():
        return [(tuple(each.index.offset), planner.lookup_object(each.index).detach()) for each in items]


def _is_writer(key: str, tensor: Any) -> bool:
    """Whether this rank is the one, among those with the same shard, that writes it."""
    mesh = tensor.device_mesh
    replicated = [dim for dim, how in enumerate(tensor.placements) if how.is_replicate()]
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return False
    # Replicas take turns. A wholly replicated tensor may be a metric that only the first rank keeps.
    turn = 0 if len(replicated) == mesh.ndim else zlib.crc32(key.encode())
    return all(coordinate[dim] == turn % mesh.size(dim) for dim in replicated)


class Shards:
    """The pieces that one rank writes, of the DTensors that it has by key."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        layouts = Layouts()
        self.boxes = {
            key: [(offsets, _by_itself(part)) for offsets, part in layouts.boxes(tensor) if part.numel()]
            for key, tensor in tensors.items()
            if _is_writer(key, tensor)
        }
        self._sizes = {key: tensor.numel() for key, tensor in tensors.items()}

    def tensors(self) -> list[torch.Tensor]:
        return [part for boxes in self.boxes.values() for _, part in boxes]

    def report(self, writer: Writer, rank: int) -> None:
        """For `index`. In a file, since on a thousand ranks these add up to more than the store carries."""
        places = {key: [(at, part.shape) for at, part in boxes] for key, boxes in self.boxes.items()}
        path = _report(writer, rank)
        with naming(path):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps([self._sizes, places]))


def _by_itself(part: torch.Tensor) -> torch.Tensor:
    """A storage is saved whole, so a view of a larger one gets a storage of its own."""
    if not is_dense(part) or part.untyped_storage().nbytes() == part.nbytes:
        return part
    if not part.is_contiguous() or part.is_conj() or part.is_neg():
        return part.clone()
    start = int(part.storage_offset()) * part.element_size()
    same_memory = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(same_memory, 0, part.shape, part.stride())


def _report(writer: Writer, rank: int) -> Path:
    return writer.folder / OURS / f"report-{rank}"


def index(writer: Writer, ranks: list[int]) -> None:
    """Write where each piece is, once `ranks` have made their reports."""
    sizes: dict[str, int] = {}
    pieces: dict[str, list[Any]] = defaultdict(list)
    for rank in ranks:
        its_sizes, places = json.loads(_report(writer, rank).read_text())
        _report(writer, rank).unlink()
        sizes |= its_sizes
        for key, boxes in places.items():
            pieces[key] += [(rank, number, *box) for number, box in enumerate(boxes)]
    for key, size in sizes.items():
        if sum(math.prod(shape) for *_, shape in pieces[key]) < size:
            raise CheckpointError(f"the DTensor {key} is not tracked on all ranks of its mesh")
    writer.write(SHARD_INDEX, [json.dumps(pieces).encode()])


def fill(box: Box, pieces: Iterable[Piece]) -> int:
    """Copy into `box` what the pieces have of it, and return the number of those elements."""
    offsets, target = box
    count = 0
    for piece in pieces:
        starts = list(map(max, offsets, piece.offsets))
        sides = zip(offsets, target.shape, piece.offsets, piece.shape, starts, strict=True)
        lengths = [min(mine + size, its + length) - start for mine, size, its, length, start in sides]
        if min(lengths, default=1) <= 0:
            continue
        source = _narrowed(piece.open(), piece.offsets, starts, lengths)
        part = _narrowed(target, offsets, starts, lengths)
        if stored.is_stored(source) and is_dense(part):
            source.read_into(part)
        else:
            part.copy_(stored.read(source))
        count += math.prod(lengths)
    return count


def _narrowed(tensor: Any, offsets: tuple[int, ...], starts: list[int], lengths: list[int]) -> Any:
    for dim, length in enumerate(lengths):
        if length != tensor.shape[dim]:
            tensor = tensor.narrow(dim, starts[dim] - offsets[dim], length)
    return tensor


def _dtensors() -> Any:
    """Imported only when there are any, since that takes most of a second."""
    return importlib.import_module("torch.distributed.tensor")


def blank(saved: Sharded, mesh: Any) -> Any:
    """An empty tensor to load `saved` into: sharded as it was if `mesh` allows, and whole without a mesh."""
    if mesh is None:
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    module = _dtensors()
    dims = saved.placements if len(saved.placements) == mesh.ndim else [None] * mesh.ndim
    placements = [module.Replicate() if dim is None else module.Shard(dim) for dim in dims]
    return module.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)


def fits(shard: torch.Tensor, saved: Sharded, model: Any) -> bool:
    """Whether `model` is laid out as the tensor was of which this rank saved `shard`."""
    dims = tuple(getattr(how, "dim", None) for how in model.placements)
    return dims == saved.placements and shard.shape == local_part(model).shape


def around(shard: torch.Tensor, model: Any) -> Any:
    """A DTensor like `model`, with `shard` as this rank's part."""
    return _dtensors().DTensor.from_local(
        shard.to(model.device), model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def split(whole: torch.Tensor, model: Any) -> Any:
    """This rank's part of a tensor that was saved whole, laid out like `model`."""
    return versions.split_locally(whole, model.device_mesh, model.placements)
