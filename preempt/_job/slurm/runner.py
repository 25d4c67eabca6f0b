"""A small process that runs Slurm's commands for the process that has started it.

A training process may be unable to start a command just when that matters most. A new child first closes the
descriptors that it has inherited, and closing a file on a stalled file system blocks. The runner is started
while all is well, and holds no file. It ends when its parent does.

The runner's standard input is a socket. Each message on it carries a new connection for one command. On that
connection the parent sends the arguments of `execute` as a line of JSON, and gets the result in the same way.

This file is run by its path, with `python -I -S`, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from typing import Any, TypedDict

BLOCKED = signal.valid_signals() - {signal.SIGCHLD, signal.SIGALRM, signal.SIGPIPE}
"""A requeue makes Slurm signal the whole job. That must not end `scontrol` before it has answered."""

# A shell's exit codes for a command that it could not start.
NOT_FOUND = 127
NOT_EXECUTABLE = 126


class RunnerResult(TypedDict):
    """The exit code, the output and the error output of a command."""

    code: int
    out: str
    err: str


def start(argv: list[str], **options: Any) -> subprocess.Popen[str]:
    """Start a process that the job's signals cannot end. It inherits them blocked."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED)
    try:
        return subprocess.Popen(argv, text=True, errors="replace", start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def execute(argv: list[str], env: dict[str, str], timeout_s: float) -> RunnerResult | None:
    """Run a command to its end. If it takes longer than `timeout_s`, kill it and return None."""
    try:
        child = start(argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        code = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
        return {"code": code, "out": "", "err": f"{argv[0]} cannot be run: {error.strerror}"}
    with child:
        try:
            out, err = child.communicate(timeout=timeout_s)
        except BaseException as error:
            # We kill the whole group, because some sites wrap Slurm's commands in scripts.
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                return None
            raise
    return {"code": child.returncode, "out": out, "err": err.strip()}


def _answer(fd: int) -> None:
    """Read one request from the connection `fd`, run its command, and send the result."""
    with contextlib.suppress(OSError, ValueError), socket.socket(fileno=fd) as caller:
        with caller.makefile("rb") as lines:
            request = json.loads(lines.readline())
        caller.sendall(json.dumps(execute(**request)).encode() + b"\n")


def _serve() -> None:
    parent = socket.socket(fileno=0)
    while True:
        fds = socket.recv_fds(parent, 1, 1)[1]
        if not fds:
            return  # The parent has ended.
        threading.Thread(target=_answer, args=fds).start()


if __name__ == "__main__":
    _serve()
