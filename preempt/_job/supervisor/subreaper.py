"""A small process between `preempt run` and its command, so that no descendant outlives either.

It adopts orphans and reaps them. A SIGKILL gives the supervisor no chance to clean up, so it does.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Subreaper:
    """Starts `command` as a shell would: it ignores only the signals that our own caller had ignored."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # In case it is the subreaper that is killed.
        self._code_pipe, write = os.pipe()
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _reap(command, env, supervisor, write, folder)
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
    command: Sequence[str], env: Mapping[str, str], supervisor: int, code_pipe: int, folder: Path
) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    group = os.getpgrp()
    os.setpgid(0, 0)  # Out of reach of a kill of the group. The command stays in it, and keeps the terminal.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    if (child := os.fork()) == 0:
        _become(command, env, group)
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

    from preempt._job.supervisor import process_tree

    process_tree.end(lambda: process_tree.descendants(os.getpid()), patience_s=0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _become(command: Sequence[str], env: Mapping[str, str], group: int) -> NoReturn:
    os.setpgid(0, group)
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        # Python itself ignores these two. What the site hook ignores is SIG_DFL to `getsignal`.
        if signum in (signal.SIGPIPE, signal.SIGXFSZ) or signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, signal.SIG_DFL)
    argv, envp = _c_array(command), _c_array([f"{name}={value}" for name, value in env.items()])
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Unlike `os.execvpe`, the C library's function gives a script with no `#!` line to /bin/sh.
    ctypes.CDLL(None, use_errno=True).execvpe(argv[0], argv, envp)
    error = ctypes.get_errno()
    print(f"preempt: {command[0]!r} cannot be run: {os.strerror(error)}", file=sys.stderr, flush=True)
    os._exit(127 if error == errno.ENOENT else 126)


def _c_array(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts), None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
