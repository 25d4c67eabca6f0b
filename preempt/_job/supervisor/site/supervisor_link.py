"""As much of `_job/state/channel.py` as a Python needs that may not have `preempt` installed."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from typing import Any

_MAX_MESSAGE = 1 << 16
_MAX_ERRORS = 20
_SEED_S = 20  # The supervisor may wait for a stalled disk.


def _connect(folder: str) -> tuple[socket.socket, dict[str, Any]]:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(5)
        link.connect(f"\0preempt{os.path.basename(folder)}")
        return link, json.loads(link.recv(_MAX_MESSAGE))
    except (OSError, ValueError):
        link.close()
        raise


def outcome(folder: str) -> dict[str, Any] | None:
    """The latest that a guard has reported."""
    with contextlib.suppress(OSError, ValueError):
        link, news = _connect(folder)
        link.close()
        return news["outcome"] and dict(news["outcome"])
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, "outcome")) as file:
        return dict(json.load(file))
    return None


def seed(folder: str) -> int | None:
    """This process's seed from `_job/supervisor/seeds.py`. None if the supervisor cannot be reached."""
    # A process that multiprocessing has spawned has a name, and has been given its parent's arguments.
    module = sys.modules.get("multiprocessing.process")
    name = module.current_process().name if module else "MainProcess"
    words = getattr(sys, "orig_argv", [""])[1:] if name == "MainProcess" else sys.argv
    named = {"RANK", "LOCAL_RANK", "GROUP_WORLD_SIZE", *_quoted_names(words)}
    environ = {key: text[:500] for key, text in os.environ.items() if key in named or "TORCHELASTIC" in key}
    process = {"name": name, "words": [word[:200] for word in words[:200]], "environ": environ}
    message = json.dumps(["seed", process]).encode()
    with contextlib.suppress(OSError, ValueError), _connect(folder)[0] as link:
        link.settimeout(_SEED_S)
        link.send(message)
        while True:  # News of a signal may come first.
            answer = json.loads(link.recv(_MAX_MESSAGE))
            if "seed" in answer:
                return int(answer["seed"])
    return None


def _quoted_names(words: list[str]) -> list[str]:
    """A loop in a batch script may pass its fold in a variable, which the script's text then names."""
    script = next((word for word in words if word.endswith(".py")), "")
    with contextlib.suppress(OSError), open(script, errors="replace") as file:
        return file.read().replace("'", '"').split('"')
    return []


def report_error(folder: str, errors: list[BaseException]) -> None:
    """An exit code of 1 does not tell a bug from a broken GPU, which shows most often before any guard.

    `errors` are the one that has ended the process, and those that have led to it.
    """
    with contextlib.suppress(Exception):  # Even `str` may fail, on an exception of the program's own.
        text = "\n".join(_shorten(f"{type(each).__name__}: {each}") for each in errors[:_MAX_ERRORS])
        link, _ = _connect(folder)
        with link:
            link.send(json.dumps([f"error-{os.getpid()}", {"text": text}]).encode())


def _shorten(text: str) -> str:
    """Cut out the middle until the text fits its share. In JSON one character may take 12 bytes."""
    short, keep = text, 1500
    while len(json.dumps(short)) > _MAX_MESSAGE // (_MAX_ERRORS + 1):
        short, keep = f"{text[:keep]} ... {text[keep:][-keep:]}", keep * 3 // 4
    return short
