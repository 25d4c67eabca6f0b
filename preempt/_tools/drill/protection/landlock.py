"""Forbids a process and all its descendants to write outside some folders. That needs no privileges."""

from __future__ import annotations

import contextlib
import os
import struct
from pathlib import Path

from preempt._tools.drill.protection import kernel

# These system calls have the same numbers on all architectures.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _RULE_FOR_A_PATH, _SET_NO_NEW_PRIVILEGES = 1, 1, 38
_OLDEST_VERSION = 3
"""Linux 6.2 has it. Earlier versions let a process truncate any file."""
_WRITE_FILE = 1 << 1
_ALL_CHANGES = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))
"""Bits 4 to 14 stand for removing, creating, moving and truncating."""
_SHARED_MEMORY = Path("/dev/shm")
_SHARED_MEMORY_OF_LIBRARIES = ("sem.", "torch_", "nccl-", "cuda.shm.", "psm_", "pym-", "__KMP_")


def is_available() -> bool:
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) >= _OLDEST_VERSION
    except OSError:
        return False


def allow_writes_only_in(folders: list[Path]) -> None:
    """Devices, such as GPUs, stay usable. Call this while the process has only one thread."""
    allowed = dict.fromkeys(folders, _ALL_CHANGES)
    # A rule for /dev as a whole would include the files in /dev/shm.
    for path in (Path("/proc"), *Path("/dev").iterdir()):
        if path != _SHARED_MEMORY and not path.is_symlink():
            allowed[path] = _WRITE_FILE
    if _SHARED_MEMORY.is_dir() and users_file_in_shared_memory() is None:
        allowed[_SHARED_MEMORY] = _ALL_CHANGES
    ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("=Q", _ALL_CHANGES), 8, 0)
    for path, rights in allowed.items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            kernel.call(
                "syscall", _ADD_RULE, ruleset, _RULE_FOR_A_PATH, struct.pack("=Qi", rights, descriptor), 0
            )
            os.close(descriptor)
    kernel.call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def users_file_in_shared_memory() -> Path | None:
    """A file or folder that would be at risk if /dev/shm were writable, as DataLoader workers need it to be.

    Landlock cannot allow new files in a folder and protect the older ones there.
    """
    for path in _SHARED_MEMORY.glob("*"):
        if not path.name.startswith(_SHARED_MEMORY_OF_LIBRARIES):
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_uid == os.geteuid() or os.access(path, os.W_OK):
                    return path
    return None
