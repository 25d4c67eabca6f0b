"""The memory that holds the copy for a background save."""

from __future__ import annotations

import contextlib
import mmap
import sys

import numpy as np
import torch

_BLOCK = 256 << 20
_CACHE_LINE = 64
_PARALLEL = 1 << 20  # From this size on, a copy is worth torch's threads.


class Arena:
    """Memory that is filled from the start for each save.

    It is kept between saves, because the first touch of a page costs several times the copy into it.
    """

    def __init__(self) -> None:
        self._blocks: list[memoryview] = []
        self.touched = 0
        self.reset()

    def reset(self) -> None:
        self.used = self._next = 0
        self._rest = memoryview(b"")

    def free(self) -> None:
        self._blocks = []  # Each is unmapped once the last view of it is gone.
        self.touched = 0
        self.reset()

    def copy(self, data: memoryview) -> memoryview:
        piece = self._take(len(data))
        if len(data) < _PARALLEL or torch.get_num_threads() == 1:
            piece[:] = data
        else:
            torch.frombuffer(piece, dtype=torch.uint8).copy_(torch.from_numpy(np.asarray(_Writable(data))))
        return piece

    def _take(self, size: int) -> memoryview:
        if size > len(self._rest):
            if self._next == len(self._blocks) or size > len(self._blocks[self._next]):
                self._blocks[self._next : self._next + 1] = [self._new_block(size)]
            self._rest = self._blocks[self._next]
            self._next += 1
        piece, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        self.used += size
        self.touched = max(self.touched, self.used)
        return piece

    def _new_block(self, least: int) -> memoryview:
        size = max(least, min(self.used, _BLOCK))
        try:
            # No huge pages: on a node whose memory is full of page cache, asking for them stalls.
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:  # A limit that we did not see coming, such as the node's on overcommitting.
            self.free()  # Training needs what is left.
            self.used = sys.maxsize
            raise MemoryError(str(error)) from None
        # Shared with a forked DataLoader worker, every page would be duplicated by the next save.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_DONTFORK)
        return memoryview(block)


class _Writable:
    """Shows read-only bytes to torch, which warns about any buffer that it could not write to."""

    def __init__(self, data: memoryview) -> None:
        interface = np.frombuffer(data, np.uint8).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
