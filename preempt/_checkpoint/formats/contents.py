"""Finds the saved state of each object in the files of a checkpoint, in format 1 or 2.

A rank has either saved an object whole in its own file, or only the values that differed from rank 0's. In
the second case its state is that of the shared file `state.bin`, with those differences put in.

The states that this module returns are still encoded, and their tensors are still in the files.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._checkpoint.disk.files import naming
from preempt._checkpoint.disk.manifest import OURS, SHARD_INDEX, STATE, Manifest, rank_file
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import ShardedRef
from preempt._checkpoint.formats import format1, sharded
from preempt._checkpoint.formats.archive import open_archive
from preempt._checkpoint.formats.sharded import BoxFinder, Piece
from preempt._checkpoint.formats.stored import Reader
from preempt._checkpoint.tracking.optimizers import merge_partitions
from preempt.errors import CheckpointError


class Contents:
    """The files of one verified checkpoint. Each is opened when it is first needed.

    Call `close` after reading. The object can be used again after that. `open_archive` explains `in_part`.
    """

    def __init__(self, path: Path, manifest: Manifest, *, in_part: bool = False) -> None:
        self._path = path
        self._manifest = manifest
        self._in_part = in_part
        self.reader = Reader()
        self._box_finder = BoxFinder()
        self._opened: dict[str, Any] = {}  # The encoded contents of each file, by its name.

    def close(self) -> None:
        """Close the open file, and free the shared file's contents, which hold its non-dense tensors."""
        self.reader.close()
        self._opened.pop(STATE, None)

    def of_rank(self, rank: int) -> Any:
        """Return the contents of that rank's own file, as `Capture.own_archive` has put them together."""
        return self._open(rank_file(rank))

    def state(self, name: str, rank: int) -> Any:
        """Return the state that the object `name` had on that rank."""
        own = self.of_rank(rank)
        if name in own["objects"]:
            return own["objects"][name]
        return tree.replace(self._open(STATE)[name], own["differences"].get(name, {}))

    def merged_state(self, name: str) -> Any:
        """Return the whole state of an optimizer of which each rank has saved a part."""
        return merge_partitions([self.state(name, rank) for rank in range(self._manifest.world_size)])

    def fill(self, target: Any, saved: ShardedRef, rank: int) -> None:
        """Read a saved DTensor into a whole tensor, or into this rank's shard of a DTensor.

        We try the pieces in the file of `rank` first. If the sharding has not changed, one of them is exactly
        what we need, and we do not have to read the index or another rank's file.
        """
        own_boxes = self.of_rank(rank).get("pieces", {}).get(saved.key, [])
        own_pieces = [Piece.of(offsets, block) for offsets, block in own_boxes]
        for box in self._box_finder.boxes(target):
            offsets, block = box
            pieces = [piece for piece in own_pieces if (piece.offsets, piece.shape) == (offsets, block.shape)]
            if not pieces:
                pieces = self._all_pieces.get(saved.key, [])
            if sharded.fill(box, pieces) < block.numel():
                raise CheckpointError(f"the checkpoint lacks a part of the sharded tensor {saved.key}")

    def _open(self, name: str) -> Any:
        """Return the encoded contents of a file, given the name that it has in format 2."""
        if name in self._opened:
            return self._opened[name]
        path = self._path / name
        if self._manifest.format == 1:
            contents = storage_errors.retry(lambda: format1.open_file(path.with_suffix(".pt"), self.reader))
        else:
            storage_errors.require_visible(path)
            contents = storage_errors.retry(lambda: open_archive(path, self.reader, in_part=self._in_part))
        self._opened[name] = contents
        return contents

    @functools.cached_property
    def _all_pieces(self) -> dict[str, list[Piece]]:
        """The pieces of all ranks, by the key of their DTensor."""
        if self._manifest.format == 1:
            folder = self._path / OURS / "sharded"
            tensors = storage_errors.retry(lambda: format1.distributed_tensors(folder, self.reader))
            return {key: tensor.pieces for key, tensor in tensors.items()}
        path = storage_errors.require_visible(self._path / SHARD_INDEX)
        with naming(path):
            index = json.loads(storage_errors.retry(path.read_bytes))
        pieces = {}
        for key, entries in index.items():
            pieces[key] = [
                Piece(tuple(offsets), tuple(shape), functools.partial(self._open_piece, key, rank, number))
                for rank, number, offsets, shape in entries
            ]
        return pieces

    def _open_piece(self, key: str, rank: int, number: int) -> Any:
        _offsets, block = self.of_rank(rank)["pieces"][key][number]
        return block
