"""Every name that we use and submitit does not document. `missing` looks for them before any is used."""

from __future__ import annotations

import functools
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import submitit
from submitit.helpers import DelayedSubmission

from preempt import _probe

TESTED = "1.5"
SUBMIT = "_internal_process_submissions"
"""`submit`, `map_array`, `submit_array` and `batch()` all end in this method."""

_PATHS = (
    f"SlurmExecutor.{SUBMIT}",
    "JobEnvironment._handle_signals",
    "helpers.DelayedSubmission._checkpoint_function",
    "core.job_environment.SignalHandler.checkpoint_and_try_requeue",
    "core.job_environment.SignalHandler.has_timed_out",
    "slurm.slurm.SlurmInfoWatcher._make_command",
)
_OF_WATCHERS = ("_registered", "_finished", "_num_calls", "_info_dict", "_last_status_check")


def missing() -> list[str]:
    return [
        *_probe.missing(submitit, [*_PATHS, "AutoExecutor:_executor", "SlurmExecutor:_last_job_submitted"]),
        *_probe.missing(submitit.core.utils, ["DelayedSubmission:_timeout_min _timeout_countdown"]),
        *_probe.missing("submitit.slurm.slurm", [f"SlurmInfoWatcher:{' '.join(_OF_WATCHERS)}"]),
    ]


def inner_executor(executor: Any) -> Any:
    return executor._executor if isinstance(executor, submitit.AutoExecutor) else executor


def submit(executor: Any, submissions: Sequence[DelayedSubmission]) -> list[submitit.Job[Any]]:
    return list(getattr(executor, SUBMIT)(list(submissions)))


def copy_throttle(source: Any, target: Any) -> None:
    """An executor waits a little between two submissions."""
    vars(target)["_last_job_submitted"] = getattr(source, "_last_job_submitted", 0.0)


def replace_handler_setup(loaded: Callable[..., None]) -> Callable[..., None]:
    """Have submitit call `loaded(env, paths, delayed)` where it would set handlers. Returns the original."""
    kind: Any = submitit.JobEnvironment
    stock: Callable[..., None] = kind._handle_signals
    kind._handle_signals = lambda *parts: loaded(*parts)
    return stock


def keep_from_nesting(warning: int) -> None:
    """Slurm and a supervisor may both deliver the warning. submitit would save inside its own save."""
    handler: Any = signal.getsignal(warning)
    once = threading.Lock()

    @functools.wraps(handler)
    def first_only(*args: Any) -> None:
        if once.acquire(blocking=False):
            handler(*args)
            once.release()  # It returns only in the tasks that do not save.

    signal.signal(warning, first_only)


def is_from_handler(error: BaseException) -> bool:
    """Whether `error` is submitit's refusal to requeue this job, and not the fate of one it submitted."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "checkpoint_and_try_requeue" for frame, _ in frames)


def successor(delayed: DelayedSubmission) -> DelayedSubmission | None:
    """What the job's `checkpoint()` returns, with as many time limits left."""
    if (found := delayed._checkpoint_function()) is not None:
        found.set_timeout(delayed._timeout_min, delayed._timeout_countdown)
    return found


def would_requeue(handler: Any, delayed: DelayedSubmission) -> bool:
    """Whether submitit's handler for the warning would requeue the job now, and not end it."""
    if not handler.__wrapped__.__self__.has_timed_out():
        return delayed._timeout_countdown >= 0
    return hasattr(delayed.function, "checkpoint") and delayed._timeout_countdown > 0


def watched_jobs(watcher: Any) -> tuple[set[str], list[str] | None]:
    """The jobs that have not ended, and the `sacct` command for them."""
    return watcher._registered - watcher._finished, watcher._make_command()


def update_watcher(watcher: Any, found: dict[str, dict[str, str]], now: float) -> None:
    watcher._num_calls += 1
    watcher._info_dict.update(found)
    watcher._last_status_check = now
    watcher._finished.update(job_id for job_id in found if watcher.is_done(job_id, mode="cache"))
