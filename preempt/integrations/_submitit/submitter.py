"""Submitting through an attached executor."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.helpers import DelayedSubmission

from preempt._base.launch_context import environment
from preempt._base.log import log
from preempt.errors import ConfigError
from preempt.integrations._submitit import private, sbatch
from preempt.integrations._submitit.order import Order, as_attached, resolved, send_source
from preempt.integrations._submitit.watcher import SlurmJob

_LOCAL_TIMEOUT_MIN = 2.0


class Submitter:
    """Stands in for one executor's last step, so that it sees the parameters as they are in the end."""

    def __init__(self, executor: Any, options: dict[str, Any], *, hydra_job: str | None = None) -> None:
        private.check_version()
        self._executor = private.inner_executor(executor)
        known = submitit.SlurmExecutor | submitit.LocalExecutor | submitit.DebugExecutor
        if not isinstance(self._executor, known):
            raise ConfigError(
                f"attach() cannot work with {self._executor!r}. Give it an instance of submitit's "
                "AutoExecutor, SlurmExecutor or LocalExecutor."
            )
        self._options = dict(options)
        self._hydra_job = hydra_job
        self._uses: collections.Counter[Path] = collections.Counter()
        resolved(self._options)  # A bad PREEMPT_ variable fails here, and not in the queue.

    def install(self) -> None:
        setattr(self._executor, private.SUBMIT, self)

    def __call__(self, submissions: Sequence[DelayedSubmission]) -> list[submitit.Job[Any]]:
        # A copy takes the changes, so that the user's parameters stay as they set them.
        executor = copy.copy(self._executor)
        vars(executor).pop(private.SUBMIT, None)
        options, array = dict(self._options), len(submissions) > 1 and self._hydra_job is None
        folder = resolved(options).dir if self._hydra_job is None else None
        if folder is not None and array:
            options["dir"] = folder.absolute()
        if folder is not None:
            self._note_use(folder / "0" if array else folder)
        for submission in submissions:
            send_source(submission)
        names = {_name_of(submission.function) for submission in submissions}
        label = self._hydra_job or (names.pop() if len(names) == 1 else "job")
        order = Order(options, label, array and "dir" in options, deferred=self._hydra_job is not None)
        try:
            if isinstance(executor, submitit.SlurmExecutor):
                return _to_slurm(executor, order, list(submissions))
            submit = _to_local if isinstance(executor, submitit.LocalExecutor) else _to_debugger
            return [submit(executor, _numbered(order, n), each) for n, each in enumerate(submissions)]
        finally:
            private.copy_throttle(executor, self._executor)

    def _note_use(self, folder: Path) -> None:
        self._uses[folder] += 1
        if self._uses[folder] == 2:
            log.warning(
                "this executor's jobs share dir=%s, so one resumes from another. If they are different "
                "trainings, submit them in one map_array or batch(), or give each guard a name.",
                folder,
            )


def _to_slurm(
    executor: submitit.SlurmExecutor, order: Order, submissions: list[DelayedSubmission]
) -> list[submitit.Job[Any]]:
    executor.parameters, options = sbatch.reconcile(executor.parameters, order.options)
    executor.python = _command(executor.python, dataclasses.replace(order, options=options))
    jobs = private.submit(executor, submissions)
    if sbatch.names_a_cluster(executor.parameters):
        return jobs  # This cluster's squeue knows nothing of them.
    return [SlurmJob(executor.folder, job.job_id, range(job.num_tasks)) for job in jobs]


def _to_local(shared: Any, order: Order, submission: DelayedSubmission) -> submitit.Job[Any]:
    executor, parameters = copy.copy(shared), shared.parameters
    options = sbatch.with_delay(order.options, parameters.get("signal_delay_s"))
    config = resolved(options)
    order = dataclasses.replace(order, options={**options, "signal": config.signal})
    limit_s = 60 * parameters.get("timeout_min", _LOCAL_TIMEOUT_MIN)
    # The controller is submitit's last shell command, and this `exec` before it puts ours in its place.
    controller = [sys.executable, "-m", f"{__package__}.controller", order.to_text(), str(executor.folder)]
    executor.parameters = {
        **parameters,
        "signal_delay_s": math.ceil(min(config.lead_s, limit_s / 2)),
        "setup": [*(parameters.get("setup") or ()), f"exec {shlex.join(controller)}"],
    }
    executor.python = _command(executor.python, order)
    job: submitit.Job[Any] = private.submit(executor, [submission])[0]
    return job


def _to_debugger(executor: Any, order: Order, submission: DelayedSubmission) -> submitit.Job[Any]:
    with environment(as_attached(order.options)):  # A debug job keeps the environment that it was made in.
        job: submitit.Job[Any] = private.submit(executor, [submission])[0]
    return job


def _numbered(order: Order, index: int) -> Order:
    if not order.array:
        return order
    options = {**order.options, "dir": order.options["dir"] / str(index)}
    return dataclasses.replace(order, options=options, array=False)


def _command(python: str, order: Order) -> str:
    """submitit appends its own module and folder to this."""
    return f"{python} -u -m {__package__} {shlex.quote(order.to_text())}"


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
