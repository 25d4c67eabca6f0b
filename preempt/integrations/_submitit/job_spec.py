"""What the submitter tells a job, and how the job's guards inherit that."""

from __future__ import annotations

import dataclasses
import json
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from preempt._base.launch_context import RunContext, environment
from preempt._job.state import channel
from preempt.config import ATTACHED_ENV, Config


@dataclasses.dataclass(frozen=True)
class JobSpec:
    """What a job gets on its command line, as JSON. The fields' names are in the scripts of queued jobs."""

    options: dict[str, Any]
    """The options that the user has set, and always the signal."""
    label: str
    """Names the run, as a script's name does elsewhere."""
    array: bool = False
    """Whether Slurm numbers these jobs, and each takes the folder of its number below `dir`."""
    deferred: bool = False
    """Whether the job's own options are known only once its callable runs, as under Hydra."""

    def to_text(self) -> str:
        return json.dumps(vars(self), default=str)


deferred_tasks: list[Callable[..., None]] = []
"""Holds `Task.begin` while this process's task waits for its options. Hydra's hook takes it and calls it."""


def send_source(submission: object) -> None:
    """Have the text of the main script pickled with a job.

    The guard reads the source of the user's loops, and the script may be edited while its job waits.
    """
    path = getattr(sys.modules["__main__"], "__file__", "")
    vars(submission)["preempt_source"] = path, linecache.getlines(path)


def receive_source(submission: object) -> None:
    """In the job, make Python find the text that `send_source` has sent, in place of the file's."""
    path, lines = vars(submission).get("preempt_source", ("", []))
    if lines:
        linecache.cache[path] = (sum(map(len, lines)), None, lines, path)  # With no time, it never expires.


def as_attached(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variable from which a `Guard()` inherits `options`."""
    return {ATTACHED_ENV: json.dumps(options, default=str)}


def set_environment(spec: JobSpec) -> None:
    """Set up the environment at the start of a task, or of its supervisor."""
    # On Slurm, our variables from the process that submitted the job are dropped. The local executor hands
    # them on, so we clear them here. Its controller has set the context's root and restarts anew.
    os.environ.pop(channel.ENV, None)
    os.environ.update(RunContext.current().to_env(label=spec.label, scope="", subfolder="", sweep="", cwd=""))
    options = dict(spec.options)
    if spec.array:
        options["dir"] = os.path.join(options["dir"], os.environ["SLURM_ARRAY_TASK_ID"])
    os.environ.update(as_attached(options))


def job_config(options: Mapping[str, Any]) -> Config:
    """Return the config that a job with these options will have once it is submitted.

    The submitting process may itself be an attached job. Its own attached options do not count.
    """
    with environment(as_attached({})):
        return Config(options)
