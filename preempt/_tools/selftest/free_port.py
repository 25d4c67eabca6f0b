"""A program that prints a free port, at which the ranks of a selftest's job can meet.

Rank 0 binds the port only after it has imported torch, which takes seconds. So we do not ask the kernel for a
port, since it could give the same one to another process meanwhile. We choose one below the kernel's range.
"""

from __future__ import annotations

import contextlib
import random
import socket

_PORTS = range(10_000, 20_000)


def find() -> int:
    """Return a port that is free now. Raise `OSError` if there is none."""
    for port in random.sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free on {socket.gethostname()}")


if __name__ == "__main__":
    print(find())
