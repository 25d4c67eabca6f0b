"""Writes an encoded state to a file of format 2, and opens such a file without reading its tensors.

We call such a file an archive. It has three sections:

1. The bytes of the tensors' storages and of the packed containers, with nothing between them.
2. The index, which is a safe pickle of the encoded state. In it, each tensor names the place of its storage.
3. The length of the index, in eight bytes, little-endian.

Two things go to other files beside the archive, whose names begin like its own:

- Large tensors that may stay the same, such as frozen weights, go to `<name>-tensors-<k>.bin`. The next
  checkpoint can link to those files.
- Values that only torch can store, such as sparse tensors and tensor subclasses, go to `<name>-others.pt`.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from preempt._base import storage_errors
from preempt._checkpoint.disk.files import Writer, naming
from preempt._checkpoint.disk.transfer import Part, as_bytes, host_memory
from preempt._checkpoint.encoding import values
from preempt._checkpoint.encoding.codec import SIMPLE_TYPES, ShardedRef
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.packing import Buffers, Packed
from preempt._checkpoint.encoding.safe_pickle import Maker, Makers, Reducer, SafePickler, SafeUnpickler
from preempt._checkpoint.formats.stored import Reader, StoredStorage, StoredTensor, layout_of
from preempt.errors import CheckpointError

StorageId = tuple[torch.device, int]
"""The device and the address of a storage."""
LinkGroups = Mapping[StorageId, Hashable]
"""The group of each storage that may stay the same until the next save.

The storages of a group are likely to change together or not at all, so they go to the same files.
"""
_Place = tuple[int, int, int]
"""The number of a storage's file, its start and its size. The index can hold only a plain tuple."""

# After one weight has changed we write about this much again, but each further file costs a link and a sync.
_LINKABLE_FILE_BYTES = 64 << 20
_JOINED_BYTES = 1 << 18
_ARCHIVE_ITSELF = 0  # The number of that file. The files that can be linked count from 1.
_LENGTH_BYTES = 8


def storage_id(tensor: torch.Tensor) -> StorageId:
    """Return a key that is equal for the dense tensors that share a storage."""
    return tensor.device, tensor.untyped_storage().data_ptr()


def _linkable_file_name(archive_name: str, number: int) -> str:
    return f"{archive_name.removesuffix('.bin')}-tensors-{number}.bin"


def _torch_file_name(archive_name: str) -> str:
    return f"{archive_name.removesuffix('.bin')}-others.pt"


@dataclasses.dataclass
class FileContents:
    """The data that will go to one file."""

    number: int
    pieces: list[Any] = dataclasses.field(default_factory=list)
    """Buffers of bytes, and tensors. A tensor stands for its whole storage."""
    size: int = 0

    def parts(self) -> Iterator[Part]:
        """Yield the file's bytes. Small pieces are joined, since each part costs several calls to write."""
        small_parts: list[memoryview] = []
        small_bytes = 0
        for piece in self.pieces:
            part = _as_part(piece)
            is_small = isinstance(part, memoryview) and part.nbytes < _JOINED_BYTES
            if is_small:
                small_parts.append(part)
                small_bytes += part.nbytes
                if small_bytes < _JOINED_BYTES:
                    continue
            if small_parts:
                yield b"".join(small_parts)
                small_parts = []
                small_bytes = 0
            if not is_small:
                yield part
        yield b"".join(small_parts)


def _as_part(piece: Any) -> Any:
    """Return a view of a piece's bytes: a `memoryview`, or a flat tensor if they are on a device."""
    if not isinstance(piece, torch.Tensor):
        return memoryview(piece)
    storage = piece.untyped_storage()
    if piece.is_cpu:
        return host_memory(storage.data_ptr(), storage.nbytes())
    return as_bytes(storage)


