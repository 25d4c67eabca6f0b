"""A small process that runs Slurm's commands for the one that started it. It imports nothing of ours.

A training process cannot be trusted to start a command when it matters most. A child begins by closing the
descriptors that it has inherited, and closing a file on a stalled file system blocks. This process is started
while all is well, and holds no file. It ends when its parent does.

Its standard input is a socket. Each message there carries a connection for one command.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from typing import Any

BLOCKED = signal.valid_signals() - {signal.SIGCHLD, signal.SIGALRM, signal.SIGPIPE}
"""A requeue makes Slurm signal the whole job, which must not end scontrol before it answers."""


def start(argv: list[str], **options: Any) -> subprocess.Popen[str]:
    """Start a process that no signal for the job can end."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED)
    try:
        return subprocess.Popen(argv, text=True, errors="replace", start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def execute(argv: list[str], env: dict[str, str], timeout_s: float) -> dict[str, Any] | None:
    """The command's `code`, `out` and `err`, or None if it took too long. The code 127 means "not found"."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        child = start(argv, env=env, **pipes)
    except OSError as error:
        code = 127 if isinstance(error, FileNotFoundError) else 126
        return {"code": code, "out": "", "err": f"{argv[0]} cannot be run: {error.strerror}"}
    with child:
        try:
            out, err = child.communicate(timeout=timeout_s)
        except BaseException as error:
            os.killpg(child.pid, signal.SIGKILL)  # Sites wrap these commands in scripts.
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return None
    return {"code": child.returncode, "out": out, "err": err.strip()}


def _answer(fd: int) -> None:
    with contextlib.suppress(OSError, ValueError), socket.socket(fileno=fd) as caller:
        with caller.makefile("rb") as lines:
            request = json.loads(lines.readline())
        caller.sendall(json.dumps(execute(**request)).encode() + b"\n")


def _serve() -> None:
    parent = socket.socket(fileno=0)
    while fds := socket.recv_fds(parent, 1, 1)[1]:
        threading.Thread(target=_answer, args=fds).start()


if __name__ == "__main__":
    _serve()
