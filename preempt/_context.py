"""What a launcher tells the guards below it about the run: one value, in one environment variable."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

ENV = "_PREEMPT_CONTEXT"


@dataclasses.dataclass(frozen=True)
class RunContext:
    root: str = ""
    """A folder that stands in for the batch job's, where a launcher restarts the command, and not Slurm."""
    restarts: int = 0
    """How often that launcher has run the command before."""
    retries_left: int = 0
    """How often it may yet do so after a crash or a hang, in place of a requeue."""
    launched_at: float = 0.0
    """When it started the command."""
    link: str = ""
    """The job for which `root` and `restarts` are those of a chain."""
    scope: str = ""
    """A prefix for the guards' numbers, which begin at 0 in each process that one parent starts."""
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
    def current(cls, env: Mapping[str, str] = os.environ) -> RunContext:
        if ENV in env:
            return cls(**json.loads(env[ENV]))
        # A `preempt run --restart` of version 0.1 sets these, and may outlive an upgrade.
        return cls(env.get("_PREEMPT_ROOT", ""), int(env.get("_PREEMPT_RESTARTS", 0)))

    def to_env(self, **changes: Any) -> dict[str, str]:
        """The environment in which this context, with `changes`, is the current one."""
        return {ENV: json.dumps(vars(dataclasses.replace(self, **changes)))}
