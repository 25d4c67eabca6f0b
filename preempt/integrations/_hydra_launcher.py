"""Attaches the executor of Hydra's submitit launcher. All that we use of the launcher's insides is here.

The launcher makes its executor inside `launch`, and offers no way to reach it. So we wrap `launch`, and while
it runs, `submitit.AutoExecutor` is a function that attaches the executor that it makes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import submitit
from omegaconf import DictConfig

from preempt._base.patches import replaced, wrapped
from preempt._hydra_schema import ONE_SIGNAL
from preempt.config import Config
from preempt.errors import ConfigError
from preempt.integrations._submitit.job_spec import job_config
from preempt.integrations._submitit.submitter import Submitter

_DEFAULT_SIGNAL_DELAY_S = 120
"""The launcher's default for `signal_delay_s`. We take this value to mean that the user has not set it."""
_TIMEOUTS_WITHOUT_GUARD = 3

OptionsOf = Callable[[DictConfig], dict[str, Any]]
"""Returns our options in a job's config."""


def attach(launcher_class: type, options_of: OptionsOf) -> contextlib.AbstractContextManager[None]:
    """Patch the launcher's class before a sweep. Close the result when the sweep is over."""
    return wrapped(launcher_class, "launch", functools.partial(_launch, options_of))


def _launch(
    options_of: OptionsOf,
    original: Any,
    launcher: Any,
    /,
    job_overrides: Sequence[Sequence[str]],
    initial_job_idx: int,
) -> Any:
    """Wraps the launcher's `launch`, which submits the jobs of a sweep as one array and waits for them."""
    if "preempt" not in launcher.config.hydra.callbacks:  # This is another app in the same process.
        return original(launcher, job_overrides, initial_job_idx)
    executor_class = submitit.AutoExecutor
    load_config = launcher.hydra_context.config_loader.load_sweep_config

    def make_attached_executor(**arguments: Any) -> Any:
        patch.close()
        executor = executor_class(**arguments)
        Submitter(executor, shared_options, hydra_job=launcher.config.hydra.job.name).install()
        return executor

    try:
        jobs = [options_of(load_config(launcher.config, list(overrides))) for overrides in job_overrides]
        shared_options = _shared_options(jobs)
        if launcher.params.get("signal_delay_s") == _DEFAULT_SIGNAL_DELAY_S:
            del launcher.params["signal_delay_s"]
        if not launcher.params.get("max_num_timeout"):
            launcher.params["max_num_timeout"] = max(_max_timeouts(job_config(options)) for options in jobs)
        with contextlib.ExitStack() as patch:
            patch.enter_context(replaced(submitit, "AutoExecutor", make_attached_executor))
            return original(launcher, job_overrides, initial_job_idx)
    except ConfigError as error:
        raise SystemExit(f"preempt: {error}") from error


def _shared_options(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the options for the array that holds all jobs. In a job, its own options override these."""
    configs = [job_config(options) for options in jobs]
    signals = sorted({config.signal for config in configs})
    if len(signals) > 1:
        raise ConfigError(f"this sweep has the signals {' and '.join(signals)}, but {ONE_SIGNAL}")
    shared = {}
    for name in ("signal", "lead_s", "requeue", "max_requeues"):
        if any(name in options for options in jobs):
            shared[name] = max(getattr(config, name) for config in configs)
    return shared


def _max_timeouts(config: Config) -> int:
    """Return after how many time limits submitit's own handler may requeue. A guard has its own count."""
    if not config.requeue:
        return 0
    if config.mode == "submitit":
        return config.max_requeues
    # Here that handler acts only for a job with no guard, which may be starting from zero each time.
    return min(_TIMEOUTS_WITHOUT_GUARD, config.max_requeues)
