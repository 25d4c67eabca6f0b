"""What the submitter tells a job, on its command line."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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


def as_attached(options: Mapping[str, Any]) -> dict[str, str]:
    """The environment in which a `Guard()` inherits `options`."""
    return {ATTACHED_ENV: json.dumps(options, default=str)}


def resolved(options: Mapping[str, Any]) -> Config:
    """The options of a job that is yet to be submitted. Those of the job that submits it do not count."""
    with environment(as_attached({})):
        return Config(options)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
