"""Decides whose fault an error is: the script's, a node's, or the file system's.

The answer decides whether the job is started again. A bug in the script would only happen again, but another
start may well get a healthy node or a working file system.

We tell errors apart by their text, and not by their type. CUDA and NCCL give no other sign. The error of a
DataLoader worker arrives as text, and so does an error that a supervisor is told of.

The start-up hook of `preempt run` loads this file by its path, in Python 3.8 and later. So it imports nothing
of ours.
"""

from __future__ import annotations

import enum
import errno
import os
import re


class Fault(str, enum.Enum):
    """What is to blame for an error. Each value completes the phrase "a fault of ..."."""

    SCRIPT = "the script"
    NODE = "the node"
    FILE_SYSTEM = "the file system"
    UNCLEAR_IO = "some input or output"
    """This is the file system's fault if a file was being used, but a socket or a pipe can say the same."""

    @property
    def blames_the_cluster(self) -> bool:
        """Whether the cluster is to blame, so that another start of the job may well succeed."""
        return self in (Fault.NODE, Fault.FILE_SYSTEM)

    def explain(self, error_text: str) -> str:
        """Return `error_text`, followed by what is to blame."""
        return f"{error_text}; that is a fault of {self.value}"


def _messages_of(*codes: int) -> str:
    """Return a pattern that matches the system's message for any of these `errno` codes."""
    return "|".join(os.strerror(code) for code in codes)


# NFS gives the first two, Lustre the third, and BeeGFS the last two when it has lost a server.
_OF_FILES_ONLY = _messages_of(errno.EIO, errno.ESTALE, errno.ESHUTDOWN, errno.ECOMM, errno.EREMOTEIO)
_OF_FILES_OR_SOCKETS = _messages_of(errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)

_TABLE = (
    (Fault.NODE, r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost"),
    # If an error is about a file, Python puts the file's name in quotes after the message.
    (Fault.FILE_SYSTEM, rf"{_OF_FILES_ONLY}|Stale NFS file handle|({_OF_FILES_OR_SOCKETS}): b?['\"]"),
    # NCCL keeps only its last warning, which does not say "out of memory" when it has run out.
    (Fault.SCRIPT, r"out of memory|Failed to CUDA (host )?[cm]?alloc|invalid device"),
    (Fault.SCRIPT, r"illegal (memory access|instruction)|misaligned address|device-side assert triggered"),
    # These say only that CUDA has failed. They count against the node if no row above gives another reason.
    (Fault.NODE, r"ncclUnhandledCudaError|unhandled cuda error|NCCL Error 6\b|CUDA (error: )?unknown error"),
    (Fault.NODE, r"busy or unavailable|system not yet initialized"),
    (Fault.UNCLEAR_IO, _OF_FILES_OR_SOCKETS),
    # Any other error of the system, such as a full disk, does not go away by itself.
    (Fault.SCRIPT, r"\[Errno \d+\]"),
    # The native code of torch reports a failed read or write without its reason.
    (Fault.UNCLEAR_IO, r"PytorchStream(Reader|Writer) failed|unexpected pos|iostream"),
    (Fault.UNCLEAR_IO, r"File .* cannot be opened"),
)
"""Each row has a fault and a pattern. The first row that matches any error of a chain decides."""


def of_text(text: str) -> Fault:
    """Return whose fault an error is. `text` holds its whole message, and those of its causes."""
    for fault, pattern in _TABLE:
        if re.search(pattern, text, re.IGNORECASE):
            return fault
    return Fault.SCRIPT


def of_error(error: BaseException | None) -> Fault:
    """Return whose fault `error` is. The errors that led to it count too."""
    messages = [str(each) for each in causes(error) if isinstance(each, Exception)]
    return of_text("\n".join(messages))


def causes(error: BaseException | None) -> list[BaseException]:
    """Return `error`, followed by every error that led to it and by the members of exception groups."""
    if error is None:
        return []
    found = [error]
    for each in found:  # The list grows as we go through it.
        for cause in _direct_causes(each):
            is_known = any(cause is known for known in found)  # A chain can run in a circle.
            if not is_known:
                found.append(cause)
    return found


def _direct_causes(error: BaseException) -> list[BaseException]:
    candidates = [error.__cause__ or error.__context__]
    members = getattr(error, "exceptions", ())
    if isinstance(members, tuple):
        candidates.extend(members)
    return [each for each in candidates if isinstance(each, BaseException)]
