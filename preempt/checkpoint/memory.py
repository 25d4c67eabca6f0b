"""Room for the one copy that a background save writes from."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

_BLOCK = 64 << 20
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
        self._blocks: list[mmap.mmap] = []
        self.used = 0
        self.touched = 0

    def reset(self) -> None:
        self.used = 0

    def free(self) -> None:
        self._blocks = []  # Each is unmapped once the last view of it is gone.
        self.used = self.touched = 0

    def copy(self, data: memoryview) -> list[memoryview]:
        """Copy `data` in, and return the pieces that now hold it."""
        pieces = []
        while data:
            index, start = divmod(self.used, _BLOCK)
            if index == len(self._blocks):
                self._blocks.append(_new_block())
            piece = memoryview(self._blocks[index])[start : start + len(data)]
            _copy(piece, data[: len(piece)])
            pieces.append(piece)
            data = data[len(piece) :]
            self.used += len(piece)
        self.used += -self.used % _CACHE_LINE
        self.touched = max(self.touched, self.used)
        return pieces


def _new_block() -> mmap.mmap:
    block = mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Shared with a forked DataLoader worker, every page would be duplicated by the next save.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(getattr(mmap, advice))
    return block


class _Writable:
    """Shows read-only bytes to torch, which warns about any buffer that it could not write to."""

    def __init__(self, data: memoryview) -> None:
        interface = np.frombuffer(data, np.uint8).__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _PARALLEL or torch.get_num_threads() == 1:
        target[:] = source
    else:
        torch.frombuffer(target, dtype=torch.uint8).copy_(torch.from_numpy(np.asarray(_Writable(source))))
