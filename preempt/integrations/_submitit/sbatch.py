"""The `#SBATCH` lines of an attached executor, from the options and from what the user set on it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from preempt._base.log import log
from preempt.config import given
from preempt.errors import ConfigError
from preempt.integrations._submitit.order import resolved

_SIGNAL = re.compile(r"(?:(?P<flags>[RB]{1,2}):)?(?P<name>\w+)(?:@(?P<lead>\d+))?")
_MAX_LEAD_S = 65535
_LIMIT_MIN = 5


def reconcile(
    parameters: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The executor's parameters and the job's options, made to agree. What only one of them sets, holds."""
    extra = _extra(parameters)
    flags, delay_s, options = "", parameters.get("signal_delay_s"), dict(options)
    if line := extra.pop("signal", None):
        found = _SIGNAL.fullmatch(str(line))
        source = f"additional_parameters has signal={line}"
        if found is None or "B" in (flags := found["flags"] or ""):
            raise ConfigError(
                f"{source}, which would not reach the job. Remove it, and set signal and lead_s."
            )
        _adopt(options, "signal", given(signal=found["name"])["signal"], source)
        delay_s = int(found["lead"]) if found["lead"] else delay_s
    if extra.pop("no-requeue", False):
        _adopt(options, "requeue", False, "additional_parameters has no-requeue")
        extra["no-requeue"] = True
    options = with_delay(options, delay_s)
    config = resolved(options)
    lead_s = math.ceil(config.lead_s)
    if lead_s > _MAX_LEAD_S:
        raise ConfigError(f"lead_s={lead_s} is more than Slurm takes. Use {_MAX_LEAD_S} or less.")
    extra["signal"] = f"{flags}{':' if flags else ''}{config.signal}@{lead_s}"
    extra["open-mode"] = "append"
    if config.requeue:
        extra["requeue"] = True
    _check_environment(extra)
    _warn_of_lost_warnings(parameters, extra, lead_s)
    return {**parameters, "additional_parameters": extra}, {**options, "signal": config.signal}


def with_delay(options: Mapping[str, Any], delay_s: float | None) -> dict[str, Any]:
    """submitit's `signal_delay_s` serves as `lead_s` where that is unset."""
    lead_s = options.get("lead_s", delay_s)
    if delay_s and lead_s != delay_s:
        log.warning("lead_s=%g replaces the executor's signal delay of %g s", lead_s, delay_s)
    return {**options, **given(lead_s=lead_s or None)}


def names_a_cluster(parameters: Mapping[str, Any]) -> bool:
    named = bool(_extra(parameters).keys() & {"cluster", "clusters"})
    return named or bool(os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS"))


def _extra(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.replace("_", "-"): value for key, value in (parameters.get("additional_parameters") or {}).items()
    }


def _adopt(options: dict[str, Any], name: str, value: object, source: str) -> None:
    if options.setdefault(name, value) != value:
        raise ConfigError(f"{name}={options[name]}, but the executor's {source}. Remove one of them.")


def _check_environment(extra: Mapping[str, Any]) -> None:
    """sbatch lets its variables outrank the script's lines."""
    if os.environ.get("SBATCH_SIGNAL", extra["signal"]) != extra["signal"]:
        raise ConfigError(
            f"SBATCH_SIGNAL={os.environ['SBATCH_SIGNAL']} would replace --signal={extra['signal']}. Unset it."
        )
    if "requeue" in extra and "SBATCH_NO_REQUEUE" in os.environ:
        raise ConfigError("SBATCH_NO_REQUEUE would replace --requeue. Unset it, or set requeue=False.")


def _warn_of_lost_warnings(parameters: Mapping[str, Any], extra: Mapping[str, Any], lead_s: int) -> None:
    limit_min = extra.get("time", parameters.get("time", _LIMIT_MIN))
    if isinstance(limit_min, int | float) and 0 < 60 * limit_min <= lead_s:
        log.warning(
            "the warning comes %d s ahead of a time limit of %g min, so right after each start. "
            "Lower lead_s, or raise the limit.",
            lead_s,
            limit_min,
        )
    if parameters.get("use_srun") is False:
        log.warning(
            "with use_srun=False there is no step for Slurm to warn, so only a guard's own deadline timer "
            "will see the time limit coming"
        )
