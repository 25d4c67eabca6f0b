"""Opens the files of checkpoint format 1, and gives their contents in the form that format 2 has.

Format 1 has files of `torch.save`, and a folder of `torch.distributed.checkpoint` for the DTensors. The
frameworks write both kinds too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import io
import pickle
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path, PosixPath
from typing import Any

import torch

from preempt._base import storage_errors
from preempt._checkpoint import tree
from preempt._checkpoint.codec import TAG, Sharded
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.files import naming
from preempt._checkpoint.sharded import Piece
from preempt._checkpoint.stored import CPU, Extent, Reader, Stored, layout_of
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
_RECORDS = [
    f"torch.distributed.checkpoint.{name}" for name in ("metadata", "planner", "storage", "filesystem")
]


def open_file(path: Path, reader: Reader, span: range | None = None) -> Any:
    """The encoded state in a file, or in a `span` of it, with a `Stored` for each plain tensor."""
    if private.LAZY_LOAD.available():
        with contextlib.suppress(RuntimeError, TypeError):  # Some kinds of tensors are built from data.
            return _with_sharded(_open_lazily(path, reader, span))
    with _opened(path, span) as file:
        return _with_sharded(torch.load(file, map_location="cpu", weights_only=True))


def _with_sharded(node: Any) -> Any:
    if not tree.is_branch(node):
        return node
    if isinstance(node, dict) and node.get(TAG) == "sharded":
        return Sharded(*node["value"])
    return tree.like(node, [_with_sharded(child) for _, child in tree.children(node)])


class _Mapping:
    """Takes the place of a file's mapping. Its storages have no data, but for the offsets in `wanted`."""

    def __init__(self, path: Path, start: int, reader: Reader, wanted: Collection[int]) -> None:
        self._path, self._start, self._reader, self._wanted = path, start, reader, wanted
        self.empty: dict[int, torch.UntypedStorage] = {}
        self.uses = Counter[int]()

    def extent(self, at: int, size: int) -> Extent:
        return Extent(self._reader, self._path, self._start + at, size)

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        at, size = span.start, span.stop - span.start
        if at in self._wanted or not size:
            return self.extent(at, size).storage(CPU)
        self.uses[at] += 1
        return self.empty.setdefault(at, torch.UntypedStorage(size, device="meta"))


def _open_lazily(path: Path, reader: Reader, span: range | None) -> Any:
    def load(wanted: Collection[int]) -> tuple[Any, _Mapping]:
        mapping = _Mapping(path, span.start if span else 0, reader, wanted)
        with _opened(path, span) as file:
            return private.load_from(file, mapping), mapping

    state, mapping = load(())
    distinct = {id(each): each for each in tree.find(state, _has_no_data).values()}
    uses = Counter(id(each.untyped_storage()) for each in distinct.values())
    # What is inside a subclass or an object could not be put there later.
    inside = {at for at, each in mapping.empty.items() if uses[id(each)] < mapping.uses[at]}
    if inside:
        state, mapping = load(inside)
    extents = {id(each): mapping.extent(at, each.nbytes()) for at, each in mapping.empty.items()}

    def stored(tensor: Any) -> Stored:
        dtype, shape, stride, is_conj, is_neg = layout_of(tensor)
        extent = extents[id(tensor.untyped_storage())]
        return Stored(dtype, shape, stride, is_conj, is_neg, extent, tensor.storage_offset())

    return tree.replace(state, {keys: stored(each) for keys, each in tree.find(state, _has_no_data).items()})


def _has_no_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and is_dense(value)


class _FilePart(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, span: range) -> None:
        self._file, self._span, self.name = file, span, file.name
        file.seek(span.start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (self._span.start, self._file.tell(), self._span.stop)[whence]
        return self._file.seek(base + offset) - self._span.start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._span.stop - self._file.tell(), 0)])


@contextlib.contextmanager
def _opened(path: Path, span: range | None) -> Iterator[Any]:
    with naming(path), storage_errors.require_name(path).open("rb") as file:
        yield file if span is None else _FilePart(file, span)


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader unpickles anything, which would undo `weights_only`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return torch.Size
        if module == "torch.serialization" and "layout" in name:  # The private function that finds a layout.
            return _LAYOUTS.__getitem__
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib") and name == "PosixPath":
            return PosixPath
        if (module, name) == (_RECORDS[-1], "_StorageInfo"):
            return _ShardPlace
        if module in _RECORDS and "." not in name:
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta):
                return found
        raise CheckpointError(f"the metadata of its shards refers to {module}.{name}, which is not loaded")


class _ShardPlace:
    """Gets the fields of torch's private class for this, as they are in the stored files."""

    relative_path: str
    offset: int
    length: int


def distributed_tensors(folder: Path, reader: Reader) -> dict[str, tuple[Any, torch.dtype, list[Piece]]]:
    """The shape, the dtype and the pieces of each tensor in a folder of `torch.distributed.checkpoint`."""
    with _opened(folder / ".metadata", None) as file:
        metadata = _MetadataUnpickler(file).load()

    def piece(key: str, chunk: Any) -> Piece:
        place = places[key, tuple(chunk.offsets)]
        span = range(place.offset, place.offset + place.length)
        data = functools.partial(open_file, folder / place.relative_path, reader, span)
        return Piece(tuple(chunk.offsets), tuple(chunk.sizes), data)

    places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}
    found = {}
    for key, item in metadata.state_dict_metadata.items():
        if hasattr(item, "chunks"):  # Any other item is a pickle.
            pieces = [piece(key, chunk) for chunk in item.chunks if chunk.sizes.numel()]
            found[key] = tuple(item.size), item.properties.dtype, pieces
    return found
