"""Moves bytes between a GPU and a file, through two small buffers of pinned memory.

Copying a whole tensor to the host first would need as much memory as the tensor has, and the disk would idle
meanwhile. Instead we cut it into chunks. While the device fills or drains one buffer, the host writes or
reads the other.

The copies go on the caller's stream, so they come after the work that the caller has queued.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

CHUNK = 8 << 20
"""The size of each of the two buffers."""
_HEADER_BYTES = 4096  # A `bytes` object below this size does not make us wait for the device.

Part = bytes | memoryview | torch.Tensor
"""Some consecutive bytes of a file. A tensor here has one dimension and the dtype `uint8`, on any device."""


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a flat `uint8` tensor that is a view of the whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_memory(address: int, size: int) -> memoryview:
    """Return a view of a CPU tensor's memory. The caller must keep that tensor alive while it uses the view.

    A view through NumPy would be safer, but takes five times as long to make.
    """
    if size == 0:
        return memoryview(bytearray())
    return memoryview(_byte_array_type(size).from_address(address)).cast("B")


@functools.lru_cache(maxsize=1024)
def _byte_array_type(size: int) -> Any:
    return ctypes.c_ubyte * size


def _view(data: torch.Tensor) -> memoryview:
    return data.numpy().data


class Transfer:
    """The two buffers, and the copy that may be under way in one of them. Only one thread may use it."""

    def __init__(self) -> None:
        self._copying_on: torch.device | None = None

    @functools.cached_property
    def _buffers(self) -> Iterator[torch.Tensor]:
        """Gives the two buffers in turn. They are allocated only if a tensor is on a device."""
        # torch caches pinned memory that is freed, so each save gets the same memory again.
        both = torch.empty(2, CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
        return itertools.cycle(both.unbind())

    def _wait_for_copy(self) -> None:
        if self._copying_on is not None:
            torch.accelerator.current_stream(self._copying_on).synchronize()
            self._copying_on = None

    def to_host(self, parts: Iterable[Part]) -> Iterator[bytes | memoryview]:
        """Yield the bytes of the parts in order. Each piece is valid only until the next one is asked for."""
        # This has the buffer that the device is filling, and the small headers that come after it in the
        # file. We hold them back until the next copy has begun, so that the device works while the caller
        # writes.
        held_back: list[bytes | memoryview] = []
        for part in parts:
            if held_back and isinstance(part, bytes) and len(part) < _HEADER_BYTES:
                held_back.append(part)
            elif not isinstance(part, torch.Tensor) or part.is_cpu:
                self._wait_for_copy()
                yield from held_back
                yield _view(part) if isinstance(part, torch.Tensor) else part
                held_back = []
            else:
                for chunk in part.split(CHUNK):
                    self._wait_for_copy()
                    buffer = next(self._buffers)[: len(chunk)].copy_(chunk, non_blocking=True)
                    self._copying_on = chunk.device
                    yield from held_back
                    held_back = [_view(buffer)]
        self._wait_for_copy()
        yield from held_back

    def fill(self, target: torch.Tensor, read_into: Callable[[memoryview, int], None]) -> None:
        """Fill a flat `uint8` tensor on a device.

        `read_into` gets the buffer that it must fill, and the number of bytes that have been read before.
        """
        try:
            for number, chunk in enumerate(target.split(CHUNK)):
                buffer = next(self._buffers)[: len(chunk)]
                read_into(_view(buffer), number * CHUNK)  # Meanwhile the device drains the other buffer.
                self._wait_for_copy()
                chunk.copy_(buffer, non_blocking=True)
                self._copying_on = chunk.device
        finally:
            self._wait_for_copy()
