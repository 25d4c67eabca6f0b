"""Works out the `#SBATCH` lines of an attached executor.

The signal, its lead time and the requeue can each be set in our options and in the executor's parameters.
What only one of the two sets holds for both. If they contradict each other, we raise an error or warn.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from preempt._base.log import log
from preempt.config import given
from preempt.errors import ConfigError
from preempt.integrations._submitit.job_spec import job_config

_SIGNAL_LINE = re.compile(r"(?:(?P<flags>[RB]{1,2}):)?(?P<name>\w+)(?:@(?P<lead>\d+))?")
"""The value of sbatch's `--signal`, such as `R:USR1@60`."""
_MAX_LEAD_S = 65535
_DEFAULT_LIMIT_MIN = 5
"""submitit's default for the time limit."""


def reconcile(
    parameters: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the executor's parameters and the job's options, changed so that they agree."""
    lines = _additional_lines(parameters)
    options = dict(options)
    delay_s = parameters.get("signal_delay_s")
    flags_prefix = ""
    users_signal = lines.pop("signal", None)
    if users_signal:
        source = f"additional_parameters has signal={users_signal}"
        match = _SIGNAL_LINE.fullmatch(str(users_signal))
        # With the flag B, Slurm signals only the batch shell.
        if match is None or "B" in (match["flags"] or ""):
            raise ConfigError(
                f"{source}, which would not reach the job. Remove it, and set signal and lead_s."
            )
        _adopt_option(options, "signal", given(signal=match["name"])["signal"], source)
        if match["flags"]:
            flags_prefix = f"{match['flags']}:"
        if match["lead"]:
            delay_s = int(match["lead"])
    if lines.pop("no-requeue", False):
        _adopt_option(options, "requeue", False, "additional_parameters has no-requeue")
        lines["no-requeue"] = True

    options = with_delay(options, delay_s)
    config = job_config(options)
    lead_s = math.ceil(config.lead_s)
    if lead_s > _MAX_LEAD_S:
        raise ConfigError(f"lead_s={lead_s} is more than Slurm takes. Use {_MAX_LEAD_S} or less.")
    lines["signal"] = f"{flags_prefix}{config.signal}@{lead_s}"
    lines["open-mode"] = "append"
    if config.requeue:
        lines["requeue"] = True
    _check_environment(lines)
    _warn_of_useless_warning(parameters, lines, lead_s)
    return {**parameters, "additional_parameters": lines}, {**options, "signal": config.signal}


def with_delay(options: Mapping[str, Any], delay_s: float | None) -> dict[str, Any]:
    """Return the options with submitit's `signal_delay_s` as `lead_s`, unless they have their own."""
    lead_s = options.get("lead_s", delay_s)
    if delay_s and lead_s != delay_s:
        log.warning("lead_s=%g replaces the executor's signal delay of %g s", lead_s, delay_s)
    return {**options, **given(lead_s=lead_s or None)}


def names_a_cluster(parameters: Mapping[str, Any]) -> bool:
    """Return whether the job is sent to a cluster by name, which may be another than this one."""
    if _additional_lines(parameters).keys() & {"cluster", "clusters"}:
        return True
    return bool(os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS"))


def _additional_lines(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the executor's `additional_parameters`, spelled as sbatch spells them."""
    additional = parameters.get("additional_parameters") or {}
    return {key.replace("_", "-"): value for key, value in additional.items()}


def _adopt_option(options: dict[str, Any], name: str, value: object, source: str) -> None:
    """Set an option to the executor's value. Raises an error if it has another value already."""
    if options.setdefault(name, value) != value:
        raise ConfigError(f"{name}={options[name]}, but the executor's {source}. Remove one of them.")


def _check_environment(lines: Mapping[str, Any]) -> None:
    """Refuse the variables that would undo our lines. sbatch prefers its variables to the script."""
    if os.environ.get("SBATCH_SIGNAL", lines["signal"]) != lines["signal"]:
        raise ConfigError(
            f"SBATCH_SIGNAL={os.environ['SBATCH_SIGNAL']} would replace --signal={lines['signal']}. Unset it."
        )
    if "requeue" in lines and "SBATCH_NO_REQUEUE" in os.environ:
        raise ConfigError("SBATCH_NO_REQUEUE would replace --requeue. Unset it, or set requeue=False.")


def _warn_of_useless_warning(parameters: Mapping[str, Any], lines: Mapping[str, Any], lead_s: int) -> None:
    """Tell the user if Slurm's warning signal will come at once, or never."""
    limit_min = lines.get("time", parameters.get("time", _DEFAULT_LIMIT_MIN))
    if isinstance(limit_min, int | float) and 0 < 60 * limit_min <= lead_s:
        log.warning(
            "the warning comes %d s ahead of a time limit of %g min, so the job will stop right after each "
            "start. Lower lead_s, or raise the limit.",
            lead_s,
            limit_min,
        )
    if parameters.get("use_srun") is False:
        log.warning(
            "with use_srun=False there is no step for Slurm to warn, so only a guard's own deadline timer "
            "will see the time limit coming"
        )
