"""Opens files of `torch.save` without their tensors' data, which is then read straight to where it belongs.

Mapping a file would be shorter. But a mapping counts against a process's memory limits, and it turns a
passing fault of the file system into a bus error.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import weakref
import zipfile
from collections import Counter
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import torch

from preempt.checkpoint import storage, tree
from preempt.checkpoint.digests import is_dense
from preempt.checkpoint.files import naming
from preempt.checkpoint.transfer import Transfer, as_bytes

_SMALL = 4096  # Storages below this size are read at once.
_CPU = torch.device("cpu")


def is_stand_in(value: Any) -> TypeGuard[torch.Tensor]:
    """A checkpoint holds no tensor on the meta device, so one that is there has yet to be read."""
    return isinstance(value, torch.Tensor) and value.is_meta


class _SkippingFile(io.BufferedReader):
    """Pretends to read each large storage, but for those at the offsets in `wanted`."""

    def __init__(self, path: Path, wanted: Collection[int]) -> None:
        super().__init__(io.FileIO(path))
        with zipfile.ZipFile(self) as archive:
            self._records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        self._data_end = archive.start_dir
        self.seek(0)
        self._wanted = wanted
        self._skipped: int | None = None
        self.stand_ins: dict[int, torch.UntypedStorage] = {}
        self.uses = Counter[int]()

    def readinto(self, buffer: Any) -> int:
        at, size = self.tell(), memoryview(buffer).nbytes
        if size >= _SMALL and at + size <= self._data_end and at not in self._wanted:
            record = self._records[bisect.bisect(self._records, at, key=lambda r: r.header_offset) - 1]
            if record.file_size == size and record.filename.split("/")[-2:-1] == ["data"]:
                self._skipped = at
                self.seek(size, io.SEEK_CUR)
                return size
        return super().readinto(buffer)

    def stand_in(self, blank: torch.UntypedStorage) -> torch.UntypedStorage | None:
        """For the storage that torch has just read, if it has not."""
        at, self._skipped = self._skipped, None
        if at is None:
            return None
        self.uses[at] += 1
        return self.stand_ins.setdefault(at, torch.UntypedStorage(blank.nbytes(), device="meta"))


_loading: ContextVar[_SkippingFile | None] = ContextVar("preempt_loading", default=None)


def _restore_location(blank: Any, _location: str) -> Any:
    # A function as `map_location` would do the same, but torch refuses one if the file has a tensor subclass.
    file = _loading.get()
    return file.stand_in(blank) if file is not None else None


torch.serialization.register_package(1, lambda _storage: None, _restore_location)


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

    def open(self, path: Path) -> Any:
        """As `torch.load` with `weights_only`, but with a stand-in for each large, plain tensor."""
        try:
            contents, file = _load(path, ())
            found = {id(each): each for each in tree.find(contents, is_stand_in).values() if is_dense(each)}
            uses = Counter(id(each.untyped_storage()) for each in found.values())
            # What is inside a subclass or an object could not be put there later.
            if inside := {at for at, each in file.stand_ins.items() if uses[id(each)] < file.uses[at]}:
                contents, file = _load(path, inside)
        except (RuntimeError, TypeError):  # A kind of tensor that needs its data to be built.
            return torch.load(path, map_location="cpu", weights_only=True)
        self._records |= {id(each): _Record(path, at, each) for at, each in file.stand_ins.items()}
        return contents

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
        def read_into(view: memoryview) -> None:
            while view:
                if not (count := self._handles[record.path].readinto(view)):
                    raise EOFError(f"{record.path} has been cut short since it was checked")
                view = view[count:]

        def work() -> None:
            try:
                with naming(record.path):
                    if record.path not in self._handles:
                        self._handles[record.path] = io.FileIO(record.path)
                    self._handles[record.path].seek(record.offset + start)
                    self._transfer.fill(target, read_into)
            except OSError:
                self.close()  # A stale handle stays stale.
                raise

        storage.retry(work)


def _load(path: Path, wanted: Collection[int]) -> tuple[Any, _SkippingFile]:
    with naming(path), _SkippingFile(path, wanted) as file:
        token = _loading.set(file)
        try:
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False), file
        finally:
            _loading.reset(token)


def _is_one_run(tensor: torch.Tensor) -> bool:
    """Whether its values are a stretch of its storage's bytes, each once, as they stand."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
