"""What a launcher tells the guards below it about the run: one value, in one environment variable.

All our variables belong to one Slurm job. A job that it submits inherits them, and drops them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from preempt._base import job_variables, waits

ENV = "_PREEMPT_CONTEXT"
SEEDS_ENV = "_PREEMPT_SEEDS"
"""Set for the Pythons that are to ask their supervisor for a seed. See `_job/supervisor/seeds.py`."""


@dataclasses.dataclass(frozen=True)
class RunContext:
    root: str = ""
    """A folder that stands in for the batch job's, where a launcher restarts the command, and not Slurm."""
    restarts: int = 0
    """How often that launcher has run the command before."""
    launcher: str = ""
    """Tells that launcher from those of the job's other commands."""
    retries_left: int = 0
    """How often it may yet do so after a crash or a hang, in place of a requeue."""
    launched_at: float = 0.0
    """When it started the command."""
    command: str = ""
    """Tells the supervised command from the others in its step. It is the same in all tasks."""
    mounts: str = ""
    """Which mounts it sees. A process that sees others is in a container, or on another node."""
    step: str = ""
    """The step of the Slurm job in which it runs. Slurm's signals for another step do not reach it."""
    link: str = ""
    """The job for which `root` is the folder of a chain."""
    place: int = 0
    """How many links of that chain came before it."""
    job_facts: Mapping[str, Any] | None = None
    """What Slurm has said about the job, once it has been asked."""
    slurm: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Slurm's variables, for a process whose environment was cleared. The program must not get them back."""
    exported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The variables that `preempt run` has set for its flags."""
    scope: str = ""
    """A prefix for the guards' numbers, which begin at 0 in each process that one parent starts."""
    method: str = ""
    """The trainer's method that is guarded. Later trainings in one folder get a name from it."""
    first_guard_at: float = 0.0
    """When the process that has started a trainer's ranks came to its first training."""
    label: str = ""
    """Stands in for the script's name where `sys.argv` is a framework's."""
    subfolder: str = ""
    """Keeps apart the jobs of a sweep, which share `dir` and `name`."""
    sweep: str = ""
    """Which job of which sweep this is, as "<the sweep's id>/<the job's number>"."""
    cwd: str = ""
    """Where a relative `dir` starts, since Hydra may move into a folder that is new on each requeue."""
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options that outrank the user's."""
    dry_run: bool = False
    """The run must leave the surrounding Slurm job, and a trainer's output folder, alone."""
    attempt_factory: str = ""
    """What a guard calls in place of `Attempt`, as "module:function", for a tool that observes it."""

    @classmethod
    def current(cls) -> RunContext:
        if ENV not in os.environ and "SLURM_JOB_ID" not in os.environ:
            _recover_cleared_variables()
        if ENV not in os.environ:
            return cls()
        context = cls(**json.loads(os.environ[ENV]))
        if job_variables.are_another_jobs() and not context.dry_run:
            _drop_variables(context.exported)
            return cls()
        return context

    def to_env(self, **changes: Any) -> dict[str, str]:
        """The environment in which this context, with `changes`, is the current one."""
        context = json.dumps(vars(dataclasses.replace(self, **changes)))
        return {ENV: context, job_variables.OWNER_ENV: os.environ.get("SLURM_JOB_ID", "")}


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """None stands for a variable that is not set."""
    before = {name: os.environ.get(name) for name in values}
    _set_variables(values)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def slurm_variables() -> Mapping[str, str]:
    """The environment, or what stands in for it if a container has cleared Slurm's variables."""
    return os.environ if "SLURM_JOB_ID" in os.environ else RunContext.current().slurm or os.environ


def _drop_variables(exported: Mapping[str, str]) -> None:
    for name, value in list(os.environ.items()):
        is_private = name.startswith("_PREEMPT_") and name != waits.ENV
        if is_private or exported.get(name) == value:
            os.environ.pop(name, None)


@functools.cache
def _recover_cleared_variables() -> None:
    from preempt._base.supervisor_search import inherited_variables

    for name, value in inherited_variables().items():
        os.environ.setdefault(name, value)
