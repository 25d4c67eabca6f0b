"""Naming a process so that another one, perhaps on another node, can look at it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

GONE = ("Z", "X")


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def identity() -> dict[str, Any]:
    return {"host": host(), "pid": os.getpid(), "namespace": _namespace()}


def state(process: Mapping[str, Any]) -> str | None:
    """The kernel's letter for a process's main thread, "X" if it is gone, or None if it is elsewhere."""
    if _namespace() is None or process["namespace"] != _namespace():
        return None
    try:
        return Path(f"/proc/{process['pid']}/stat").read_text(errors="replace").rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except (OSError, IndexError):
        return None


@functools.cache
def _namespace() -> str | None:
    """The same for two processes exactly if a pid means the same to both."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return boot + os.readlink("/proc/self/ns/pid")
    return None
