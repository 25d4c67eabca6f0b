"""Submits the jobs of an attached executor.

All of an executor's ways to submit end in one method, and a `Submitter` takes its place. It acts that late so
that it sees the executor's parameters as they are in the end. It changes them on a copy of the executor, puts
our command in front of submitit's, and lets the copy submit.
"""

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
from preempt.integrations._submitit.job_spec import JobSpec, as_attached, job_config, send_source
from preempt.integrations._submitit.watcher import SlurmJob

_DEFAULT_LOCAL_TIMEOUT_MIN = 2.0


class Submitter:
    """Stands in for one executor's submit method.

    It is pickled with its executor, so the class and its attributes must keep their names.
    """

    def __init__(self, executor: Any, options: dict[str, Any], *, hydra_job: str | None = None) -> None:
        """`hydra_job` is the app's name, if the executor is that of Hydra's launcher."""
        private.check_version()
        self._executor = private.inner_executor(executor)
        supported = submitit.SlurmExecutor | submitit.LocalExecutor | submitit.DebugExecutor
        if not isinstance(self._executor, supported):
            raise ConfigError(
                f"attach() cannot work with {self._executor!r}. Give it an instance of submitit's "
                "AutoExecutor, SlurmExecutor or LocalExecutor."
            )
        self._options = dict(options)
        self._hydra_job = hydra_job
        self._uses: collections.Counter[Path] = collections.Counter()
        """How many submissions have used each `dir`."""
        job_config(self._options)  # A bad PREEMPT_ variable then fails here, and not after the queue.

    def install(self) -> None:
        setattr(self._executor, private.SUBMIT, self)

    def __call__(self, submissions: Sequence[DelayedSubmission]) -> list[submitit.Job[Any]]:
        # A copy takes the changes, so that the user's parameters stay as they set them.
        executor = copy.copy(self._executor)
        vars(executor).pop(private.SUBMIT, None)
        spec = self._make_spec(submissions)
        for submission in submissions:
            send_source(submission)
        try:
            if isinstance(executor, submitit.SlurmExecutor):
                return _submit_to_slurm(executor, spec, list(submissions))
            submit = _submit_locally if isinstance(executor, submitit.LocalExecutor) else _submit_to_debugger
            return [submit(executor, _for_array_task(spec, n), each) for n, each in enumerate(submissions)]
        finally:
            private.copy_throttle(executor, self._executor)

    def _make_spec(self, submissions: Sequence[DelayedSubmission]) -> JobSpec:
        """Return what the jobs of one submission are told. They are named after their function."""
        options = dict(self._options)
        names = {_name_of(submission.function) for submission in submissions}
        label = names.pop() if len(names) == 1 else "job"
        if self._hydra_job is not None:  # Each of Hydra's jobs chooses its folder from its own config.
            return JobSpec(options, self._hydra_job or label, deferred=True)
        is_array = len(submissions) > 1
        folder = job_config(options).dir
        if folder is not None and is_array:
            options["dir"] = folder.absolute()
            self._warn_if_reused(folder / "0")
        elif folder is not None:
            self._warn_if_reused(folder)
        return JobSpec(options, label, array=is_array and "dir" in options)

    def _warn_if_reused(self, folder: Path) -> None:
        self._uses[folder] += 1
        if self._uses[folder] == 2:
            log.warning(
                "this executor's jobs share dir=%s, so one resumes from another. If they are different "
                "trainings, submit them in one map_array or batch(), or give each guard a name.",
                folder,
            )


def _submit_to_slurm(
    executor: submitit.SlurmExecutor, spec: JobSpec, submissions: list[DelayedSubmission]
) -> list[submitit.Job[Any]]:
    """Submit all jobs at once, with our `#SBATCH` lines and command. They get our watcher."""
    executor.parameters, options = sbatch.reconcile(executor.parameters, spec.options)
    executor.python = _task_command(executor.python, dataclasses.replace(spec, options=options))
    jobs = private.submit(executor, submissions)
    if sbatch.names_a_cluster(executor.parameters):
        return jobs  # Our watcher asks this cluster's squeue, which knows nothing of them.
    return [SlurmJob(executor.folder, job.job_id, range(job.num_tasks)) for job in jobs]


def _submit_locally(shared_executor: Any, spec: JobSpec, submission: DelayedSubmission) -> submitit.Job[Any]:
    """Start one job on this machine, below our controller."""
    executor = copy.copy(shared_executor)
    parameters = shared_executor.parameters
    options = sbatch.with_delay(spec.options, parameters.get("signal_delay_s"))
    config = job_config(options)
    spec = dataclasses.replace(spec, options={**options, "signal": config.signal})
    limit_s = 60 * parameters.get("timeout_min", _DEFAULT_LOCAL_TIMEOUT_MIN)
    # submitit's controller is the last command of a shell. An `exec` before it puts ours in its place.
    controller = [sys.executable, "-m", f"{__package__}.controller", spec.to_text(), str(executor.folder)]
    executor.parameters = {
        **parameters,
        "signal_delay_s": math.ceil(min(config.lead_s, limit_s / 2)),
        "setup": [*(parameters.get("setup") or ()), f"exec {shlex.join(controller)}"],
    }
    executor.python = _task_command(executor.python, spec)
    job: submitit.Job[Any] = private.submit(executor, [submission])[0]
    return job


def _submit_to_debugger(executor: Any, spec: JobSpec, submission: DelayedSubmission) -> submitit.Job[Any]:
    """Make one job of the debug executor. It runs in this process, so it only gets the options."""
    with environment(as_attached(spec.options)):  # A debug job keeps the environment that it was made in.
        job: submitit.Job[Any] = private.submit(executor, [submission])[0]
    return job


def _for_array_task(spec: JobSpec, index: int) -> JobSpec:
    """Give one job of an array its own folder. Without Slurm, no variable tells the job its number."""
    if not spec.array:
        return spec
    options = {**spec.options, "dir": spec.options["dir"] / str(index)}
    return dataclasses.replace(spec, options=options, array=False)


def _task_command(python: str, spec: JobSpec) -> str:
    """Return what the executor is to use as its Python. submitit appends its own module and folder."""
    return f"{python} -u -m {__package__} {shlex.quote(spec.to_text())}"


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
