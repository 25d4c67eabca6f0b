"""Finds out how much memory the ranks can spare for copies of their state.

A background save needs a copy of the state, and so may the load of an object. If that copy does not fit, the
job is killed for lack of memory. So we look at every kind of limit that a Slurm job may be under:

- the free memory of the node, and the limits of the job's cgroups, which the ranks on a node share;
- `ulimit -v` and `ulimit -d`, which apply to each process;
- a limit that Slurm enforces by polling, on clusters that do not use cgroups for memory.

Each rank measures with `room`. Rank 0 gathers the results, and combines them with `slack`.
"""

from __future__ import annotations

import contextlib
import re
import resource
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import psutil

# We take only this fraction of the free memory. The rest is for the training, which goes on meanwhile, and
# for the pages that wait to be written to disk.
_USABLE_FRACTION = 0.8


class Room(TypedDict):
    """What one rank knows about free memory, in bytes. It is a dict because it travels to rank 0 as JSON."""

    host: str
    node: int
    """What all ranks on the node may take together."""
    process: int
    """What this process may take."""
    polled_limit: int | None
    """The limit that Slurm enforces by polling, if there is one."""
    resident: int
    """What this rank and its children use now. It is measured only if there is a `polled_limit`."""


def room(*, measure: bool = True) -> Room:
    """Return what this rank knows about free memory. Without `measure`, report that none is free."""
    host = socket.gethostname()
    if not measure:
        return {"host": host, "node": 0, "process": 0, "polled_limit": None, "resident": 0}
    on_node = spare_memory()
    polled_limit = _polled_limit()
    return {
        "host": host,
        "node": on_node,
        "process": min(_spare_under_ulimits(), default=on_node),
        "polled_limit": polled_limit,
        "resident": _resident_with_children() if polled_limit else 0,
    }


def slack(rooms: Sequence[Room], needs: Sequence[int] = ()) -> int:
    """Return the bytes that every rank could still take, after each has taken what it `needs`.

    Both arguments are in the order of the ranks. The result is negative if the needs do not fit.
    """
    if not needs:
        needs = [0] * len(rooms)
    rooms_by_host = defaultdict(list)
    need_by_host: dict[str, int] = defaultdict(int)
    slacks = []
    for rank_room, need in zip(rooms, needs, strict=True):
        rooms_by_host[rank_room["host"]].append(rank_room)
        need_by_host[rank_room["host"]] += need
        slacks.append(rank_room["process"] - need)
    for host, its_rooms in rooms_by_host.items():
        left_on_host = _spare_on_host(its_rooms) - need_by_host[host]
        slacks.append(left_on_host // len(its_rooms))
    return min(slacks)


def _spare_on_host(rooms: list[Room]) -> int:
    """Return the bytes that these ranks of one node may take together."""
    resident = sum(each["resident"] for each in rooms)
    bounds = [each["node"] for each in rooms]
    for each in rooms:
        if each["polled_limit"]:
            bounds.append(int((each["polled_limit"] - resident) * _USABLE_FRACTION))
    return max(min(bounds), 0)


def spare_memory(root: Path = Path("/")) -> int:
    """Return the bytes that all ranks on this node may take together. Tests pass another `root`."""
    bounds = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError, ValueError):
        bounds += _free_in_cgroups(root)
    return max(0, int(min(bounds) * _USABLE_FRACTION))


class _CgroupFiles(NamedTuple):
    """The names that one version of cgroups uses for its memory controller."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]
    """The keys in `memory.stat` of the page cache, which counts as used but can be dropped."""


_CGROUP_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    page_cache=("total_inactive_file", "total_active_file"),
)
_CGROUP_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    page_cache=("inactive_file", "active_file"),
)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the free bytes under each memory limit of this process's cgroups."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            files = _CGROUP_V1
        else:
            continue
        # Slurm puts its limits on the cgroups of the job and the step, which lie above the task's own.
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            yield from _free_in_cgroup(root / files.mount / level, files)


def _free_in_cgroup(cgroup: Path, files: _CgroupFiles) -> Iterator[int]:
    """Yield the free bytes under each limit that this one cgroup has."""
    for limit_file in files.limits:
        # A container may not show this cgroup, and the file says "max" if there is no limit.
        with contextlib.suppress(OSError, ValueError):
            limit = int((cgroup / limit_file).read_text())
            usage = int((cgroup / files.usage).read_text())
            statistics = dict(row.split() for row in (cgroup / "memory.stat").read_text().splitlines())
            page_cache = sum(int(statistics.get(key, 0)) for key in files.page_cache)
            yield limit - usage + page_cache


def _spare_under_ulimits() -> Iterator[int]:
    """Yield the bytes that this process may take under `ulimit -v` and `ulimit -d`, for each that is set."""
    status = Path("/proc/self/status").read_text(errors="replace")
    sizes: dict[str, int] = defaultdict(int)
    for name, kibibytes in re.findall(r"^(Vm\w+):\s+(\d+) kB", status, re.MULTILINE):
        sizes[name] = int(kibibytes) * 1024
    # The training will again need what it has needed at its peak, although that memory is free right now.
    needed_again = max(sizes["VmPeak"] - sizes["VmSize"], 0)
    for kind, used in ((resource.RLIMIT_AS, sizes["VmSize"]), (resource.RLIMIT_DATA, sizes["VmData"])):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield max(0, int((limit - used - needed_again) * _USABLE_FRACTION))


def _polled_limit() -> int | None:
    """Return the limit that Slurm enforces by adding up the memory of the job's processes now and then.

    Slurm shows that limit as `ulimit -m`, which Linux itself ignores. Returns None if there is no such limit.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_RSS)
    if limit == resource.RLIM_INFINITY:
        return None
    with contextlib.suppress(OSError, ValueError):
        if any(free <= limit for free in _free_in_cgroups(Path("/"))):
            return None  # A cgroup enforces the limit. Unlike polling, it does not count shared pages twice.
    return limit


def _resident_with_children() -> int:
    """Return the resident memory of this process and its descendants, added up as Slurm's polling does."""
    this_process = psutil.Process()
    total = 0
    for process in (this_process, *this_process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # It may have ended meanwhile.
            total += process.memory_info().rss
    return total
