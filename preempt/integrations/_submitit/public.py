"""Attaching with no private name: sbatch and the job's guards take their settings from the environment.

A guard then takes the signals from submitit's handlers as it opens, and requeues the job by itself.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from preempt import _context, _probe
from preempt._context import environment
from preempt._run import channel
from preempt.errors import ConfigError
from preempt.integrations._submitit.order import as_attached, resolved


def warn(package: str, missing: list[str], tested: str) -> None:
    loss = (
        "jobs get only the options and the sbatch settings: a guard still saves and requeues on Slurm, but a "
        "signal outside a guard is submitit's, checkpoint() is not called, and local jobs are not restarted"
    )
    _probe.warn_of_missing(package, missing, loss, tested)


def submitting(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Around a submission. sbatch's variables outrank the lines that submitit writes."""
    config = resolved(options)
    return environment(
        {
            # With these, the job would take the options for those of another job, and drop them.
            **dict.fromkeys([_context.ENV, _context.JOB_ENV, channel.ENV]),
            **as_attached({**options, "signal": config.signal}),
            "SUBMITIT_PREEMPT_SIGNAL": config.signal,
            "SBATCH_SIGNAL": f"{config.signal}@{math.ceil(config.lead_s)}",
            "SBATCH_OPEN_MODE": "append",
            **({"SBATCH_REQUEUE": ""} if config.requeue else {}),  # Slurm 26.05 refuses "1".
        }
    )


def attach(executor: Any, options: Mapping[str, Any]) -> None:
    kind = type(executor)

    @contextlib.contextmanager
    def several() -> Iterator[None]:
        if (folder := resolved(options).dir) is not None:
            raise ConfigError(
                f"these jobs would all share dir={folder}. Leave it unset, or submit them one by one."
            )
        with submitting(options):
            yield

    def within(name: str, around: Callable[[], Any]) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            with around():
                return getattr(kind, name)(executor, *args, **kwargs)

        return method

    @contextlib.contextmanager
    def batch(*args: Any, **kwargs: Any) -> Iterator[None]:
        with several(), kind.batch(executor, *args, **kwargs):
            yield

    executor.submit, executor.batch = within("submit", lambda: submitting(options)), batch
    executor.map_array, executor.submit_array = within("map_array", several), within("submit_array", several)
