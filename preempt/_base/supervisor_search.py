"""How a process finds its supervisor when a container, or `env -i`, has cleared its environment.

Each supervisor listens on an abstract socket, and the kernel lists those. It gives the variables of its
command to any process that descends from it.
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
ANSWER_S = 5.0


def peer_of(connection: socket.socket) -> tuple[int, bool]:
    """The pid at the other end, and whether to trust it: any user can connect to, or take, such a name."""
    pid, uid, _gid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid in (0, os.geteuid())


def inherited_variables() -> dict[str, str]:
    """The variables that the nearest supervisor above this process has meant it to have, if there is one."""
    offers = []
    with contextlib.suppress(OSError):
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        names = set(re.findall(r" @(preempt\.launch-\w+)$", sockets, re.MULTILINE))
        offers = [offer for name in names if (offer := _offer_of(name))]
    return dict(min(offers, key=lambda offer: offer["distance"])["variables"]) if offers else {}


def _offer_of(name: str) -> Any:
    with (
        contextlib.suppress(OSError, ValueError),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link,
    ):
        link.setblocking(False)  # A stranger's socket must not be able to hold us up.
        link.connect(f"\0{name}")
        _pid, is_trusted = peer_of(link)
        if is_trusted:
            link.settimeout(ANSWER_S)
            return json.loads(link.recv(MAX_MESSAGE)).get("offer")
    return None
