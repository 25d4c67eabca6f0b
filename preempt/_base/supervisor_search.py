"""Lets a process find its supervisor when a container, or `env -i`, has cleared its environment.

Each supervisor listens on an abstract Unix socket. Such a socket has a name but no file, so it can be reached
from a container too, and the kernel lists all of them in /proc/net/unix. We connect to each socket whose name
is a supervisor's. A supervisor from which this process descends answers with an *offer*. That holds the
`variables` of its command, and its `distance` from us in the tree of processes.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import struct
from pathlib import Path
from typing import Any

MAX_MESSAGE = 1 << 16
"""The largest message, in bytes, between a supervisor and a process below it."""
ANSWER_S = 5.0
"""How long a process waits for its supervisor's answer."""


def peer_of(connection: socket.socket) -> tuple[int, bool]:
    """Return the pid at the other end of a connection, and whether it belongs to this user or to root.

    An abstract socket has no permissions. Any user can connect to it, or can take its name.
    """
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid, uid, _gid = struct.unpack("3i", credentials)
    return pid, uid in (0, os.geteuid())


def inherited_variables() -> dict[str, str]:
    """Return the variables that the nearest supervisor above this process has set, if there is one."""
    try:
        sockets = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return {}
    names = set(re.findall(r" @(preempt\.launch-\w+)$", sockets, re.MULTILINE))
    offers = [offer for offer in map(_ask_for_offer, names) if offer]
    if not offers:
        return {}
    nearest = min(offers, key=lambda offer: offer["distance"])
    return dict(nearest["variables"])


def _ask_for_offer(name: str) -> Any:
    """Return the offer of the supervisor behind a socket, or None if it has none for us."""
    with (
        contextlib.suppress(OSError, ValueError),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection,
    ):
        connection.setblocking(False)  # Another user's socket must not be able to hold us up.
        connection.connect(f"\0{name}")
        _pid, is_trusted = peer_of(connection)
        if is_trusted:
            connection.settimeout(ANSWER_S)
            return json.loads(connection.recv(MAX_MESSAGE)).get("offer")
    return None
