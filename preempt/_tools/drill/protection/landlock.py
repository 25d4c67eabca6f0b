"""Forbids a process and all its descendants to write outside some folders.

Landlock is a feature of Linux that needs no privileges. A process makes a rule set, which names the kinds of
access to forbid. It then adds a rule for each path where they stay allowed, and applies the set to itself.
That cannot be undone. We forbid only changes, so the process can read all that it could before.
"""

from __future__ import annotations

import contextlib
import os
import struct
from pathlib import Path

from preempt._tools.drill.protection import kernel

# These three system calls have the same numbers on all architectures.
_SYS_LANDLOCK_CREATE_RULESET = 444
_SYS_LANDLOCK_ADD_RULE = 445
_SYS_LANDLOCK_RESTRICT_SELF = 446
# These have the names that they have in Linux's headers.
_LANDLOCK_CREATE_RULESET_VERSION = 1
_LANDLOCK_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_OLDEST_VERSION = 3
"""Linux 6.2 has this version of Landlock. Earlier versions let a process truncate any file."""
_WRITE_FILE = 1 << 1
_ALL_CHANGES = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))
"""Bits 4 to 14 stand for removing, creating, moving and truncating."""
_SHARED_MEMORY = Path("/dev/shm")
_PREFIXES_OF_LIBRARIES = ("sem.", "torch_", "nccl-", "cuda.shm.", "psm_", "pym-", "__KMP_")
"""Files in /dev/shm whose names begin like this are temporary files of libraries, and not the user's."""


def is_available() -> bool:
    """Return whether this kernel has a version of Landlock that is new enough, and lets us use it."""
    try:
        version = kernel.call(
            "syscall", _SYS_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_CREATE_RULESET_VERSION
        )
    except OSError:
        return False
    return version >= _OLDEST_VERSION


def allow_writes_only_in(folders: list[Path]) -> None:
    """Forbid this process to change anything outside these folders. Devices, such as GPUs, stay usable.

    Call this while the process has only one thread, since the restriction applies only to the calling thread.
    """
    allowed = _allowed_changes(folders)
    forbidden = struct.pack("=Q", _ALL_CHANGES)
    ruleset = kernel.call("syscall", _SYS_LANDLOCK_CREATE_RULESET, forbidden, len(forbidden), 0)
    for path, rights in allowed.items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights, descriptor)
            kernel.call("syscall", _SYS_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
    # Linux lets an ordinary user apply a rule set only after giving up setuid programs in this way.
    kernel.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    kernel.call("syscall", _SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allowed_changes(folders: list[Path]) -> dict[Path, int]:
    """Return the paths that stay writable, each with the bits for the changes that are allowed there."""
    allowed = dict.fromkeys(folders, _ALL_CHANGES)
    # Each entry of /dev gets its own rule, because a rule for the whole folder would include /dev/shm.
    for path in (Path("/proc"), *Path("/dev").iterdir()):
        if path != _SHARED_MEMORY and not path.is_symlink():
            allowed[path] = _WRITE_FILE
    if _SHARED_MEMORY.is_dir() and users_file_in_shared_memory() is None:
        allowed[_SHARED_MEMORY] = _ALL_CHANGES
    return allowed


def users_file_in_shared_memory() -> Path | None:
    """Return a file or folder of the user's that would be at risk if /dev/shm were writable, if there is one.

    DataLoader workers need to create files in /dev/shm. But Landlock cannot allow new files in a folder and
    still protect the older ones there.
    """
    for path in _SHARED_MEMORY.glob("*"):
        if path.name.startswith(_PREFIXES_OF_LIBRARIES):
            continue
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid == os.geteuid() or os.access(path, os.W_OK):
                return path
    return None
