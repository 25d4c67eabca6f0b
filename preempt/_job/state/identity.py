"""Which job and which start this process counts as, and where that job's folder is.

Usually both come from Slurm. But `preempt run --restart` starts a command again without Slurm, and the jobs
of a chain count as the starts of one job. In those cases the launch context names a folder (`root`) that
stands in for the Slurm job's. The functions here hide that difference. `job` is None outside Slurm.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job
from preempt._job.state import start
from preempt._job.state.file_names import tag, tidy
from preempt._job.state.start import Start

RUNS = "preempt-runs"
"""The folder that holds the folders of all jobs. It is in the submit folder, or else the working folder."""


def folder_prefix(job_name: str) -> str:
    """Return how the folders of the jobs with this name begin."""
    return f"{tidy(job_name) or 'job'}-"


def slurm_folder(job: Job) -> Path:
    """Return the folder that is named after a Slurm job: `preempt-runs/<name>-<id>`."""
    return job.submit_dir / RUNS / f"{folder_prefix(job.name)}{job.id}"


def job_folder(job: Job | None) -> Path | None:
    """Return the folder that all starts of this job share, or None if nothing will start it again."""
    root = RunContext.current().root
    if root:
        return Path(root)
    if job is not None and job.is_batch():
        return slurm_folder(job)
    return None


def new_folder(label: str) -> Path:
    """Return a new path below the working folder, for work that has no Slurm job to be named after."""
    return Path.cwd() / RUNS / f"{tidy(label)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def job_key(job: Job | None) -> str | None:
    """Return a text that is the same in all starts that one submission leads to, or None with no job."""
    root = RunContext.current().root
    if root:
        return root
    return job.id if job else None


def start_name(job: Job | None) -> str:
    """Return a name for this start of the Slurm job. A retry on the same nodes does not change it."""
    return f"{job.id}.{job.restarts}" if job else "local"


def slurm_restarts(job: Job | None) -> int:
    """Return how often Slurm has started this job before. In a chain, that is the number of earlier links."""
    context = RunContext.current()
    if context.link:
        return context.place
    return job.restarts if job else 0


def restart_number(job: Job | None) -> int:
    """Return how often Slurm, or the launcher of this command, has started the command before."""
    return slurm_restarts(job) + RunContext.current().restarts


def this_start(job: Job | None, environ: Mapping[str, str] = os.environ) -> Start:
    """Return the start that this process belongs to.

    A supervisor can ask for a process below it, by giving that process's `environ`. The answer may differ
    from its own, because a torchrun between the two may have restarted its workers.
    """
    context = RunContext.current()
    by_supervisor = (context.restarts, context.launcher)
    by_torchrun = (int(environ.get("TORCHELASTIC_RESTART_COUNT", 0)), _torchrun_name(job, environ))
    number = start.number(slurm_restarts(job), by_supervisor, by_torchrun)
    return Start(job_key(job), number)


def _torchrun_name(job: Job | None, environ: Mapping[str, str]) -> str:
    """Return a name that all workers of one torchrun share, on all nodes. The next torchrun has another."""
    if "TORCHELASTIC_RUN_ID" not in environ:
        return ""
    # Two torchruns may have the same run id. Each agent also has a temporary folder of its own, which tells
    # them apart. But that folder differs from node to node, so it helps only if there is one node.
    agents_folder = ""
    if environ.get("GROUP_WORLD_SIZE") == "1":
        agents_folder = environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]
    step = job.step if job else ""
    return tag(environ["TORCHELASTIC_RUN_ID"], step, agents_folder)
