"""Writes an encoded state to a file of format 2, and opens such a file without reading its tensors.

The file has the bytes of the storages one after another, with nothing between them. Then comes the index: a
safe pickle of the tree, in which each tensor names its place. The last eight bytes are the length of that.

Two things go to files beside it, whose names begin like its own. Large tensors that may stay as they are,
such as frozen weights, fill files that the next checkpoint can share. And values that only torch can store,
such as sparse tensors and subclasses, go through `torch.save`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from preempt._base import storage_errors
from preempt._checkpoint import values
from preempt._checkpoint.codec import SIMPLE_TYPES, Sharded
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.files import Writer, naming
from preempt._checkpoint.packing import Buffers, Packed
from preempt._checkpoint.pickles import Maker, SafePickler, SafeUnpickler
from preempt._checkpoint.stored import Extent, Reader, Stored, layout_of
from preempt._checkpoint.transfer import Part, as_bytes, host_memory
from preempt.errors import CheckpointError

Address = tuple[torch.device, int]
Groups = Mapping[Address, Hashable]
"""The storages that may stay as they are. Those of one group are likely to change together, or not at all."""

_SHARED_FILE_BYTES = 64 << 20  # A change costs about this much, and each file costs a link and a sync.
_JOINED_BYTES = 1 << 18
_OWN_FILE = 0


def address_of(tensor: torch.Tensor) -> Address:
    """Equal for the plain tensors that share a storage."""
    return tensor.device, tensor.untyped_storage().data_ptr()


def _shared_file(name: str, number: int) -> str:
    return f"{name.removesuffix('.bin')}-tensors-{number}.bin"


def _torch_file(name: str) -> str:
    return f"{name.removesuffix('.bin')}-others.pt"


@dataclasses.dataclass
class FileContents:
    """Storages, and other stretches of bytes."""

    number: int
    pieces: list[Any] = dataclasses.field(default_factory=list)
    size: int = 0

    def parts(self) -> Iterator[Part]:
        """Small pieces are joined, since each part costs several calls on its way to the disk."""
        small: list[memoryview] = []
        small_bytes = 0
        for piece in self.pieces:
            part = _as_part(piece)
            is_small = isinstance(part, memoryview) and part.nbytes < _JOINED_BYTES
            if is_small:
                small.append(part)
                small_bytes += part.nbytes
            if small and (small_bytes >= _JOINED_BYTES or not is_small):
                yield b"".join(small)
                small, small_bytes = [], 0
            if not is_small:
                yield part
        yield b"".join(small)


def _as_part(piece: Any) -> Any:
    if not isinstance(piece, torch.Tensor):
        return memoryview(piece)
    data = piece.untyped_storage()
    return host_memory(data.data_ptr(), data.nbytes()) if piece.is_cpu else as_bytes(data)


class Archive(SafePickler):
    """The files for one encoded state. It refers to the state's tensors, and has no copy of them."""

    def __init__(self, name: str, state: Any, groups: Groups) -> None:
        super().__init__()
        self._name, self._groups = name, groups
        self._files = [FileContents(_OWN_FILE)]
        self._open_files: dict[Hashable, FileContents] = {}
        self._places: dict[tuple[Address, int], tuple[int, int, int]] = {}
        self._makers: dict[tuple[Any, ...], Maker] = {}
        self._for_torch: list[Any] = []
        self._index = self.dumps(state)

    @property
    def shared_files(self) -> list[FileContents]:
        return self._files[1:]

    def write(self, writer: Writer) -> None:
        for file in self.shared_files:
            writer.share(_shared_file(self._name, file.number), file.parts)
        if self._for_torch:
            writer.save(self._for_torch, _torch_file(self._name), may_share=True)
        ending = self._index, len(self._index).to_bytes(8, "little")
        writer.write(self._name, itertools.chain(self._files[_OWN_FILE].parts(), ending))

    def reducer_for(self, cls: type) -> Callable[[Any, Any], Any]:
        reducers: dict[type, Callable[[Any, Any], Any]] = {
            torch.Tensor: Archive._tensor,
            Buffers: Archive._buffers,
            Packed: lambda _, it: (Maker("packed"), (it.buffers, it.tensors, it.devices)),
            Sharded: lambda _, it: (Maker("sharded"), (it.key, it.shape, it.dtype, it.placements)),
            **dict.fromkeys(SIMPLE_TYPES, lambda _, it: (Maker("value"), values.split(it))),
        }
        return reducers.get(cls, Archive._leave_to_torch)

    def _leave_to_torch(self, value: Any) -> Any:
        self._for_torch.append(value)
        return Maker("torch"), (len(self._for_torch) - 1,)

    def _buffers(self, buffers: Buffers) -> Any:
        own = self._files[_OWN_FILE]
        start = own.size
        own.pieces += buffers.read()
        own.size += sum(buffers.sizes)
        return Maker("buffers"), (start, buffers.sizes)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not is_dense(tensor):
            return self._leave_to_torch(tensor)
        layout = layout_of(tensor)
        if layout not in self._makers:
            self._makers[layout] = Maker("tensor", *layout)
        data = tensor.untyped_storage()
        address, size = (tensor.device, data.data_ptr()), data.nbytes()
        place = self._places.get((address, size))
        if place is None:
            file = self._file_for(address)
            place = self._places[address, size] = file.number, file.size, size
            file.pieces.append(tensor)
            file.size += size
        return self._makers[layout], (place, tensor.storage_offset())

    def _file_for(self, address: Address) -> FileContents:
        if address not in self._groups:
            return self._files[_OWN_FILE]
        group = self._groups[address]
        if group not in self._open_files or self._open_files[group].size >= _SHARED_FILE_BYTES:
            self._open_files[group] = FileContents(len(self._files))
            self._files.append(self._open_files[group])
        return self._open_files[group]


