"""Running Slurm's commands safely from inside a job."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import subprocess
from collections.abc import Sequence

# Users export these, and they change what the commands select and print.
_MISLEADING = ("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
_SURVIVED = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}


@dataclasses.dataclass(frozen=True)
class Reply:
    ok: bool
    out: str
    err: str
    missing: bool = False
    """The command is not installed, so that trying again is pointless."""


def run_command(argv: Sequence[str], timeout_s: float = 8.0) -> Reply:
    """Run one of Slurm's commands. Never raises, and never waits longer than `timeout_s`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_MISLEADING)}
    # A requeue makes Slurm send SIGTERM to the whole job, which could kill scontrol before it answers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SURVIVED)
    try:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**env, "SLURM_TIME_FORMAT": "%s"},
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Reply(
            False, "", f"{argv[0]} cannot be run: {error.strerror}", isinstance(error, FileNotFoundError)
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with child:
        try:
            out, err = child.communicate(timeout=timeout_s)
        except BaseException as error:
            os.killpg(child.pid, signal.SIGKILL)  # Sites wrap these commands in scripts.
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return Reply(False, "", f"{argv[0]} gave no answer in {timeout_s:g} s")
    return Reply(child.returncode == 0, out, err.strip())


def cluster_settings() -> dict[str, str]:
    """`scontrol show config`, or nothing if it cannot be asked."""
    reply = run_command(["scontrol", "show", "config"])
    return dict(re.findall(r"^(\w+) *= *(.*?) *$", reply.out, re.MULTILINE)) if reply.ok else {}
