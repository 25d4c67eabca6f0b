"""`attach`, which makes the jobs of a submitit executor survive preemption.

One set of options then decides the job's `#SBATCH` lines, the signal handlers inside it, and its guards. The
package `_submitit` does the work.
"""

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
    """Make every job that `executor` submits from now on follow these options.

    Call this in the process that submits, before it does. A `Guard()` inside the job inherits the options.
    You may update the executor's parameters before or after this call. Attaching again replaces the options,
    and no other executor is affected.

    Args:
        executor: An `AutoExecutor`, a `SlurmExecutor` or a `LocalExecutor`.
        config: The options, as a `preempt.Config`, a mapping or a Hydra `DictConfig`.
        **options: Single options, which override those in `config`.

    Returns:
        The same executor.

    Raises:
        PreemptError: An option is bad, or the kind of executor or the version of submitit is not supported.
            An option that contradicts the executor's parameters raises later, when a job is submitted.

    Example::

        executor = attach(submitit.AutoExecutor("logs"), lead_s=60)
        job = executor.submit(train)
    """
    chosen = given(config, **options)
    if chosen.get("dir") is not None:
        chosen["dir"] = chosen["dir"].absolute()
    Submitter(executor, chosen).install()
    return executor
