"""As much of `_run/channel.py` as a Python needs that may not have `preempt` installed."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any


def _connect(folder: str) -> tuple[socket.socket, dict[str, Any]]:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(5)
        link.connect(f"\0preempt{os.path.basename(folder)}")
        return link, json.loads(link.recv(1 << 16))
    except (OSError, ValueError):
        link.close()
        raise


def outcome(folder: str) -> dict[str, Any] | None:
    """The latest that a guard has reported."""
    with contextlib.suppress(OSError, ValueError):
        link, news = _connect(folder)
        link.close()
        return news["outcome"] and dict(news["outcome"])
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "ending.json")) as file:
        return dict(json.load(file))
    return None


def report_error(folder: str, error: BaseException | None) -> None:
    """An exit code of 1 does not tell a bug from a broken GPU, which shows most often before any guard."""
    lines: list[str] = []
    while error is not None and len(lines) < 5:
        text = str(error)
        lines.append(f"{type(error).__name__}: {text[:500]}{text[500:][-500:]}")
        error = error.__cause__ or error.__context__
    with contextlib.suppress(OSError, ValueError):
        link, _ = _connect(folder)
        with link:
            link.send(json.dumps([f"error-{os.getpid()}", {"text": "\n".join(lines)}]).encode())
