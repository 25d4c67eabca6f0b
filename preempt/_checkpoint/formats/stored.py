"""Tensors that are still in a checkpoint's files, and can be read straight to where they belong.

Opening a checkpoint's file gives a `StoredTensor` in the place of each tensor. It has the tensor's shape and
dtype, so we can check that the state fits before we read any data. Later it reads the data into a live
tensor, so a resume needs no second copy of the state.

Mapping the file with `mmap` would take less code. But a mapping counts against a process's memory limits, and
it turns a temporary fault of the file system into a bus error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import math
import weakref
from pathlib import Path
from typing import Any, TypeGuard

import torch

from preempt._base import storage_errors
from preempt._checkpoint.disk.files import naming
from preempt._checkpoint.disk.transfer import Transfer, as_bytes, host_memory
from preempt._checkpoint.encoding import tree

CPU = torch.device("cpu")


class Reader:
    """Reads bytes from files, and tries again after a temporary fault. Only one thread may use it.

    It keeps the file of the last read open, until `close`. It can be used again after that.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: io.FileIO | None = None
        self._transfer = Transfer()

    def read_into(self, view: memoryview, path: Path, start: int) -> None:
        """Fill `view` with the bytes of the file from `start` on."""
        try:
            self._read_once(view, path, start)  # The first try goes without `retry`, which costs calls.
        except OSError:
            storage_errors.retry(functools.partial(self._reopen_and_read, view, path, start))

    def _reopen_and_read(self, view: memoryview, path: Path, start: int) -> None:
        self.close()  # A stale NFS handle stays stale.
        with naming(path):
            self._read_once(view, storage_errors.require_visible(path), start)

    def _read_once(self, view: memoryview, path: Path, start: int) -> None:
        """Fill `view` without another try. One read may return fewer bytes than we ask for, so we loop."""
        # We test identity, because comparing paths is slow. An equal path that is another object only costs
        # a new `open`.
        if self._file is None or self._path is not path:
            self.close()
            self._file = io.FileIO(path)
            self._path = path
        self._file.seek(start)
        while view:
            count = self._file.readinto(view)
            if not count:
                raise EOFError(f"{path} has been cut short since it was checked")
            view = view[count:]

    def fill(self, target: torch.Tensor, path: Path, start: int) -> None:
        """Fill a tensor on any device from the file. Its elements must be one block of memory."""
        if target.is_cpu:
            self.read_into(host_memory(target.data_ptr(), target.nbytes), path, start)
            return
        first_byte = target.storage_offset() * target.element_size()
        block = as_bytes(target.untyped_storage())[first_byte : first_byte + target.nbytes]
        self._transfer.fill(block, lambda view, done: self.read_into(view, path, start + done))

    def close(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()


@dataclasses.dataclass(slots=True, eq=False)
class StoredStorage:
    """The place in a file that has the bytes of one storage. Several tensors may be views of it."""

    reader: Reader
    path: Path
    start: int
    size: int
    _last_read: weakref.ref[torch.UntypedStorage] | None = None

    def read(self, device: torch.device) -> torch.UntypedStorage:
        """Return the storage. While any tensor uses it, further calls return the same one."""
        if self._last_read is not None:
            storage = self._last_read()
            if storage is not None and storage.device == device:
                return storage
        data = torch.empty(self.size, dtype=torch.uint8, device=device)
        self.reader.fill(data, self.path, self.start)
        storage = data.untyped_storage()
        # All empty storages had the same address at the save. We must not share them, since each may grow.
        if self.size > 0:
            self._last_read = weakref.ref(storage)
        return storage


@dataclasses.dataclass(slots=True, eq=False)
class StoredTensor:
    """Stands for a dense tensor whose data has not been read yet."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_conj: bool
    is_neg: bool
    storage: StoredStorage
    offset: int
    """Where the tensor begins in its storage, in elements."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def narrow(self, dim: int, start: int, length: int) -> StoredTensor:
        """Do what `torch.Tensor.narrow` does, without reading anything."""
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * self.stride[dim])

    def read(self, device: torch.device = CPU) -> torch.Tensor:
        """Return a new tensor. Tensors that shared a storage at the save share one again."""
        result = torch.empty(0, dtype=self.dtype, device=device)
        result.set_(self.storage.read(device), self.offset, self.shape, self.stride)
        if self.is_neg:
            result = -result
        if self.is_conj:
            result = result.conj()
        return result

    def read_into(self, target: torch.Tensor) -> None:
        """Do what `target.copy_(self.read())` does. With equal layouts, this needs no extra memory."""
        has_same_layout = (target.dtype, target.shape, target.stride()) == (
            self.dtype,
            self.shape,
            self.stride,
        )
        bytes_are_values = not (self.is_conj or self.is_neg)
        if has_same_layout and bytes_are_values and _is_one_block(target):
            start = self.storage.start + self.offset * self.dtype.itemsize
            self.storage.reader.fill(target, self.storage.path, start)
            torch.autograd.graph.increment_version(target)  # Tell autograd of the change, as `copy_` would.
        else:
            target.copy_(self.read())


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return the first five fields of the `StoredTensor` for a tensor."""
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def is_stored(value: Any) -> TypeGuard[StoredTensor]:
    return type(value) is StoredTensor


def read(tensor: StoredTensor | torch.Tensor, device: torch.device = CPU) -> torch.Tensor:
    """Return a tensor of an opened file on `device`.

    Tensors that are not dense were read when the file was opened, so they only have to move.
    """
    if isinstance(tensor, StoredTensor):
        return tensor.read(device)
    return tensor.to(device)


def read_all(state: Any) -> Any:
    """Return `state` with each `StoredTensor` read to the CPU."""
    return tree.replace(state, {keys: each.read() for keys, each in tree.find(state, is_stored).items()})


def _is_one_block(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's values are one block of its storage, with no gaps and no repeats."""
    if tensor.is_conj() or tensor.is_neg():  # Its storage does not have the values themselves.
        return False
    if tensor.is_contiguous():
        return True
    # A transposed or a channels-last tensor is contiguous once its dimensions are sorted by their strides.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
