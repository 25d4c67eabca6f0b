"""Tensors and bytes that are still in a checkpoint's files, and are read straight to where they belong.

Mapping a file would be shorter. But a mapping counts against a process's memory limits, and it turns a
passing fault of the file system into a bus error.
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
from preempt._checkpoint import tree
from preempt._checkpoint.files import naming
from preempt._checkpoint.transfer import Transfer, as_bytes, host_memory

CPU = torch.device("cpu")


class Reader:
    """For one thread. It keeps the file of the last read open, until `close`."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: io.FileIO | None = None
        self._transfer = Transfer()

    def read_into(self, view: memoryview, path: Path, start: int) -> None:
        try:
            self._read_into(view, path, start)
        except OSError:
            storage_errors.retry(functools.partial(self._read_again, view, path, start))

    def _read_again(self, view: memoryview, path: Path, start: int) -> None:
        self.close()  # A stale handle stays stale.
        with naming(path):
            self._read_into(view, storage_errors.require_name(path), start)

    def _read_into(self, view: memoryview, path: Path, start: int) -> None:
        if self._file is None or self._path is not path:
            self.close()
            self._file, self._path = io.FileIO(path), path
        self._file.seek(start)
        while view:
            count = self._file.readinto(view)
            if not count:
                raise EOFError(f"{path} has been cut short since it was checked")
            view = view[count:]

    def fill(self, target: torch.Tensor, path: Path, start: int) -> None:
        """The values of `target` must be one stretch of memory."""
        if target.is_cpu:
            self.read_into(host_memory(target.data_ptr(), target.nbytes), path, start)
            return
        first = target.storage_offset() * target.element_size()
        run = as_bytes(target.untyped_storage())[first : first + target.nbytes]
        self._transfer.fill(run, lambda view, done: self.read_into(view, path, start + done))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()


@dataclasses.dataclass(slots=True, eq=False)
class Extent:
    """The bytes of one storage in a file."""

    reader: Reader
    path: Path
    start: int
    size: int
    _last_read: weakref.ref[torch.UntypedStorage] | None = None

    def storage(self, device: torch.device) -> torch.UntypedStorage:
        """The same one again, for as long as any tensor uses it."""
        data = None if self._last_read is None else self._last_read()
        if data is None or data.device != device:
            whole = torch.empty(self.size, dtype=torch.uint8, device=device)
            self.reader.fill(whole, self.path, self.start)
            data = whole.untyped_storage()
            # Empty storages all have one address, but each must be able to grow by itself.
            self._last_read = weakref.ref(data) if self.size else None
        return data


@dataclasses.dataclass(slots=True, eq=False)
class Stored:
    """Stands for a plain tensor that has yet to be read."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_conj: bool
    is_neg: bool
    extent: Extent
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def narrow(self, dim: int, start: int, length: int) -> Stored:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * self.stride[dim])

    def read(self, device: torch.device = CPU) -> torch.Tensor:
        """Tensors that shared a storage do so again."""
        result = torch.empty(0, dtype=self.dtype, device=device)
        result.set_(self.extent.storage(device), self.offset, self.shape, self.stride)
        if self.is_neg:
            result = -result
        return result.conj() if self.is_conj else result

    def read_into(self, target: torch.Tensor) -> None:
        """As `target.copy_(self.read())`, with no copy between if they are laid out alike."""
        is_alike = (target.dtype, target.shape, target.stride()) == (self.dtype, self.shape, self.stride)
        if is_alike and _is_one_run(target) and not (self.is_conj or self.is_neg):
            start = self.extent.start + self.offset * self.dtype.itemsize
            self.extent.reader.fill(target, self.extent.path, start)
            torch.autograd.graph.increment_version(target)
        else:
            target.copy_(self.read())


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The first fields of a `Stored`."""
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def is_stored(value: Any) -> TypeGuard[Stored]:
    return type(value) is Stored


def read(tensor: Stored | torch.Tensor, device: torch.device = CPU) -> torch.Tensor:
    """Tensors that are not plain are read as their file is opened, and only have to move."""
    return tensor.read(device) if isinstance(tensor, Stored) else tensor.to(device)


def read_all(state: Any) -> Any:
    return tree.replace(state, {keys: each.read() for keys, each in tree.find(state, is_stored).items()})


def _is_one_run(tensor: torch.Tensor) -> bool:
    """Whether its values are a stretch of its storage's bytes, each once, as they stand."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
