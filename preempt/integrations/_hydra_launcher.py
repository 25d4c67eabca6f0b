"""Attaches the executor of Hydra's submitit launcher. All that we use of the launcher's insides is here.

The launcher makes its executor inside `launch`, and offers no way to reach it. So `launch` is wrapped, and
for its length `submitit.AutoExecutor` is a function that attaches what it makes.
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
from preempt.integrations._submitit.order import resolved
from preempt.integrations._submitit.submitter import Submitter

_LAUNCHERS_DELAY_S = 120
_SUBMITITS_TIMEOUTS = 3

OptionsOf = Callable[[DictConfig], dict[str, Any]]


def attach(launcher: type, options_of: OptionsOf) -> contextlib.AbstractContextManager[None]:
    """Before a sweep. Returns what the sweep must run in."""
    return wrapped(launcher, "launch", functools.partial(_launch, options_of))


def _launch(
    options_of: OptionsOf,
    launch: Any,
    launcher: Any,
    /,
    job_overrides: Sequence[Sequence[str]],
    initial_job_idx: int,
) -> Any:
    if "preempt" not in launcher.config.hydra.callbacks:  # Another app of this process.
        return launch(launcher, job_overrides, initial_job_idx)
    stock, load = submitit.AutoExecutor, launcher.hydra_context.config_loader.load_sweep_config

    def make(**arguments: Any) -> Any:
        patch.close()
        executor = stock(**arguments)
        Submitter(executor, shared, hydra_job=launcher.config.hydra.job.name).install()
        return executor

    try:
        jobs = [options_of(load(launcher.config, list(overrides))) for overrides in job_overrides]
        shared = _shared_options(jobs)
        if launcher.params.get("signal_delay_s") == _LAUNCHERS_DELAY_S:
            del launcher.params["signal_delay_s"]
        if not launcher.params.get("max_num_timeout"):
            launcher.params["max_num_timeout"] = max(_timeouts(resolved(options)) for options in jobs)
        with contextlib.ExitStack() as patch:
            patch.enter_context(replaced(submitit, "AutoExecutor", make))
            return launch(launcher, job_overrides, initial_job_idx)
    except ConfigError as error:
        raise SystemExit(f"preempt: {error}") from error


def _shared_options(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """What the one submission must know. Each job's own options outrank these."""
    configs = [resolved(options) for options in jobs]
    if len(signals := sorted({config.signal for config in configs})) > 1:
        raise ConfigError(f"this sweep has the signals {' and '.join(signals)}, but {ONE_SIGNAL}")
    names = {"signal", "lead_s", "requeue", "max_requeues"} & {name for options in jobs for name in options}
    return {name: max(getattr(config, name) for config in configs) for name in names}


def _timeouts(config: Config) -> int:
    """The time limits that submitit's own handler survives. A guard has its own count."""
    if not config.requeue:
        return 0
    # A job with no guard may be starting from zero each time.
    return config.max_requeues if config.mode == "submitit" else min(_SUBMITITS_TIMEOUTS, config.max_requeues)
