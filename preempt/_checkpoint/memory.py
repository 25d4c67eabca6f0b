"""How much memory the ranks can spare for copies of their state, under each kind of limit."""

from __future__ import annotations

import contextlib
import re
import resource
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import psutil

_SHARE = 0.8  # Of the free memory. The rest is for training, which goes on meanwhile, and for dirty pages.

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


def _process_room() -> Iterator[int]:
    """Under `ulimit -v` and `-d`. What training has needed at its peak, it will need again."""
    sizes = re.findall(r"^(Vm\w+):\s+(\d+) kB", Path("/proc/self/status").read_text(errors="replace"), re.M)
    now = defaultdict(int, {name: int(size) << 10 for name, size in sizes})
    freed = max(now["VmPeak"] - now["VmSize"], 0)
    for limit, used in ((resource.RLIMIT_AS, now["VmSize"]), (resource.RLIMIT_DATA, now["VmData"])):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            yield max(0, int((most - used - freed) * _SHARE))


def _polled_limit() -> int | None:
    """A limit that only the scheduler enforces, by adding up the job's processes now and then.

    Slurm gives it as `ulimit -m`, which Linux ignores.
    """
    most = resource.getrlimit(resource.RLIMIT_RSS)[0]
    if most == resource.RLIM_INFINITY:
        return None
    with contextlib.suppress(OSError, ValueError):
        if any(room <= most for room in _cgroup_room(Path("/"))):
            return None  # A cgroup enforces it, and does not count shared pages twice.
    return most


def _resident() -> int:
    total, me = 0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


class Room(TypedDict):
    """What one rank knows of the memory that is free, in bytes."""

    host: str
    node: int
    process: int
    polled_limit: int | None
    resident: int


def room(*, measure: bool = True) -> Room:
    node, limit = (spare_memory(), _polled_limit()) if measure else (0, None)
    return {
        "host": socket.gethostname(),
        "node": node,
        "process": min(_process_room(), default=node) if measure else 0,
        "polled_limit": limit,
        "resident": _resident() if limit else 0,
    }


def slack(rooms: Sequence[Room], needs: Sequence[int] = ()) -> int:
    """What every rank could still take once each has taken its need. Negative if those do not fit."""
    by_host = defaultdict(list)
    for each, need in zip(rooms, needs or [0] * len(rooms), strict=True):
        by_host[each["host"]].append((each, need))
    left = []
    for ranks in by_host.values():
        resident = sum(each["resident"] for each, _ in ranks)
        spare = [each["node"] for each, _ in ranks]
        spare += [int((most - resident) * _SHARE) for each, _ in ranks if (most := each["polled_limit"])]
        left.append((max(min(spare), 0) - sum(need for _, need in ranks)) // len(ranks))
        left += [each["process"] - need for each, need in ranks]
    return min(left)
