"""Errors that are the cluster's and not the script's, so that another start may well succeed.

They are told by their words: CUDA and NCCL give no other sign, a DataLoader worker's error arrives as text,
and so does an error that a supervisor is told of.
"""

from __future__ import annotations

import re

_SCRIPTS_OWN = re.compile(r"out of memory|illegal|misaligned|device-side assert|invalid device", re.I)
OF_THE_NODE = "that is a fault of the node"
_REASONS = {
    OF_THE_NODE: re.compile(
        r"uncorrectable (ECC|NVLink)|busy or unavailable|fallen off the bus|system not yet initialized"
        r"|ncclUnhandledCudaError|unhandled cuda error|NCCL Error 6\b|CUDA (error: )?unknown error",
        re.I,
    ),
    "that is a fault of the file system": re.compile(
        r"\[Errno (5|108|116)\]|Input/output error|Stale (NFS )?file handle|after transport endpoint shutdown"
    ),
}


def in_text(text: str) -> str | None:
    """Whose fault it is, in words, if `text` is that of such an error."""
    found = (reason for reason, pattern in _REASONS.items() if pattern.search(text))
    return None if _SCRIPTS_OWN.search(text) else next(found, None)


def behind(error: BaseException | None) -> str | None:
    """The same for an exception, with all that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return in_text("\n".join(str(each) for each in chain if isinstance(each, Exception)))
