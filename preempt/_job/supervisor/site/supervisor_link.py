"""A small client for the supervisor's channel, for a Python that may not have `preempt` installed.

It repeats as much of `_job/state/channel.py` as the start-up hook needs. In each function, `folder` is the
supervisor's folder. None of them raises if the supervisor cannot be reached.

`sitecustomize.py` loads this file by its path, so it imports nothing of ours, and must run on Python 3.8.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from typing import Any

_MAX_MESSAGE = 1 << 16
_MAX_ERRORS = 20
_SEED_TIMEOUT_S = 20
"""This is long because the supervisor may wait for a stalled disk."""


def _connect(folder: str) -> tuple[socket.socket, dict[str, Any]]:
    """Return a connection to the supervisor, and its first message. Raises `OSError` or `ValueError`."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(5)
        connection.connect(f"\0preempt{os.path.basename(folder)}")
        return connection, json.loads(connection.recv(_MAX_MESSAGE))
    except (OSError, ValueError):
        connection.close()
        raise


def outcome(folder: str) -> dict[str, Any] | None:
    """Return the latest outcome that a guard has reported, or None if there is none."""
    with contextlib.suppress(OSError, ValueError):
        connection, news = _connect(folder)
        connection.close()
        latest: dict[str, Any] | None = news["outcome"]
        return latest
    # The supervisor is on another node, so the guards here have written into its folder.
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "outcome")) as file:
        return dict(json.load(file))
    return None


def seed(folder: str) -> int | None:
    """Return this process's seed from `_job/supervisor/seeds.py`, or None if there is no answer."""
    message = json.dumps(["seed", _describe_this_process()]).encode()
    with contextlib.suppress(OSError, ValueError):
        connection, _news = _connect(folder)
        with connection:
            connection.settimeout(_SEED_TIMEOUT_S)
            connection.send(message)
            while True:  # The news of a signal may come before the answer.
                answer = json.loads(connection.recv(_MAX_MESSAGE))
                if "seed" in answer:
                    return int(answer["seed"])
    return None


def _describe_this_process() -> dict[str, Any]:
    """Return what lets the supervisor recognize this process in a later start. It must fit in one message."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    name = multiprocessing.current_process().name if multiprocessing else "MainProcess"
    # The real command line of a child of `multiprocessing` says nothing. It is given its parent's `sys.argv`.
    words = getattr(sys, "orig_argv", [""])[1:] if name == "MainProcess" else sys.argv

    wanted = {"RANK", "LOCAL_RANK", "GROUP_WORLD_SIZE", *_quoted_texts(words)}
    environ = {key: text[:500] for key, text in os.environ.items() if key in wanted or "TORCHELASTIC" in key}
    return {"name": name, "words": [word[:200] for word in words[:200]], "environ": environ}


def _quoted_texts(words: list[str]) -> list[str]:
    """Split the script's source at its quotes, to find the environment variables that it may read.

    A loop in a batch script may pass the number of a fold in a variable, and not as an argument.
    """
    scripts = [word for word in words if word.endswith(".py")]
    if not scripts:
        return []
    with contextlib.suppress(OSError), open(scripts[0], errors="replace") as file:
        return file.read().replace("'", '"').split('"')
    return []


def report_error(folder: str, errors: list[BaseException]) -> None:
    """Send the exception that has ended this process, followed by those that have led to it.

    An exit code of 1 does not tell a bug from a broken GPU, but the words of the error do. And a broken GPU
    most often shows before any guard is open.
    """
    with contextlib.suppress(Exception):  # Even `str` may fail, on an exception class of the program's own.
        text = "\n".join(_shorten(f"{type(error).__name__}: {error}") for error in errors[:_MAX_ERRORS])
        connection, _news = _connect(folder)
        with connection:
            connection.send(json.dumps([f"error-{os.getpid()}", {"text": text}]).encode())


def _shorten(text: str) -> str:
    """Cut out the middle of an error's text until it fits into its share of one message."""
    share = _MAX_MESSAGE // (_MAX_ERRORS + 1)
    short = text
    keep = 1500  # Characters at each end.
    while len(json.dumps(short)) > share:  # In JSON, one character may take 12 bytes.
        short = f"{text[:keep]} ... {text[keep:][-keep:]}"
        keep = keep * 3 // 4
    return short