@dataclasses.dataclass(frozen=True)
class NotAllowed:
    """Stands for a value from a file that torch refuses to load in this process."""

    error: Exception


def open_archive(path: Path, reader: Reader, *, in_part: bool = False) -> Any:
    """The encoded state in the file, with a `Stored` for each plain tensor.

    A caller that reads the state only `in_part` gets a `NotAllowed` in place of such an error.
    """

    @functools.cache
    def file_with(number: int) -> Path:
        return path if number == _OWN_FILE else path.with_name(_shared_file(path.name, number))

    @functools.cache
    def extent(place: tuple[int, int, int]) -> Extent:
        return Extent(reader, file_with(place[0]), *place[1:])

    @functools.cache
    def left_to_torch() -> Any:
        other = storage_errors.require_name(path.with_name(_torch_file(path.name)))
        try:
            with naming(other):
                return torch.load(other, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not in_part:
                raise
            return defaultdict(functools.partial(NotAllowed, error))

    def tensors(dtype: torch.dtype, shape: Any, stride: Any, is_conj: bool, is_neg: bool) -> Any:
        return lambda place, offset: Stored(dtype, shape, stride, is_conj, is_neg, extent(place), offset)

    def buffers(start: int, sizes: list[int]) -> Buffers:
        return Buffers(sizes, functools.partial(_read_buffers, reader, path, start, sizes))

    makers: dict[str, Callable[..., Any]] = {
        "tensor": tensors,
        "buffers": lambda: buffers,
        "packed": lambda: lambda data, its_tensors, devices: Packed(data, its_tensors, devices, False),
        "sharded": lambda: lambda *fields: Sharded(*fields),
        "value": lambda: functools.partial(_simple_value),
        "torch": lambda: lambda number: left_to_torch()[number],
    }
    with naming(path), path.open("rb") as file:
        end = file.seek(-8, 2)
        length = int.from_bytes(file.read(8), "little")
        file.seek(end - length)
        index = file.read(length)
    return SafeUnpickler(index, makers).load()


def _simple_value(kind: str, parts: Any) -> Any:
    value = values.join(kind, parts)
    if type(value) not in SIMPLE_TYPES:
        raise CheckpointError(f"the index of a checkpoint has a {kind}, which ours never do")
    return value


def _read_buffers(reader: Reader, path: Path, start: int, sizes: list[int]) -> list[Any]:
    """Each gets memory of its own, which is freed when a replay buffer drops that one item."""
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        reader.read_into(buffer.data, path, start)
        start += len(buffer)
    return buffers
