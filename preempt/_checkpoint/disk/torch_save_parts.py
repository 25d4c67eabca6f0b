"""Gives the file that `torch.save` would write as a list of parts, without copying the tensors' data.

`torch.save` itself is slow for a large state. It copies each tensor to the host whole, through pageable
memory, and it computes a CRC that nothing checks.

Under `torch.serialization.skip_data`, it writes only the headers, and seeks over the place of each storage.
We record those writes and seeks, and put each storage into its gap. The caller can then write the parts in
its own, faster way.
"""

from __future__ import annotations

import io
import re
from contextvars import ContextVar
from typing import Any

import torch

from preempt._checkpoint.disk.transfer import as_bytes

# The name of a storage's record in the zip file. It stands in the header that comes just before the data.
_RECORD_NAME = re.compile(rb"/data/(\d+)")
_HEADER_BYTES = 1024
# While `outline` runs, this collects the storages by their ids, in the order in which torch numbers them.
_storages: ContextVar[dict[int, torch.UntypedStorage] | None] = ContextVar("preempt_storages", default=None)


def _note_storage(storage: Any) -> None:
    """torch asks this for the location of each storage. We return None, so it asks its own code next."""
    storages = _storages.get()
    if storages is not None:
        storages.setdefault(id(storage), storage)


torch.serialization.register_package(0, _note_storage, lambda _storage, _location: None)


class _Recorder(io.RawIOBase):
    """A file that records what torch writes, and the gaps that it seeks over.

    No method may raise, because torch's zip writer would then abort the process.
    """

    def __init__(self) -> None:
        super().__init__()
        self.written: list[list[bytes]] = [[]]
        """The writes before each gap, and last those after the last gap."""
        self.gap_sizes: list[int] = []

    def write(self, data: Any) -> int:
        copy = bytes(data)
        self.written[-1].append(copy)
        return len(copy)

    def seek(self, offset: int, _whence: int = io.SEEK_CUR) -> int:
        self.gap_sizes.append(offset)
        self.written.append([])
        return 0


def torch_save_parts(obj: object) -> list[bytes | torch.Tensor] | None:
    """Return the parts of the file that `torch.save(obj, ...)` would write, in order.

    Returns None if this does not work for `obj`, as with quantized tensors. Use `torch.save` itself then.
    """
    recorder = _Recorder()
    storages_by_id: dict[int, torch.UntypedStorage] = {}
    token = _storages.set(storages_by_id)
    try:
        with torch.serialization.skip_data():
            torch.save(obj, recorder)  # type: ignore[arg-type]
    except RuntimeError:
        return None
    finally:
        _storages.reset(token)

    storages = dict(enumerate(storages_by_id.values()))
    parts: list[bytes | torch.Tensor] = []
    for written, gap_size in zip(recorder.written, recorder.gap_sizes, strict=False):
        before_gap = b"".join(written)
        numbers = _RECORD_NAME.findall(before_gap[-_HEADER_BYTES:])
        if not numbers:
            return None
        storage = storages.pop(int(numbers[-1]), None)
        if storage is None or storage.nbytes() != gap_size:
            return None
        parts += [before_gap, as_bytes(storage)]
    parts.append(b"".join(recorder.written[-1]))
    return parts
