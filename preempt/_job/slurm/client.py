"""Runs Slurm's commands from inside a job, even while a file system or the controller stalls.

A job needs `scontrol requeue` most when the cluster is in trouble. But starting a command can itself hang on
a stalled file system. So `prepare` does all that needs a disk while the job is still healthy: it looks up the
commands, and starts the process of `runner.py`. After that, `run_command` only talks to that process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from preempt._job.slurm import runner
from preempt._job.slurm.runner import NOT_FOUND, RunnerResult

_COMMANDS = ("squeue", "scontrol", "sinfo")
_MISLEADING_PREFIXES = ("SQUEUE_", "SCONTROL_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
"""Users export such variables, and they change what the commands select and print. We leave them out."""
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "BASH_ENV")
"""These variables may send a command to a stalled file system, to look for its libraries."""
_CONTROLLER_IS_SILENT = re.compile(
    r"timed out|unable to contact|zero bytes|standby|temporarily|communication", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Reply:
    """What one of Slurm's commands has answered."""

    ok: bool
    """The command has exited with 0."""
    out: str
    err: str
    missing: bool = False
    """The command is not installed, so there is no point in trying again."""
    silent: bool = False
    """The controller gave no answer, but may give one later."""


class _PreparedCommands:
    """The paths of Slurm's commands, and the runner process that starts them."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}
        for name in _COMMANDS:
            path = shutil.which(name)
            if path:
                self.paths[name] = os.path.abspath(path)
        self.process: subprocess.Popen[str] | None = None
        """The runner. There is none if no command is installed, or if it could not be started."""
        self._needs_bare_env = False
        """Whether a command has hung with the user's search paths, and has worked without them."""

        self._socket, runners_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with runners_end, contextlib.suppress(OSError):
            if self.paths:
                self.process = runner.start(
                    [sys.executable, "-I", "-S", runner.__file__],
                    stdin=runners_end,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                )

    def execute(self, argv: list[str], env: dict[str, str], timeout_s: float) -> RunnerResult | None:
        """Like `runner.execute`. A command that hangs is tried once more, without the user's search paths."""
        if argv[0] not in self.paths:
            error = f"{argv[0]} cannot be run: No such file or directory"
            return {"code": NOT_FOUND, "out": "", "err": error}
        argv = [self.paths[argv[0]], *argv[1:]]
        bare_env = {name: value for name, value in env.items() if name not in _SEARCH_PATHS}
        bare_env["PATH"] = os.defpath
        if self._needs_bare_env:
            return self._ask_runner(argv, bare_env, timeout_s)

        result = self._ask_runner(argv, env, timeout_s)
        if result is not None or self._needs_bare_env:  # Another thread may have set the flag meanwhile.
            return result
        result = self._ask_runner(argv, bare_env, timeout_s)
        if result is None or result["code"] != 0:
            return None  # The command may need those paths, so this error says nothing about Slurm.
        self._needs_bare_env = True
        return result

    def _ask_runner(self, argv: list[str], env: dict[str, str], timeout_s: float) -> RunnerResult | None:
        """Have the runner execute a command. Each has its own connection, so any thread may call this."""
        request = {"argv": argv, "env": env, "timeout_s": timeout_s}
        our_end, runners_end = socket.socketpair()
        try:
            with our_end, our_end.makefile("rb") as lines:
                with runners_end:
                    socket.send_fds(self._socket, [b"."], [runners_end.fileno()])
                our_end.settimeout(timeout_s + 2)
                our_end.sendall(json.dumps(request).encode() + b"\n")
                result: RunnerResult | None = json.loads(lines.readline())
        except TimeoutError:
            return None
        except (OSError, ValueError):
            # The runner is gone, perhaps because the script has killed all its children.
            return runner.execute(argv, env, timeout_s)
        return result


_prepared: _PreparedCommands | None = None
_answers: set[bool] = set()
"""Holds True once a command of this process has succeeded, and False once one has failed."""


def has_never_answered() -> bool:
    """Whether this process has called Slurm, but never with success. That is common in containers."""
    return _answers == {False}


def prepare() -> int | None:
    """Make later commands independent of the file systems. Return the runner's pid, if there is a runner."""
    global _prepared
    if _prepared is None:
        _prepared = _PreparedCommands()
    return _prepared.process.pid if _prepared.process else None


def run_command(argv: Sequence[str], timeout_s: float = 8.0, env: Mapping[str, str] = os.environ) -> Reply:
    """Run one of Slurm's commands. A failure is reported in the reply, and is never raised.

    `timeout_s` holds for each try, and a command that hangs may be tried twice.
    """
    clean_env = {name: value for name, value in env.items() if not name.startswith(_MISLEADING_PREFIXES)}
    clean_env["SLURM_TIME_FORMAT"] = "%s"  # Slurm then prints times as seconds since 1970.
    execute = _prepared.execute if _prepared else runner.execute
    result = execute(list(argv), clean_env, timeout_s)
    if result is None:
        _answers.add(False)
        return Reply(ok=False, out="", err=f"{argv[0]} gave no answer in {timeout_s:g} s", silent=True)

    ok = result["code"] == 0
    _answers.add(ok)
    return Reply(
        ok=ok,
        out=result["out"],
        err=result["err"],
        missing=result["code"] == NOT_FOUND,
        silent=not ok and bool(_CONTROLLER_IS_SILENT.search(result["err"])),
    )


def cluster_settings() -> dict[str, str]:
    """Return the settings that `scontrol show config` prints, or none if Slurm cannot be asked."""
    reply = run_command(["scontrol", "show", "config"])
    if not reply.ok:
        return {}
    return dict(re.findall(r"^(\w+) *= *(.*?) *$", reply.out, re.MULTILINE))
