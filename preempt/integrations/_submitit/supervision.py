"""On Slurm, each task of an attached job runs below the supervisor of `preempt run`.

Any result file ends the job for the caller, and it is the supervisor that decides whether the job comes back.
So a task holds back a failure that may lead to a requeue, and the supervisor releases it if none follows.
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
from preempt.integrations._submitit.order import Order, set_environment

_ENV = "_PREEMPT_SUBMITIT_SUPERVISED"


def is_needed() -> bool:
    return current_job() is not None and not is_in_place()


def is_in_place() -> bool:
    job = current_job()
    return job is not None and os.environ.get(_ENV) == job.id


def held_back(result: Path) -> Path:
    return result.with_suffix(".held")


def run(order: Order, folder: str, early: list[int]) -> int:
    """Run this very command as a child, and return the job's exit code. `early` are the signals so far."""
    job = current_job()
    assert job is not None
    set_environment(order)
    os.environ[_ENV], config = job.id, Config()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal_number(config.signal), signal.SIGTERM])
    for signum in early:
        signal.raise_signal(signum)
    # The arguments name the run's folder, and must stay. With our very command line, the child would be taken
    # for a forked worker, which is passed no signal. Hence one more `-u`.
    code = supervise([sys.executable, "-u", *sys.orig_argv[1:]], config, restart=False)
    if code:
        _release_failure(folder, code)
    return code


def _release_failure(folder: str, code: int) -> None:
    from submitit import JobEnvironment

    os.environ["SUBMITIT_FOLDER"] = folder
    job, result = current_job(), JobEnvironment().paths.result_pickle
    if job is not None and held_back(result).exists():
        state = shared_query(job, "once a task has failed").state if code == AGAIN else None
        may_come_back = state in (JobState.REQUEUED, JobState.UNKNOWN)
        with contextlib.suppress(FileNotFoundError):  # The next attempt has begun.
            held_back(result).unlink() if may_come_back else held_back(result).replace(result)
