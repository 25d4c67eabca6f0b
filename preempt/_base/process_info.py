"""Reads what /proc says about a process.

A pid means something only on one node, and within one container. So a process describes itself to others with
`identity`, and `state` looks it up only if the pid means the same to both of them.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

GONE = ("Z", "X")
"""The states of a process that has ended: a zombie, and a dead one."""


def host() -> str:
    """Return the name of this node. Slurm's name for it comes first, as it may differ from the host name."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def mounts() -> str:
    """Return this process's mount namespace. Processes of one node that share it see the same files."""
    return os.readlink("/proc/self/ns/mnt")


def identity() -> dict[str, Any]:
    """Describe this process, so that another one can pass the result to `state`."""
    return {"host": host(), "pid": os.getpid(), "namespace": _pid_namespace()}


def state(process: Mapping[str, Any]) -> str | None:
    """Return the kernel's letter for the state of a process's main thread, such as "R" for running.

    `process` comes from `identity`. The result is "X" if the process is gone. It is None if we cannot tell,
    as for a process on another node.
    """
    own_namespace = _pid_namespace()
    if own_namespace is None or process["namespace"] != own_namespace:
        return None
    try:
        return stat(process["pid"])[2]
    except (FileNotFoundError, ProcessLookupError):
        return "X"
    except (OSError, IndexError):
        return None


def stat(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat. Field N of proc(5) is at index N - 1.

    Raises `OSError` if the process is gone.
    """
    text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    # The second field is the program's name in parentheses. It may itself hold spaces and parentheses.
    head, _, tail = text.rpartition(")")
    name = head.partition("(")[2]
    return [str(pid), name, *tail.split()]


def status(pid: int, field: str) -> str | None:
    """Return the first word of a line in /proc/PID/status. Raises `OSError` if the process is gone."""
    text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    match = re.search(rf"^{field}:\s*(\w+)", text, re.MULTILINE)
    return match[1] if match else None


def in_mask(pid: int, field: str, signum: int) -> bool:
    """Whether one of the signal masks in a process's `status`, such as "SigCgt", has `signum`."""
    mask = int(status(pid, field) or "0", 16)
    return bool(mask & (1 << (signum - 1)))


def catches(pid: int, signum: int) -> bool:
    """Whether a process has a handler for `signum`. The result is False if the process is gone."""
    try:
        return in_mask(pid, "SigCgt", signum)
    except OSError:
        return False


@functools.cache
def _pid_namespace() -> str | None:
    """Return a text that two processes share exactly if a pid means the same to both.

    The result is None if /proc is of no use, as in a container that has mounted another namespace's /proc.
    """
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        # The namespaces of two nodes can have the same number, so the id of this boot is part of the text.
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot_id + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
