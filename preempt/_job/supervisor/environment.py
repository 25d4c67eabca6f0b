"""The environment in which `preempt run` starts its command. `site/sitecustomize.py` reads it."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from pathlib import Path

from preempt._base.launch_context import SEEDS_ENV
from preempt._job.state import channel, run_dir
from preempt._job.state.job import current_job

_NEVER_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)


def for_command(folder: Path, held_back: Iterable[int]) -> dict[str, str]:
    """`folder` is the hub's. Each Python below must survive the signals in `held_back` while it imports."""
    site = str(Path(__file__).with_name("site"))
    # An empty entry means the working folder, but an empty variable has no entry.
    entries = path.split(os.pathsep) if (path := os.environ.get("PYTHONPATH")) else []
    return {
        # After 30 s torchrun would kill workers that are still saving.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "86400",
        **_same_on_each_start(),
        **os.environ,
        "PYTHONPATH": os.pathsep.join([site, *(entry for entry in entries if entry != site)]),
        channel.ENV: str(folder),
        "_PREEMPT_SURVIVE": " ".join(str(int(each)) for each in held_back if each not in _NEVER_IGNORED),
        "_PREEMPT_IGNORED": "",  # The command inherits none of the signals that the hook has ignored here.
    }


def _same_on_each_start() -> dict[str, str]:
    """Gives the Pythons of a job that can be started again the same random state on each start."""
    job = current_job()
    if run_dir.job_folder(job) is None:
        return {}
    # The order of a set of texts depends on this seed, and with it a vocabulary or a list of classes.
    return {SEEDS_ENV: "1", "PYTHONHASHSEED": str(int(run_dir.tag(str(run_dir.job_key(job))), 16))}
