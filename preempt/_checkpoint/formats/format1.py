"""Opens the files that `torch.save` and `torch.distributed.checkpoint` write, without reading their tensors.

Checkpoints of format 1 consist of such files, and the frameworks write them too. We return their contents in
the same form as those of format 2, with a `StoredTensor` for each dense tensor.

To leave the data in the file, we run torch's safe loader as it runs for `torch.load(mmap=True)`. In that mode
it takes each storage as a slice of the file's mapping. We give it a fake mapping, whose slices are storages
on the meta device, and remember the place in the file that each of them stands for.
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
from preempt._checkpoint.disk.files import naming
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import TAG, ShardedRef
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.formats.sharded import Piece, TensorInPieces
from preempt._checkpoint.formats.stored import CPU, Reader, StoredStorage, StoredTensor, layout_of
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

_LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
_DCP = "torch.distributed.checkpoint"
# The modules whose dataclasses and enums a `.metadata` file may name.
_METADATA_MODULES = [f"{_DCP}.{name}" for name in ("metadata", "planner", "storage", "filesystem")]


# Files of `torch.save`.


def open_file(path: Path, reader: Reader, span: range | None = None) -> Any:
    """Return the encoded state in a file of `torch.save`, or in the range of bytes `span` of a larger file.

    If the tensors cannot be left in the file, they are read to the CPU.
    """
    if private.LAZY_LOAD.available():
        # Some kinds of tensors cannot be built without their data.
        with contextlib.suppress(RuntimeError, TypeError):
            return _with_sharded_refs(_open_lazily(path, reader, span))
    with _opened(path, span) as file:
        return _with_sharded_refs(torch.load(file, map_location="cpu", weights_only=True))


def _with_sharded_refs(node: Any) -> Any:
    """Return the tree with a `ShardedRef` for each DTensor, which format 1 stores as a dict with a tag."""
    if not tree.is_branch(node):
        return node
    if isinstance(node, dict) and node.get(TAG) == "sharded":
        return ShardedRef(*node["value"])
    return tree.rebuild(node, [_with_sharded_refs(child) for _, child in tree.children(node)])


class _FakeMapping:
    """Takes the place of a file's mapping. Its slices have no data, except those at the offsets `to_read`."""

    def __init__(self, path: Path, start: int, reader: Reader, to_read: Collection[int]) -> None:
        self._path = path
        self._start = start
        self._reader = reader
        self._to_read = to_read
        self.meta_storages: dict[int, torch.UntypedStorage] = {}
        """The storages without data that torch has got, by their offsets."""
        self.requests = Counter[int]()
        """How often torch has asked for each of those. It asks once for each tensor."""

    def stored_at(self, offset: int, size: int) -> StoredStorage:
        return StoredStorage(self._reader, self._path, self._start + offset, size)

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        offset = span.start
        size = span.stop - span.start
        if offset in self._to_read or size == 0:
            return self.stored_at(offset, size).read(CPU)
        self.requests[offset] += 1
        return self.meta_storages.setdefault(offset, torch.UntypedStorage(size, device="meta"))


def _open_lazily(path: Path, reader: Reader, span: range | None) -> Any:
    """Load a file through a `_FakeMapping`, and put a `StoredTensor` in the place of each empty tensor."""

    def load(to_read: Collection[int]) -> tuple[Any, _FakeMapping]:
        mapping = _FakeMapping(path, span.start if span else 0, reader, to_read)
        with _opened(path, span) as file:
            return private.load_from(file, mapping), mapping

    state, mapping = load(())
    # We cannot replace a tensor that is inside a subclass or an object. So we load again, with their data.
    hidden = _offsets_of_hidden_tensors(state, mapping)
    if hidden:
        state, mapping = load(hidden)

    storages = {
        id(storage): mapping.stored_at(offset, storage.nbytes())
        for offset, storage in mapping.meta_storages.items()
    }
    replacements = {}
    for keys, tensor in tree.find(state, _has_no_data).items():
        dtype, shape, stride, is_conj, is_neg = layout_of(tensor)
        storage = storages[id(tensor.untyped_storage())]
        replacements[keys] = StoredTensor(
            dtype, shape, stride, is_conj, is_neg, storage, tensor.storage_offset()
        )
    return tree.replace(state, replacements)