class Archive(SafePickler):
    """The files for one encoded state, ready to be written. It refers to the tensors, and copies none.

    The constructor pickles the index. As the pickler meets each tensor, we give its storage a place in a
    file.
    """

    def __init__(self, name: str, state: Any, link_groups: LinkGroups) -> None:
        super().__init__()
        self._name = name
        self._link_groups = link_groups
        self._files = [FileContents(_ARCHIVE_ITSELF)]
        self._current_file_of_group: dict[Hashable, FileContents] = {}
        self._places: dict[tuple[StorageId, int], _Place] = {}  # By the storage's id and its size.
        self._tensor_makers: dict[tuple[Any, ...], Maker] = {}  # By the tensor's layout.
        self._left_to_torch: list[Any] = []
        self._index = self.dumps(state)

    @property
    def linkable_files(self) -> list[FileContents]:
        """The files that another checkpoint may have too."""
        return self._files[1:]

    def write(self, writer: Writer) -> None:
        """Write the archive and the files beside it, or link to those of the last checkpoint."""
        for file in self.linkable_files:
            writer.share(_linkable_file_name(self._name, file.number), file.parts)
        if self._left_to_torch:
            writer.save(self._left_to_torch, _torch_file_name(self._name), may_share=True)
        data = self._files[_ARCHIVE_ITSELF].parts()
        index_length = len(self._index).to_bytes(_LENGTH_BYTES, "little")
        writer.write(self._name, itertools.chain(data, [self._index, index_length]))

    def reducer_for(self, cls: type) -> Reducer:
        """`open_archive` has the other half of each of these cases."""
        if cls is torch.Tensor:
            return Archive._reduce_tensor
        if cls is Buffers:
            return Archive._reduce_buffers
        if cls is Packed:
            return lambda _, packed: (Maker("packed"), (packed.buffers, packed.tensors, packed.devices))
        if cls is ShardedRef:
            return lambda _, ref: (Maker("sharded"), (ref.key, ref.shape, ref.dtype, ref.placements))
        if cls in SIMPLE_TYPES:
            return lambda _, value: (Maker("value"), values.split(value))
        return Archive._leave_to_torch

    def _leave_to_torch(self, value: Any) -> Any:
        self._left_to_torch.append(value)
        return Maker("torch"), (len(self._left_to_torch) - 1,)

    def _reduce_buffers(self, buffers: Buffers) -> Any:
        file = self._files[_ARCHIVE_ITSELF]
        start = file.size
        file.pieces += buffers.read()
        file.size += sum(buffers.sizes)
        return Maker("buffers"), (start, buffers.sizes)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """Give the tensor's storage a place, unless it has one. This is inline for speed."""
        if not is_dense(tensor):
            return self._leave_to_torch(tensor)
        layout = layout_of(tensor)
        if layout not in self._tensor_makers:
            self._tensor_makers[layout] = Maker("tensor", *layout)
        storage = tensor.untyped_storage()
        identity = tensor.device, storage.data_ptr()  # This is `storage_id(tensor)`.
        size = storage.nbytes()
        place = self._places.get((identity, size))
        if place is None:
            file = self._file_for(identity)
            place = file.number, file.size, size
            self._places[identity, size] = place
            file.pieces.append(tensor)
            file.size += size
        return self._tensor_makers[layout], (place, tensor.storage_offset())

    def _file_for(self, storage: StorageId) -> FileContents:
        """Return the file that a storage goes to. A group gets a new file when its current one is full."""
        if storage not in self._link_groups:
            return self._files[_ARCHIVE_ITSELF]
        group = self._link_groups[storage]
        file = self._current_file_of_group.get(group)
        if file is None or file.size >= _LINKABLE_FILE_BYTES:
            file = FileContents(len(self._files))
            self._files.append(file)
            self._current_file_of_group[group] = file
        return file


@dataclasses.dataclass(frozen=True)
class NotAllowed:
    """Stands for a value from a file that torch refuses to load, because of a class that is not allowed."""

    error: Exception


def open_archive(path: Path, reader: Reader, *, in_part: bool = False) -> Any:
    """Return the encoded state in an archive, with a `StoredTensor` for each dense tensor.

    Pass `in_part` if you need only some of the state. If torch then refuses to load the file of the other
    values, each of those becomes a `NotAllowed`, and the rest of the state can still be used.
    """

    @functools.cache  # The `Reader` keeps a file open only while it gets the same `Path` object.
    def path_of_file(number: int) -> Path:
        if number == _ARCHIVE_ITSELF:
            return path
        return path.with_name(_linkable_file_name(path.name, number))

    @functools.cache  # Tensors with the same place get the same object, and so share their memory again.
    def storage_at(place: _Place) -> StoredStorage:
        number, start, size = place
        return StoredStorage(reader, path_of_file(number), start, size)

    def tensor_maker(dtype: torch.dtype, shape: Any, stride: Any, is_conj: bool, is_neg: bool) -> Any:
        return lambda place, offset: StoredTensor(
            dtype, shape, stride, is_conj, is_neg, storage_at(place), offset
        )

    def make_buffers(start: int, sizes: list[int]) -> Buffers:
        return Buffers(sizes, functools.partial(_read_buffers, reader, path, start, sizes))

    def make_packed(buffers: Buffers, tensors: list[Any], devices: list[tuple[str, int]]) -> Packed:
        return Packed(buffers, tensors, devices, is_in_memory=False)

    def make_sharded_ref(*fields: Any) -> ShardedRef:
        return ShardedRef(*fields)

    left_to_torch: Callable[[], Any] = functools.cache(lambda: _load_torch_file(path, in_part=in_part))

    # A pickle can set the attributes of what it gets. So it gets functions that we make anew for this one
    # file, and never a class or a function of a module.
    makers: Makers = {
        "tensor": tensor_maker,
        "buffers": lambda: make_buffers,
        "packed": lambda: make_packed,
        "sharded": lambda: make_sharded_ref,
        "value": lambda: functools.partial(_join_simple_value),
        "torch": lambda: lambda number: left_to_torch()[number],
    }
    return SafeUnpickler(_read_index(path), makers).load()


def _read_index(path: Path) -> bytes:
    with naming(path), path.open("rb") as file:
        end_of_index = file.seek(-_LENGTH_BYTES, io.SEEK_END)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        file.seek(end_of_index - length)
        return file.read(length)


def _load_torch_file(archive: Path, *, in_part: bool) -> Any:
    """Return the values that were left to torch, which the caller looks up by their numbers."""
    path = storage_errors.require_visible(archive.with_name(_torch_file_name(archive.name)))
    try:
        with naming(path):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not in_part:
            raise
        return defaultdict(functools.partial(NotAllowed, error))


def _join_simple_value(tag: str, parts: Any) -> Any:
    value = values.join(tag, parts)
    if type(value) not in SIMPLE_TYPES:
        raise CheckpointError(f"the index of a checkpoint has a {tag}, which ours never do")
    return value


def _read_buffers(reader: Reader, path: Path, start: int, sizes: list[int]) -> list[Any]:
    """Read each buffer into memory of its own, so that a replay buffer frees it by dropping that one item."""
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        reader.read_into(buffer.data, path, start)
        start += len(buffer)
    return buffers
