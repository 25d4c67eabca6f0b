"""What the submitter tells a job, on its command line and beside its callable."""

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
class Order:
    options: dict[str, Any]
    """Those that were given, and always the signal."""
    label: str
    """Names the run, as a script's name does elsewhere."""
    array: bool = False
    """Slurm numbers these jobs, and each takes the folder of its number below `dir`."""
    deferred: bool = False
    """The callable learns the job's own options later, and calls `Task.begin` with them."""

    def to_text(self) -> str:
        return json.dumps(vars(self), default=str)


waiting: list[Callable[..., None]] = []
"""`Task.begin` of this process's deferred task, until its callable takes it."""


def send_source(submission: object) -> None:
    """The guard reads the loops of the main script, which may be edited while its pickled functions wait."""
    path = getattr(sys.modules["__main__"], "__file__", "")
    vars(submission)["preempt_source"] = path, linecache.getlines(path)


def receive_source(submission: object) -> None:
    path, lines = vars(submission).get("preempt_source", ("", []))
    if lines:
        linecache.cache[path] = (sum(map(len, lines)), None, lines, path)  # With no time, it never expires.


def as_attached(options: Mapping[str, Any]) -> dict[str, str]:
    """The environment in which a `Guard()` inherits `options`."""
    return {ATTACHED_ENV: json.dumps(options, default=str)}


def set_environment(order: Order) -> None:
    """Begin a task, or its supervisor."""
    # Below Slurm the variables of the process that submitted us are dropped. The local executor hands them
    # on, though its controller has set the context's root and restarts anew.
    os.environ.pop(channel.ENV, None)
    fresh = {"label": order.label, "scope": "", "subfolder": "", "sweep": "", "cwd": ""}
    os.environ.update(RunContext.current().to_env(**fresh))
    options = dict(order.options)
    if order.array:
        options["dir"] = os.path.join(options["dir"], os.environ["SLURM_ARRAY_TASK_ID"])
    os.environ.update(as_attached(options))


def resolved(options: Mapping[str, Any]) -> Config:
    """The options of a job that is yet to be submitted. Those of the job that submits it do not count."""
    with environment(as_attached({})):
        return Config(options)
