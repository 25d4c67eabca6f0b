"""Opens files of `torch.save` without their tensors' data, which is then read straight to where it belongs.

Mapping a file would be shorter. But a mapping counts against a process's memory limits, and it turns a
passing fault of the file system into a bus error.
"""

from __future__ import annotations

import contextlib
import functools
import io
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import torch

from preempt import _torch_private as private
from preempt.checkpoint import storage, tree
from preempt.checkpoint.digests import is_dense
from preempt.checkpoint.files import naming
from preempt.checkpoint.outline import is_plain
from preempt.checkpoint.transfer import Transfer, as_bytes

_SMALL = 4096  # Storages below this size are read at once.
_CPU = torch.device("cpu")


def is_stand_in(value: Any) -> TypeGuard[torch.Tensor]:
    """A checkpoint holds no tensor on the meta device, so one that is there has yet to be read."""
    return isinstance(value, torch.Tensor) and value.is_meta


class _Contents:
    """Takes the place of a file's mapping. Large storages are stand-ins, but for the offsets in `wanted`."""

    def __init__(self, file: BinaryIO, wanted: Collection[int], small: int) -> None:
        self._file, self._wanted, self._small = file, wanted, small
        self.stand_ins: dict[int, torch.UntypedStorage] = {}
        self.uses = Counter[int]()

    def __getitem__(self, span: slice) -> torch.UntypedStorage:
        at, size = span.start, span.stop - span.start
        if size >= self._small and at not in self._wanted:
            self.uses[at] += 1
            return self.stand_ins.setdefault(at, torch.UntypedStorage(size, device="meta"))
        data = torch.empty(size, dtype=torch.uint8, device=_CPU)
        self._file.seek(at)
        _read_into(self._file, data.numpy().data)
        return data.untyped_storage()


def _read_into(file: Any, view: memoryview) -> None:
    while view:
        if not (count := file.readinto(view)):
            raise EOFError(f"{file.name} has been cut short since it was checked")
        view = view[count:]


@dataclass(frozen=True)
class _Record:
    path: Path
    offset: int
    stand_in: torch.UntypedStorage


class LazyFiles:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._handles: dict[Path, io.FileIO] = {}
        self._whole = weakref.WeakValueDictionary[tuple[int, torch.device], torch.UntypedStorage]()
        self._transfer = Transfer()
        self._heads: dict[int, tuple[bytes, torch.Tensor]] = {}
        """By the length of a file with one tensor: all that comes before its data, and what that says."""

    def open(self, path: Path, span: range | None = None, *, small: int = _SMALL) -> Any:
        """As `torch.load` with `weights_only`, but with a stand-in for each large, plain tensor.

        `span` is for a file that has several such files in it.
        """
        if private.LAZY_LOAD.available():
            with contextlib.suppress(RuntimeError, TypeError):  # Some kinds of tensors are built from data.
                return self._open_lazily(path, span, small)
        with _opened(path, span) as file:
            return torch.load(file, map_location="cpu", weights_only=True)

    def open_tensor(self, path: Path, span: range) -> torch.Tensor:
        """`open`, for one of many files with one tensor each. Most have the headers of an earlier one."""
        head, like = self._heads.get(len(span), (b"", None))
        if like is not None and _head(path, span, len(head)) == head:
            data = torch.UntypedStorage(like.untyped_storage().nbytes(), device="meta")
            self._records[id(data)] = _Record(path, span.start + len(head), data)
            return like.new_empty(0).set_(data, like.storage_offset(), like.shape, like.stride())
        tensor: torch.Tensor = self.open(path, span, small=1)
        if is_stand_in(tensor) and is_plain(tensor):
            length = self._records[id(tensor.untyped_storage())].offset - span.start
            self._heads[len(span)] = _head(path, span, length), tensor
        return tensor

    def _open_lazily(self, path: Path, span: range | None, small: int) -> Any:
        state, file = _load(path, span, (), small)
        found = {id(each): each for each in tree.find(state, is_stand_in).values() if is_dense(each)}
        uses = Counter(id(each.untyped_storage()) for each in found.values())
        # What is inside a subclass or an object could not be put there later.
        if inside := {at for at, each in file.stand_ins.items() if uses[id(each)] < file.uses[at]}:
            state, file = _load(path, span, inside, small)
        start = span.start if span else 0
        self._records |= {id(each): _Record(path, start + at, each) for at, each in file.stand_ins.items()}
        return state

    def read(self, tensor: torch.Tensor, device: torch.device = _CPU) -> torch.Tensor:
        """The tensor that `tensor` stands for, or itself. Those that shared a storage do so again."""
        if not is_stand_in(tensor):
            return tensor.to(device)
        key = id(tensor.untyped_storage())
        if (data := self._whole.get((key, device))) is None:
            whole = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device=device)
            self._fill(whole, self._records[key], 0)
            data = self._whole[key, device] = whole.untyped_storage()
        result = torch.empty(0, dtype=tensor.dtype, device=device)
        result.set_(data, tensor.storage_offset(), tensor.shape, tensor.stride())
        result = -result if tensor.is_neg() else result
        return result.conj() if tensor.is_conj() else result

    def read_all(self, state: Any) -> Any:
        return tree.replace(state, {keys: self.read(t) for keys, t in tree.find(state, is_stand_in).items()})

    def read_into(self, target: torch.Tensor, tensor: torch.Tensor) -> None:
        """As `target.copy_(self.read(tensor))`, with no copy between if they are laid out alike."""
        alike = (target.dtype, target.shape, target.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
        if not (alike and _is_one_run(tensor) and _is_one_run(target)):
            target.copy_(self.read(tensor))
            return
        start = target.storage_offset() * target.element_size()
        run = as_bytes(target.untyped_storage())[start : start + target.nbytes]
        record = self._records[id(tensor.untyped_storage())]
        self._fill(run, record, int(tensor.storage_offset()) * tensor.element_size())

    def close(self) -> None:
        while self._handles:
            with contextlib.suppress(OSError):
                self._handles.popitem()[1].close()

    def _fill(self, target: torch.Tensor, record: _Record, start: int) -> None:
        def work() -> None:
            try:
                with naming(record.path):
                    if record.path not in self._handles:
                        self._handles[record.path] = io.FileIO(record.path)
                    (file := self._handles[record.path]).seek(record.offset + start)
                    self._transfer.fill(target, functools.partial(_read_into, file))
            except OSError:
                self.close()  # A stale handle stays stale.
                raise

        storage.retry(work)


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
    with naming(path), path.open("rb") as file:
        yield file if span is None else _FilePart(file, span)


def _head(path: Path, span: range, length: int) -> bytes:
    with _opened(path, span) as file:
        return bytes(file.read(length))


def _load(path: Path, span: range | None, wanted: Collection[int], small: int) -> tuple[Any, _Contents]:
    with _opened(path, span) as file:
        contents = _Contents(file, wanted, small)
        return private.load_from(file, contents), contents


def _is_one_run(tensor: torch.Tensor) -> bool:
    """Whether its values are a stretch of its storage's bytes, each once, as they stand."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
