"""Runs each task of an attached Slurm job below the supervisor of `preempt run`.

The supervisor decides whether a failed job is requeued. But for the caller of `job.result()`, any result file
ends the job. So a task writes a failure that may lead to a requeue under another name: it *holds it back*.
The supervisor renames that file to the real result if no requeue follows.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path

from preempt._base.outcome import AGAIN
from preempt._base.scheduler import JobState
from preempt._job.state.job import current_job, shared_query
from preempt._job.supervisor.main import supervise
from preempt.config import Config, signal_number
from preempt.integrations._submitit.job_spec import JobSpec, set_environment

_SUPERVISED_ENV = "_PREEMPT_SUBMITIT_SUPERVISED"
"""The supervisor sets this to the job's id. A job that this job submits inherits it, but has another id."""


def is_needed() -> bool:
    """Return whether this process has to become the supervisor."""
    return current_job() is not None and not is_in_place()


def is_in_place() -> bool:
    """Return whether this process runs below its task's supervisor."""
    job = current_job()
    return job is not None and os.environ.get(_SUPERVISED_ENV) == job.id


def held_back(result: Path) -> Path:
    """Return the path at which a task holds back this result file."""
    return result.with_suffix(".held")


def run(spec: JobSpec, folder: str, early_signals: list[int]) -> int:
    """Run this process's own command again as a supervised child, and return the task's exit code."""
    job = current_job()
    assert job is not None
    set_environment(spec)
    os.environ[_SUPERVISED_ENV] = job.id
    config = Config()
    # The signals that have come so far stay pending until the supervisor is ready for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal_number(config.signal), signal.SIGTERM])
    for signum in early_signals:
        signal.raise_signal(signum)
    # The arguments name the run's folder, so they must stay. But a child with exactly our command line would
    # be taken for a forked worker, and those are passed no signal. So we add one more `-u`.
    code = supervise([sys.executable, "-u", *sys.orig_argv[1:]], config, restart=False)
    if code:
        _release_failure(folder, code)
    return code


def _release_failure(folder: str, code: int) -> None:
    """Turn a failure that the task has held back into its result, or drop it if the job may come back."""
    from submitit import JobEnvironment

    os.environ["SUBMITIT_FOLDER"] = folder
    job = current_job()
    result = JobEnvironment().paths.result_pickle
    if job is None or not held_back(result).exists():
        return
    may_come_back = False
    if code == AGAIN:
        state = shared_query(job, "once a task has failed").state
        may_come_back = state in (JobState.REQUEUED, JobState.UNKNOWN)
    with contextlib.suppress(FileNotFoundError):  # The next start has begun, and has deleted it.
        if may_come_back:
            held_back(result).unlink()
        else:
            held_back(result).replace(result)