def _offsets_of_hidden_tensors(state: Any, mapping: _FakeMapping) -> set[int]:
    """Return the offsets of the storages from which torch has made more tensors than the tree shows."""
    visible_tensors = {id(tensor): tensor for tensor in tree.find(state, _has_no_data).values()}
    visible_uses = Counter(id(tensor.untyped_storage()) for tensor in visible_tensors.values())
    return {
        offset
        for offset, storage in mapping.meta_storages.items()
        if visible_uses[id(storage)] < mapping.requests[offset]
    }


def _has_no_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and is_dense(value)


class _FilePart(io.RawIOBase):
    """Presents a range of a file's bytes as a whole file."""

    def __init__(self, file: io.BufferedReader, span: range) -> None:
        self._file = file
        self._span = span
        self.name = file.name
        file.seek(span.start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        bases = {io.SEEK_SET: self._span.start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._span.stop}
        return self._file.seek(bases[whence] + offset) - self._span.start

    def readinto(self, buffer: Any) -> int:
        bytes_left = max(self._span.stop - self._file.tell(), 0)
        return self._file.readinto(memoryview(buffer)[:bytes_left])


@contextlib.contextmanager
def _opened(path: Path, span: range | None) -> Iterator[Any]:
    with naming(path), storage_errors.require_visible(path).open("rb") as file:
        yield file if span is None else _FilePart(file, span)


# Folders of `torch.distributed.checkpoint`.


def distributed_tensors(folder: Path, reader: Reader) -> dict[str, TensorInPieces]:
    """Return the tensors in a folder of `torch.distributed.checkpoint`, by key. No data is read yet."""
    with _opened(folder / ".metadata", None) as file:
        metadata = _MetadataUnpickler(file).load()
    places = {(index.fqn, tuple(index.offset or ())): place for index, place in metadata.storage_data.items()}

    def piece(key: str, chunk: Any) -> Piece:
        """Each chunk is a whole file of `torch.save`, somewhere inside a larger file."""
        place = places[key, tuple(chunk.offsets)]
        span = range(place.offset, place.offset + place.length)
        open_chunk = functools.partial(open_file, folder / place.relative_path, reader, span)
        return Piece(tuple(chunk.offsets), tuple(chunk.sizes), open_chunk)

    tensors = {}
    for key, item in metadata.state_dict_metadata.items():
        if hasattr(item, "chunks"):  # Any other item is a pickle, which we do not load.
            pieces = [piece(key, chunk) for chunk in item.chunks if chunk.sizes.numel()]
            tensors[key] = TensorInPieces(tuple(item.size), item.properties.dtype, pieces)
    return tensors


class _MetadataUnpickler(pickle.Unpickler):
    """Reads a `.metadata` file, and allows only the types that belong in it.

    torch's own reader unpickles anything. A checkpoint could then run code in spite of `weights_only`.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return torch.Size
        if module == "torch.serialization" and "layout" in name:  # The private function that finds a layout.
            return _LAYOUTS.__getitem__
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib") and name == "PosixPath":
            return PosixPath
        if (module, name) == (f"{_DCP}.filesystem", "_StorageInfo"):
            return _ShardPlace
        if module in _METADATA_MODULES and "." not in name:  # A dotted name could reach any other object.
            found = super().find_class(module, name)
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta):
                return found
        raise CheckpointError(f"the metadata of its shards refers to {module}.{name}, which is not loaded")


class _ShardPlace:
    """Takes the place of torch's private class `_StorageInfo`. The unpickler sets these fields."""

    relative_path: str
    offset: int
    length: int
