"""A small process between `preempt run` and its command, so that no descendant outlives either.

It adopts orphans and reaps them. A SIGKILL gives the supervisor no chance to clean up, so it does.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Subreaper:
    """Starts `command` with the signals in `ignored` ignored, and all others as a shell would leave them."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], ignored: Iterable[int], folder: Path
    ) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # In case it is the subreaper that is killed.
        self._code_pipe, write = os.pipe()
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _reap(command, env, ignored, supervisor, write, folder)
            finally:
                os._exit(1)
        os.close(write)
        os.set_blocking(self._code_pipe, False)
        self.code: int | None = None
        """The command's exit code as a shell gives it, once it has one."""
        self.done = False
        """No descendant is left."""

    def poll(self) -> None:
        self.done = self.done or os.waitpid(self.pid, os.WNOHANG)[0] != 0
        if self.code is None:
            with contextlib.suppress(BlockingIOError):
                byte = os.read(self._code_pipe, 1)
                self.code = byte[0] if byte else 128 + signal.SIGKILL
                os.close(self._code_pipe)


def _reap(
    command: Sequence[str],
    env: Mapping[str, str],
    ignored: Iterable[int],
    supervisor: int,
    code_pipe: int,
    folder: Path,
) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    group = os.getpgrp()
    os.setpgid(0, 0)  # Out of reach of a kill of the group. The command stays in it, and keeps the terminal.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    for signum in ignored:
        signal.signal(signum, signal.SIG_IGN)
    child = _start(command, env, group, code_pipe)
    while os.getppid() == supervisor:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)  # Safe here: this process has no other code.
        except ChildProcessError:
            os._exit(0)
        if pid == 0:
            signal.sigtimedwait([signal.SIGCHLD], 1.0)
        elif pid == child:
            code = os.waitstatus_to_exitcode(status)
            os.write(code_pipe, bytes([128 - code if code < 0 else code]))
            with contextlib.suppress(ProcessLookupError):
                os.kill(supervisor, signal.SIGCHLD)
    import shutil

    from preempt.launch import process_tree

    process_tree.end(lambda: process_tree.descendants(os.getpid()), patience_s=0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start(command: Sequence[str], env: Mapping[str, str], group: int, code_pipe: int) -> int:
    defaults = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM)
    try:
        return os.posix_spawnp(
            command[0], list(command), env, setpgroup=group, setsigmask=(), setsigdef=defaults
        )
    except OSError as error:
        print(f"preempt: {command[0]!r} cannot be run: {error.strerror}", file=sys.stderr, flush=True)
        os.write(code_pipe, bytes([127 if isinstance(error, FileNotFoundError) else 126]))
        os._exit(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
