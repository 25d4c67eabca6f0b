"""Running Slurm's commands safely from inside a job, also while a file system or the controller stalls."""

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
from typing import Any

from preempt._job.slurm import runner

# Users export these, and they change what the commands select and print.
_MISLEADING = ("SQUEUE_", "SCONTROL_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
# These may name folders on a stalled file system, in which a command would look for its libraries.
_SEARCHED = ("LD_LIBRARY_PATH", "LD_PRELOAD", "BASH_ENV")
_SILENCE = re.compile(r"timed out|unable to contact|zero bytes|standby|temporarily|communication", re.I)


@dataclasses.dataclass(frozen=True)
class Reply:
    ok: bool
    out: str
    err: str
    missing: bool = False
    """The command is not installed, so that trying again is pointless."""
    silent: bool = False
    """The controller gave no answer, and may give one later."""


class _Prepared:
    """All that needs a file system, done at the start: finding the commands, and starting the `runner`."""

    def __init__(self) -> None:
        found = {name: shutil.which(name) for name in ("squeue", "scontrol", "sinfo")}
        self.paths = {name: os.path.abspath(path) for name, path in found.items() if path}
        self.process: subprocess.Popen[str] | None = None
        self._needs_bare_env = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with theirs, contextlib.suppress(OSError):
            if self.paths:
                command = [sys.executable, "-I", "-S", runner.__file__]
                self.process = runner.start(command, stdin=theirs, cwd="/", **quiet)

    def execute(self, argv: list[str], env: dict[str, str], timeout_s: float) -> dict[str, Any] | None:
        """As `runner.execute`. If the command hangs, it is tried without the user's search paths."""
        if argv[0] not in self.paths:
            return {"code": 127, "out": "", "err": f"{argv[0]} cannot be run: No such file or directory"}
        argv = [self.paths[argv[0]], *argv[1:]]
        bare = {name: value for name, value in env.items() if name not in _SEARCHED} | {"PATH": os.defpath}
        result = self._ask_runner(argv, bare if self._needs_bare_env else env, timeout_s)
        if result is None and not self._needs_bare_env:
            second = self._ask_runner(argv, bare, timeout_s)
            if second is not None and second["code"] == 0:
                self._needs_bare_env, result = True, second
        return result

    def _ask_runner(self, argv: list[str], env: dict[str, str], timeout_s: float) -> dict[str, Any] | None:
        ours, theirs = socket.socketpair()
        try:
            with ours, ours.makefile("rb") as lines:
                with theirs:
                    socket.send_fds(self._socket, [b"."], [theirs.fileno()])
                ours.settimeout(timeout_s + 2)
                ours.sendall(json.dumps({"argv": argv, "env": env, "timeout_s": timeout_s}).encode() + b"\n")
                result: dict[str, Any] | None = json.loads(lines.readline())
        except TimeoutError:
            return None
        except (OSError, ValueError):  # The script has killed its children, say.
            return runner.execute(argv, env, timeout_s)
        return result


_prepared: _Prepared | None = None
_answers: set[bool] = set()


def is_out_of_reach() -> bool:
    """Whether Slurm has been asked from this process, and has never answered, as in many a container."""
    return _answers == {False}


def prepare() -> int | None:
    """Make later commands independent of the file systems. Returns the pid of the process that runs them."""
    global _prepared
    _prepared = _prepared or _Prepared()
    return _prepared.process.pid if _prepared.process else None


def run_command(argv: Sequence[str], timeout_s: float = 8.0, env: Mapping[str, str] = os.environ) -> Reply:
    """Run one of Slurm's commands. Never raises, and gives each try `timeout_s`."""
    env = {name: value for name, value in env.items() if not name.startswith(_MISLEADING)}
    execute = _prepared.execute if _prepared else runner.execute
    result = execute(list(argv), {**env, "SLURM_TIME_FORMAT": "%s"}, timeout_s)
    _answers.add(result is not None and result["code"] == 0)
    if result is None:
        return Reply(False, "", f"{argv[0]} gave no answer in {timeout_s:g} s", silent=True)
    code, err = result["code"], result["err"]
    return Reply(code == 0, result["out"], err, code == 127, code != 0 and bool(_SILENCE.search(err)))


def cluster_settings() -> dict[str, str]:
    """`scontrol show config`, or nothing if it cannot be asked."""
    reply = run_command(["scontrol", "show", "config"])
    return dict(re.findall(r"^(\w+) *= *(.*?) *$", reply.out, re.MULTILINE)) if reply.ok else {}
