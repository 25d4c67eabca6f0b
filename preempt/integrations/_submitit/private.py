"""Every name that we use and submitit does not document.

There is no way to attach an executor without them, so we accept only the versions that we have tested.
"""

from __future__ import annotations

import functools
import re
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import submitit
from submitit.helpers import DelayedSubmission

from preempt.errors import ConfigError

_OLDEST = (1, 5, 1)
_TOO_NEW = (1, 6)
REQUIREMENT = "submitit>=1.5.1,<1.6"
"""The same as in pyproject.toml."""
SUBMIT = "_internal_process_submissions"
"""`submit`, `map_array`, `submit_array` and `batch()` all end in this method."""


def check_version() -> None:
    """Refuse a version that we have not tested. pip only warns when another package brings one."""
    version = tuple(int(number) for number in re.findall(r"\d+", submitit.__version__))
    if not _OLDEST <= version < _TOO_NEW:
        raise ConfigError(
            f"submitit {submitit.__version__} is not supported, so its jobs might not come back after a "
            f"preemption. Run: pip install '{REQUIREMENT}'"
        )


def inner_executor(executor: Any) -> Any:
    """Return the Slurm or local executor inside an `AutoExecutor`. Any other is returned as it is."""
    return executor._executor if isinstance(executor, submitit.AutoExecutor) else executor


def submit(executor: Any, submissions: Sequence[DelayedSubmission]) -> list[submitit.Job[Any]]:
    """Submit through an executor that is not attached."""
    return list(getattr(executor, SUBMIT)(list(submissions)))


def copy_throttle(source: Any, target: Any) -> None:
    """Copy the time of the last submission. An executor uses it to pause a little between two."""
    vars(target)["_last_job_submitted"] = getattr(source, "_last_job_submitted", 0.0)


def replace_handler_setup(loaded: Callable[..., None]) -> Callable[..., None]:
    """Have submitit call `loaded(env, paths, delayed)` where it would set handlers. Returns the original."""
    environment_class: Any = submitit.JobEnvironment
    original: Callable[..., None] = environment_class._handle_signals
    # Unlike a bound method, a lambda gets the instance as its first argument.
    environment_class._handle_signals = lambda *args: loaded(*args)
    return original


def keep_from_nesting(warning: int) -> None:
    """Make submitit's handler ignore a warning that comes while it is handling one.

    Slurm and a supervisor may both deliver the warning, and submitit would save inside its own save.
    """
    handler: Any = signal.getsignal(warning)
    running = threading.Lock()

    @functools.wraps(handler)
    def unless_running(*args: Any) -> None:
        if running.acquire(blocking=False):
            handler(*args)
            running.release()  # The handler returns only in the tasks that do not save.

    signal.signal(warning, unless_running)


def is_from_handler(error: BaseException) -> bool:
    """Return whether `error` is submitit's refusal to requeue this job, and not about a job of this job."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "checkpoint_and_try_requeue" for frame, _ in frames)


def successor(delayed: DelayedSubmission) -> DelayedSubmission | None:
    """Call the job's `checkpoint()`, and return what is to run next. That keeps the count of timeouts."""
    found = delayed._checkpoint_function()
    if found is not None:
        found.set_timeout(delayed._timeout_min, delayed._timeout_countdown)
    return found


def would_requeue(handler: Any, delayed: DelayedSubmission) -> bool:
    """Return whether submitit's handler for the warning would requeue the job now, and not end it."""
    if not handler.__wrapped__.__self__.has_timed_out():
        return delayed._timeout_countdown >= 0
    return hasattr(delayed.function, "checkpoint") and delayed._timeout_countdown > 0


def watched_jobs(watcher: Any) -> tuple[set[str], list[str] | None]:
    """Return the watcher's jobs that have not ended, and the `sacct` command for them if there are any."""
    return watcher._registered - watcher._finished, watcher._make_command()


def update_watcher(watcher: Any, found: dict[str, dict[str, str]], now: float) -> None:
    """Store the jobs' states in a watcher, as its own `update` does."""
    watcher._num_calls += 1
    watcher._info_dict.update(found)
    watcher._last_status_check = now
    watcher._finished.update(job_id for job_id in found if watcher.is_done(job_id, mode="cache"))
