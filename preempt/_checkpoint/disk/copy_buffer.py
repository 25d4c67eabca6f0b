"""The memory that holds a copy of the state while a background save writes it to disk."""

from __future__ import annotations

import contextlib
import mmap
import sys

import numpy as np
import torch

_BLOCK = 256 << 20  # Blocks grow up to this size. A single larger piece of data gets a block of its own size.
_CACHE_LINE = 64
_PARALLEL_COPY_BYTES = 1 << 20  # From this size on, it pays to let torch's threads do the copy.


class CopyBuffer:
    """Blocks of memory that each background save fills again from the start.

    We keep the blocks between saves, because the first touch of a new page costs several times as much as the
    copy into it.
    """

    def __init__(self) -> None:
        self._blocks: list[memoryview] = []
        self.touched = 0
        """The most bytes that any save has used. The process has that memory already."""
        self.reset()

    def reset(self) -> None:
        """Begin a new save, whose copies will overwrite the earlier ones."""
        self.used = 0
        """The bytes that this save has copied so far."""
        self._next_block = 0
        self._rest_of_block = memoryview(b"")

    def free(self) -> None:
        """Give the memory back. Each block is unmapped as soon as the last view of it is gone."""
        self._blocks = []
        self.touched = 0
        self.reset()

    def copy(self, data: memoryview) -> memoryview:
        """Return a copy of `data`, which is valid until `reset`. Raises `MemoryError` if there is no room."""
        piece = self._allocate(len(data))
        if len(data) < _PARALLEL_COPY_BYTES or torch.get_num_threads() == 1:
            piece[:] = data
        else:
            source = torch.from_numpy(np.asarray(_SeemsWritable(data)))
            torch.frombuffer(piece, dtype=torch.uint8).copy_(source)
        return piece

    def _allocate(self, size: int) -> memoryview:
        """Return the next `size` bytes of the current block. If they do not fit, go on to the next block."""
        if size > len(self._rest_of_block):
            number = self._next_block
            if number == len(self._blocks) or size > len(self._blocks[number]):
                # This appends a block, or replaces one of the last save that is too small.
                self._blocks[number : number + 1] = [self._new_block(size)]
            self._rest_of_block = self._blocks[number]
            self._next_block += 1
        piece = self._rest_of_block[:size]
        padding = -size % _CACHE_LINE  # So that the next piece begins at a cache line.
        self._rest_of_block = self._rest_of_block[size + padding :]
        self.used += size
        self.touched = max(self.touched, self.used)
        return piece

    def _new_block(self, least_bytes: int) -> memoryview:
        """Map new memory. Raises `MemoryError` if the system refuses."""
        size = max(least_bytes, min(self.used, _BLOCK))  # Each block about doubles what we have.
        try:
            # We do not ask for huge pages. That stalls on a node whose memory is full of page cache.
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            # We have met a limit that we did not see coming, such as the node's limit on overcommitting.
            self.free()  # Training needs the memory that is left.
            self.used = sys.maxsize  # This is over any limit, so the rest of this save goes straight to disk.
            raise MemoryError(str(error)) from None
        # If a forked DataLoader worker inherited the block, the next save would duplicate each of its pages.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_DONTFORK)
        return memoryview(block)


class _SeemsWritable:
    """Presents read-only bytes as a writable array. torch warns of any buffer that it could not write to."""

    def __init__(self, data: memoryview) -> None:
        interface = np.frombuffer(data, np.uint8).__array_interface__
        address, _is_read_only = interface["data"]
        self.__array_interface__ = {**interface, "data": (address, False)}
