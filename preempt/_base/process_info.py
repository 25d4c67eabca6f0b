"""Looking at a process in /proc, and naming one so that another, perhaps on another node, can look at it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

GONE = ("Z", "X")


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def mounts() -> str:
    """The same for two processes of one node if they see the same file systems."""
    return os.readlink("/proc/self/ns/mnt")


def identity() -> dict[str, Any]:
    return {"host": host(), "pid": os.getpid(), "namespace": _namespace()}


def state(process: Mapping[str, Any]) -> str | None:
    """The kernel's letter for a process's main thread, "X" if it is gone, or None if it is elsewhere."""
    if _namespace() is None or process["namespace"] != _namespace():
        return None
    try:
        return stat(process["pid"])[2]
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except (OSError, IndexError):
        return None


def stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat, of which proc(5) counts from 1. Raises `OSError` if it is gone."""
    head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    return [str(pid), head.partition("(")[2], *tail.split()]


def status(pid: int, field: str) -> str | None:
    """The first word of a line in /proc/PID/status. Raises `OSError` if it is gone."""
    found = re.search(rf"^{field}:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.M)
    return found[1] if found else None


def in_mask(pid: int, field: str, signum: int) -> bool:
    """Whether a set of signals in its `status`, such as "SigCgt", has `signum`."""
    return bool(int(status(pid, field) or "0", 16) >> (signum - 1) & 1)


def catches(pid: int, signum: int) -> bool:
    """Whether a process has a handler for `signum`. False if it is gone."""
    with contextlib.suppress(OSError):
        return in_mask(pid, "SigCgt", signum)
    return False


@functools.cache
def _namespace() -> str | None:
    """The same for two processes exactly if a pid means the same to both."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return boot + os.readlink("/proc/self/ns/pid")
    return None
