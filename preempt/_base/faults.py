"""Whose fault an error is: the script's, a node's, or the file system's.

Errors are told apart by their words. CUDA and NCCL give no other sign, the error of a DataLoader worker
arrives as text, and so does an error that a supervisor is told of.

The start-up hook of `preempt run` loads this file by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import enum
import errno
import os
import re


class Fault(str, enum.Enum):
    SCRIPT = "the script"
    NODE = "the node"
    FILE_SYSTEM = "the file system"
    UNCLEAR_IO = "some input or output"
    """It is the file system's fault if a file was being used, but a socket or a pipe can say the same."""

    @property
    def is_the_clusters(self) -> bool:
        """Whether another start of the job may well succeed."""
        return self in (Fault.NODE, Fault.FILE_SYSTEM)

    def explain(self, error_text: str) -> str:
        return f"{error_text}; that is a fault of {self.value}"


def _words_of(*codes: int) -> str:
    return "|".join(map(os.strerror, codes))


# NFS gives the first two, Lustre the third, and BeeGFS the last two when it has lost a server.
_OF_FILES_ONLY = _words_of(errno.EIO, errno.ESTALE, errno.ESHUTDOWN, errno.ECOMM, errno.EREMOTEIO)
_OF_FILES_OR_SOCKETS = _words_of(errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)

_TABLE = (
    (Fault.NODE, r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost"),
    # Python puts the file's name after the words of an error that is about a file.
    (Fault.FILE_SYSTEM, rf"{_OF_FILES_ONLY}|Stale NFS file handle|({_OF_FILES_OR_SOCKETS}): b?['\"]"),
    # NCCL keeps only its last warning, which does not say "out of memory" when it has run out.
    (Fault.SCRIPT, r"out of memory|Failed to CUDA (host )?[cm]?alloc|invalid device"),
    (Fault.SCRIPT, r"illegal (memory access|instruction)|misaligned address|device-side assert triggered"),
    # These say only that CUDA has failed. They count against the node if no row above gives another reason.
    (Fault.NODE, r"ncclUnhandledCudaError|unhandled cuda error|NCCL Error 6\b|CUDA (error: )?unknown error"),
    (Fault.NODE, r"busy or unavailable|system not yet initialized"),
    (Fault.UNCLEAR_IO, _OF_FILES_OR_SOCKETS),
    # Any other error of the system, such as a full disk, does not pass by itself.
    (Fault.SCRIPT, r"\[Errno \d+\]"),
    # The native code of torch reports a failed read or write without its reason.
    (Fault.UNCLEAR_IO, r"PytorchStream(Reader|Writer) failed|unexpected pos|iostream"),
    (Fault.UNCLEAR_IO, r"File .* cannot be opened"),
)
"""The first row that matches any error of a chain decides."""


def of_text(text: str) -> Fault:
    """`text` holds the whole messages of an error and of those that led to it."""
    matching = (fault for fault, words in _TABLE if re.search(words, text, re.IGNORECASE))
    return next(matching, Fault.SCRIPT)


def of_error(error: BaseException | None) -> Fault:
    messages = (str(each) for each in causes(error) if isinstance(each, Exception))
    return of_text("\n".join(messages))


def causes(error: BaseException | None) -> list[BaseException]:
    """`error` and every error that led to it, with the members of exception groups."""
    found = [] if error is None else [error]
    for each in found:
        members = getattr(each, "exceptions", ())
        earlier = [each.__cause__ or each.__context__, *(members if isinstance(members, tuple) else ())]
        for candidate in earlier:
            if isinstance(candidate, BaseException) and not any(candidate is known for known in found):
                found.append(candidate)
    return found
