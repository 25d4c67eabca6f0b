"""`attach`: one setting for the sbatch lines, the handlers inside the job, and its guards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import submitit

from preempt.config import Config, given
from preempt.integrations._submitit.submitter import Submitter

__all__ = ["attach"]

_Executor = TypeVar("_Executor", bound=submitit.Executor)


def attach(
    executor: _Executor, config: Config | Mapping[Any, Any] | None = None, /, **options: Any
) -> _Executor:
    """Make every job that `executor` submits from now on follow these options, and return it.

    `executor` is an Auto, Slurm or local one; no other is affected. A `Guard()` inside the job inherits
    the options. Its parameters may be updated before or after this, and attaching again replaces them.
    """
    chosen = given(config, **options)
    if chosen.get("dir") is not None:
        chosen["dir"] = chosen["dir"].absolute()
    Submitter(executor, chosen).install()
    return executor
