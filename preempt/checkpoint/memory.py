"""The memory that holds the copy for a background save, and how much of it a node can spare."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

_BLOCK = 256 << 20
_CACHE_LINE = 64
_SHARE = 0.8  # Of the free memory. The rest is for training, which goes on meanwhile, and for dirty pages.
_PARALLEL = 1 << 20  # From this size on, a copy is worth torch's threads.

# The files of a cgroup's limits and usage, and the keys of the page cache that it could drop.
_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


def _cgroup_room(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, cache = _V1 if controllers else _V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # Slurm limits the job and the step, which lie above the task's own cgroup.
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            group = mount / level
            for limit in limits:
                with contextlib.suppress(OSError, ValueError):  # No such level in a container, or "max".
                    room = int((group / limit).read_text()) - int((group / usage).read_text())
                    stat = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                    yield room + sum(int(stat.get(key, 0)) for key in cache)


def spare_memory(root: Path = Path("/")) -> int:
    """The bytes that all ranks on this node together may take for copies."""
    room = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError, ValueError):
        room += _cgroup_room(root)
    return max(0, int(min(room) * _SHARE))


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

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a tensor from any device."""
        if type(tensor) is not torch.Tensor or not tensor.numel():
            return tensor.to("cpu", copy=True)
        return (
            torch.frombuffer(self._take(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        )

    def _take(self, size: int) -> memoryview:
        if size > len(self._rest):
            if self._next == len(self._blocks) or size > len(self._blocks[self._next]):
                self._blocks[self._next : self._next + 1] = [_new_block(max(size, _BLOCK))]
            self._rest = self._blocks[self._next]
            self._next += 1
        piece, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        self.used += size
        self.touched = max(self.touched, self.used)
        return piece


def _new_block(size: int) -> memoryview:
    # No huge pages: on a node whose memory is full of page cache, asking for them stalls on compaction.
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Shared with a forked DataLoader worker, every page would be duplicated by the next save.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_DONTFORK)
    return memoryview(block)


class _Writable:
    """Shows read-only bytes to torch, which warns about any buffer that it could not write to."""

    def __init__(self, data: memoryview) -> None:
        interface = np.frombuffer(data, np.uint8).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
