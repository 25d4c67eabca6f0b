"""Finds the saved state of each object in the files of a checkpoint, whatever its format.

A rank's state is that of the shared file with the rank's own differences put in, unless it has written the
whole object by itself. What is returned here is still encoded, and its tensors are still in their files.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._checkpoint import format1, sharded, tree
from preempt._checkpoint.archive import open_archive
from preempt._checkpoint.codec import Sharded
from preempt._checkpoint.files import naming
from preempt._checkpoint.manifest import OURS, SHARD_INDEX, STATE, Manifest, rank_file
from preempt._checkpoint.optimizers import merge
from preempt._checkpoint.sharded import Layouts, Piece
from preempt._checkpoint.stored import Reader
from preempt.errors import CheckpointError


class Contents:
    """Call `close` after reading. It may be used again after that."""

    def __init__(self, path: Path, manifest: Manifest, *, in_part: bool = False) -> None:
        self._path, self._manifest, self._in_part = path, manifest, in_part
        self.reader, self._layouts = Reader(), Layouts()
        self._files: dict[str, Any] = {}

    def close(self) -> None:
        """Also lets go of the shared file's contents, which hold the tensors that are not plain."""
        self.reader.close()
        self._files.pop(STATE, None)

    def _open(self, name: str) -> Any:
        if name not in self._files:
            path = self._path / name
            if self._manifest.format == 1:
                work = functools.partial(format1.open_file, path.with_suffix(".pt"), self.reader)
            else:
                work = functools.partial(
                    open_archive, storage_errors.require_name(path), self.reader, in_part=self._in_part
                )
            self._files[name] = storage_errors.retry(work)
        return self._files[name]

    def of_rank(self, rank: int) -> Any:
        """The contents of that rank's own file."""
        return self._open(rank_file(rank))

    def state(self, name: str, rank: int) -> Any:
        own = self.of_rank(rank)
        if name in own["objects"]:
            return own["objects"][name]
        return tree.replace(self._open(STATE)[name], own["differences"].get(name, {}))

    def merged_state(self, name: str) -> Any:
        """Of an optimizer of which each rank has saved a part."""
        return merge([self.state(name, rank) for rank in range(self._manifest.world_size)])

    def fill(self, target: Any, saved: Sharded, rank: int) -> None:
        """Give a tensor, or this rank's part of a DTensor, the saved values. `rank`'s file is tried first."""
        own = [Piece.of(*each) for each in self.of_rank(rank).get("pieces", {}).get(saved.key, [])]
        for box in self._layouts.boxes(target):
            offsets, part = box
            same = [each for each in own if (each.offsets, each.shape) == (offsets, part.shape)]
            pieces = same or self._pieces.get(saved.key, [])
            if sharded.fill(box, pieces) < part.numel():
                raise CheckpointError(f"the checkpoint lacks a part of the sharded tensor {saved.key}")

    @functools.cached_property
    def _pieces(self) -> dict[str, list[Piece]]:
        if self._manifest.format == 1:
            folder = self._path / OURS / "sharded"
            tensors = storage_errors.retry(lambda: format1.distributed_tensors(folder, self.reader))
            return {key: pieces for key, (_, _, pieces) in tensors.items()}
        path = storage_errors.require_name(self._path / SHARD_INDEX)
        with naming(path):
            index = json.loads(storage_errors.retry(path.read_bytes))
        return {
            key: [
                Piece(tuple(offsets), tuple(shape), functools.partial(self._piece, key, rank, number))
                for rank, number, offsets, shape in places
            ]
            for key, places in index.items()
        }

    def _piece(self, key: str, rank: int, number: int) -> Any:
        return self.of_rank(rank)["pieces"][key][number][1]
