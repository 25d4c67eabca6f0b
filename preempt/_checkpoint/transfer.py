"""Moves bytes between a device and a file through two small pinned buffers.

While the device fills or drains one buffer, the host writes or reads the other. Copies go on the caller's
stream, so they come after the work that it has queued.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

CHUNK = 8 << 20
_HEADER_BYTES = 4096

Part = bytes | memoryview | torch.Tensor
"""A stretch of a file. A tensor is flat, and of bytes."""


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_memory(address: int, size: int) -> memoryview:
    """The caller must keep the tensor alive. A view through NumPy would take five times as long to make."""
    return memoryview(_byte_array(size).from_address(address)).cast("B") if size else memoryview(bytearray())


@functools.lru_cache(maxsize=1024)
def _byte_array(size: int) -> Any:
    return ctypes.c_ubyte * size


def _view(data: torch.Tensor) -> memoryview:
    return data.numpy().data


class Transfer:
    """For one thread. Tensors are flat, and of bytes."""

    def __init__(self) -> None:
        self._copying_on: torch.device | None = None

    @functools.cached_property
    def _buffers(self) -> Iterator[torch.Tensor]:
        # torch keeps pinned memory that is freed, so each save gets the same again.
        both = torch.empty(2, CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
        return itertools.cycle(both.unbind())

    def _wait(self) -> None:
        if self._copying_on is not None:
            torch.accelerator.current_stream(self._copying_on).synchronize()
            self._copying_on = None

    def to_host(self, parts: Iterable[Part]) -> Iterator[bytes | memoryview]:
        """The same bytes, in order. Each piece is good until the next is asked for."""
        waiting: list[bytes | memoryview] = []
        for part in parts:
            if waiting and isinstance(part, bytes) and len(part) < _HEADER_BYTES:
                waiting.append(part)
            elif not isinstance(part, torch.Tensor) or part.is_cpu:
                self._wait()
                yield from waiting
                yield _view(part) if isinstance(part, torch.Tensor) else part
                waiting = []
            else:
                for chunk in part.split(CHUNK):
                    self._wait()
                    buffer = next(self._buffers)[: len(chunk)].copy_(chunk, non_blocking=True)
                    self._copying_on = chunk.device
                    yield from waiting
                    waiting = [_view(buffer)]
        self._wait()
        yield from waiting

    def fill(self, target: torch.Tensor, read_into: Callable[[memoryview, int], None]) -> None:
        """For a tensor on a device. `read_into` is also told how many bytes have been read before."""
        try:
            for number, chunk in enumerate(target.split(CHUNK)):
                buffer = next(self._buffers)[: len(chunk)]
                read_into(_view(buffer), number * CHUNK)
                self._wait()
                chunk.copy_(buffer, non_blocking=True)
                self._copying_on = chunk.device
        finally:
            self._wait()
