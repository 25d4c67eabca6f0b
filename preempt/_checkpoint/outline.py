"""What `torch.save` would write, with each tensor's data still where it is.

`torch.save` itself copies each tensor to the host whole, through pageable memory, and computes a CRC that
nothing checks. Under `skip_data` it writes only headers, and seeks over the place of each storage.
"""

from __future__ import annotations

import io
import re
from contextvars import ContextVar
from typing import Any

import torch

from preempt._checkpoint.transfer import as_bytes

_RECORD = re.compile(rb"/data/(\d+)")
_storages: ContextVar[dict[int, torch.UntypedStorage] | None] = ContextVar("preempt_storages", default=None)


def _note(storage: Any) -> None:
    """torch asks for the location of each storage as it pickles it, and numbers them in that order."""
    if (storages := _storages.get()) is not None:
        storages.setdefault(id(storage), storage)


torch.serialization.register_package(0, _note, lambda _storage, _location: None)


class _Recorder(io.RawIOBase):
    """Nothing here may raise: torch's zip writer would abort the process."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[list[bytes]] = [[]]
        self.holes: list[int] = []

    def write(self, data: Any) -> int:
        self.written[-1].append(bytes(data))
        return len(self.written[-1][-1])

    def seek(self, offset: int, _whence: int = io.SEEK_CUR) -> int:
        self.holes.append(offset)
        self.written.append([])
        return 0


def outline(obj: object) -> list[bytes | torch.Tensor] | None:
    """The parts of the file, in order. None if only `torch.save` can tell, as for quantized tensors."""
    recorder, found = _Recorder(), dict[int, torch.UntypedStorage]()
    token = _storages.set(found)
    try:
        with torch.serialization.skip_data():
            torch.save(obj, recorder)  # type: ignore[arg-type]
    except RuntimeError:
        return None
    finally:
        _storages.reset(token)
    storages = dict(enumerate(found.values()))
    parts: list[bytes | torch.Tensor] = []
    for written, size in zip(recorder.written, recorder.holes, strict=False):
        parts.append(header := b"".join(written))
        numbers = _RECORD.findall(header[-1024:])
        storage = storages.pop(int(numbers[-1]), None) if numbers else None
        if storage is None or storage.nbytes() != size:
            return None
        parts.append(as_bytes(storage))
    return [*parts, b"".join(recorder.written[-1])]
