"""A small process between `preempt run` and its command, which sees that no descendant is left behind.

In Linux, a *subreaper* becomes the parent of each orphan below it. So a rank whose wrapper script has died
stays our descendant, and the subreaper knows when the last one has ended. The supervisor could be that
subreaper itself. But it cannot clean up after its own SIGKILL, and a separate process can.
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

# Options of prctl(2).
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Subreaper:
    """The supervisor's handle on the subreaper process."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
        """Fork the subreaper, which starts `command`. If the supervisor is killed, it removes `folder`."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # If the subreaper is killed, the orphans then come to us.
        self._code_pipe, write_end = os.pipe()
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _run_subreaper(command, env, supervisor, write_end, folder)
            finally:
                os._exit(1)  # Even after an error, the child must never return into the supervisor's code.
        os.close(write_end)
        os.set_blocking(self._code_pipe, False)
        self.code: int | None = None
        """The command's exit code as a shell gives it, once the command has ended."""
        self.done = False
        """Whether the subreaper has exited, which it does once no descendant is left."""

    def poll(self) -> None:
        """Update `done` and `code`, without waiting."""
        if not self.done:
            ended_pid, _status = os.waitpid(self.pid, os.WNOHANG)
            self.done = ended_pid != 0
        if self.code is None:
            with contextlib.suppress(BlockingIOError):
                byte = os.read(self._code_pipe, 1)
                # If the pipe was closed with no code, someone has killed the subreaper.
                self.code = byte[0] if byte else 128 + signal.SIGKILL
                os.close(self._code_pipe)


def _run_subreaper(
    command: Sequence[str], env: Mapping[str, str], supervisor: int, code_pipe: int, folder: Path
) -> NoReturn:
    """Start the command, and collect children until none is left or the supervisor has died."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # We leave the supervisor's process group, so that a kill of that group does not reach us. The command
    # goes back into the group, and so keeps the terminal.
    supervisors_group = os.getpgrp()
    os.setpgid(0, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)  # The supervisor's death then ends the wait below.
    command_pid = os.fork()
    if command_pid == 0:
        _exec_command(command, env, supervisors_group)

    while os.getppid() == supervisor:
        try:
            # Waiting for any child is safe here, since no other code in this process waits for one.
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            os._exit(0)  # No descendant is left.
        if pid == 0:
            signal.sigtimedwait([signal.SIGCHLD], 1.0)
        elif pid == command_pid:
            _report_exit(status, code_pipe, supervisor)
    _clean_up_after_the_supervisor(folder)
    os._exit(0)


def _report_exit(status: int, code_pipe: int, supervisor: int) -> None:
    """Send the command's exit code to the supervisor, and wake the supervisor up."""
    code = os.waitstatus_to_exitcode(status)
    if code < 0:  # For a death by a signal, a shell gives 128 plus the signal's number.
        code = 128 - code
    os.write(code_pipe, bytes([code]))
    with contextlib.suppress(ProcessLookupError):
        os.kill(supervisor, signal.SIGCHLD)


def _clean_up_after_the_supervisor(folder: Path) -> None:
    # These imports would delay the command's start, and are seldom needed.
    import shutil

    from preempt._job.supervisor import process_tree

    process_tree.end(lambda: process_tree.descendants(os.getpid()), patience_s=0)
    shutil.rmtree(folder, ignore_errors=True)


def _exec_command(command: Sequence[str], env: Mapping[str, str], process_group: int) -> NoReturn:
    """Replace this process with the command, in the state in which a shell would start it.

    No signal is blocked, and only those are ignored that the caller of `preempt run` had ignored.
    """
    os.setpgid(0, process_group)
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        is_ignored_by_python = signum in (signal.SIGPIPE, signal.SIGXFSZ)
        # A signal that our start-up hook ignores is SIG_DFL to `getsignal`, so it is reset here too.
        if is_ignored_by_python or signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, signal.SIG_DFL)
    argv = _c_array(command)
    envp = _c_array([f"{name}={value}" for name, value in env.items()])
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Unlike `os.execvpe`, the C library's function gives a script that has no `#!` line to /bin/sh.
    ctypes.CDLL(None, use_errno=True).execvpe(argv[0], argv, envp)

    error = ctypes.get_errno()  # The call returns only if it has failed.
    print(f"preempt: {command[0]!r} cannot be run: {os.strerror(error)}", file=sys.stderr, flush=True)
    os._exit(127 if error == errno.ENOENT else 126)


def _c_array(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    """Return the texts as an array of C strings that ends with a null pointer."""
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts), None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
