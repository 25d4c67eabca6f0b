"""What a launcher tells the guards below it about the run.

A launcher is whatever starts the training: `preempt run`, a Hydra sweep, or a trainer that spawns its ranks.
There may be shells and other launchers between it and the guard, and only the environment passes through all
of those. So the whole `RunContext` travels as JSON in one environment variable.

All our variables belong to one Slurm job. A job that it submits inherits them, and drops them when it first
asks for its context.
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
"""The variable that holds the `RunContext`."""
SEEDS_ENV = "_PREEMPT_SEEDS"
"""If this is set, a Python that starts asks its supervisor for a seed. See `_job/supervisor/seeds.py`."""


@dataclasses.dataclass(frozen=True)
class RunContext:
    """All that the launchers above this process have told it. The defaults describe a plain script."""

    # A launcher that restarts its command by itself.
    root: str = ""
    """The folder that stands in for the batch job's folder, if a launcher does the restarts and not Slurm."""
    restarts: int = 0
    """How often that launcher has run the command before."""
    launcher: str = ""
    """A name that tells this launcher from the launchers of the job's other commands."""
    retries_left: int = 0
    """How many more times it may run the command after a crash or a hang, in place of a requeue."""

    # The supervisor.
    launched_at: float = 0.0
    """When the supervisor started the command."""
    command: str = ""
    """A name that tells the supervised command from the others in its job step. All tasks have the same."""
    mounts: str = ""
    """The supervisor's mount namespace. A process that has another is in a container, or on another node."""
    step: str = ""
    """The job step in which the supervisor runs. Slurm's signals for another step do not reach it."""

    # A chain of jobs.
    link: str = ""
    """The id of the job that is a link of a chain. For that job, `root` is the chain's folder."""
    place: int = 0
    """How many links of the chain came before that job."""

    # Slurm.
    job_facts: Mapping[str, Any] | None = None
    """What Slurm has said about the job, once it has been asked."""
    slurm: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Slurm's variables, for a process whose environment was cleared. The program must not get them back."""
    exported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The variables that `preempt run` has set for its flags."""

    # Trainers and sweeps.
    scope: str = ""
    """A prefix for the guards' numbers. Without it, each process that one parent starts would begin at 0."""
    method: str = ""
    """The trainer's method that is guarded, such as "fit". Later trainings in a folder are named after it."""
    first_guard_at: float = 0.0
    """When the process that has started a trainer's ranks came to its first training."""
    label: str = ""
    """Stands in for the script's name, where `sys.argv` names a framework's program and not the user's."""
    subfolder: str = ""
    """A folder that keeps this job of a sweep apart from the others, which have the same `dir` and `name`."""
    sweep: str = ""
    """Which job of which sweep this is, as "<the sweep's id>/<the job's number>"."""
    cwd: str = ""
    """Where a relative `dir` starts, since Hydra may move into a folder that is new on each requeue."""

    # Tools that run the user's script to test it.
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options that take precedence over the user's."""
    dry_run: bool = False
    """Whether the run must leave the surrounding Slurm job, and a trainer's output folder, alone."""
    attempt_factory: str = ""
    """What a guard calls in place of `Attempt`, as "module:function", for a tool that observes it."""

    @classmethod
    def current(cls) -> RunContext:
        """Return the context of this process. This reads the environment, and may change it."""
        may_have_been_cleared = ENV not in os.environ and "SLURM_JOB_ID" not in os.environ
        if may_have_been_cleared:
            _recover_cleared_variables()
        if ENV not in os.environ:
            return cls()
        context = cls(**json.loads(os.environ[ENV]))
        if job_variables.belong_to_another_job() and not context.dry_run:
            _drop_inherited_variables(context.exported)
            return cls()
        return context

    def to_env(self, **changes: Any) -> dict[str, str]:
        """Return the variables that make this context, with `changes` to its fields, the current one."""
        changed = dataclasses.replace(self, **changes)
        return {ENV: json.dumps(vars(changed)), job_variables.OWNER_ENV: os.environ.get("SLURM_JOB_ID", "")}


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of a `with` block. A value of None removes the variable."""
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
    """Return where to look up Slurm's variables.

    That is the environment, or the supervisor's copy if a container has cleared the environment.
    """
    if "SLURM_JOB_ID" in os.environ:
        return os.environ
    return RunContext.current().slurm or os.environ


def _drop_inherited_variables(exported: Mapping[str, str]) -> None:
    """Remove our private variables, and those of `exported` that the user has not changed since."""
    for name, value in list(os.environ.items()):
        is_private = name.startswith("_PREEMPT_") and name != waits.ENV
        if is_private or exported.get(name) == value:
            os.environ.pop(name, None)


@functools.cache
def _recover_cleared_variables() -> None:
    """Ask the supervisor, if there is one, for our variables. The cache makes this happen only once."""
    from preempt._base.supervisor_search import inherited_variables

    for name, value in inherited_variables().items():
        os.environ.setdefault(name, value)
