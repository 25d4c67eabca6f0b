"""Tells whether a sweeper has picked the training that is about to begin, and with which parameters."""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any

from preempt._script.frames import package_name, stack, variables
from preempt._script.settings import argument_names

WANDB_RUN = "WANDB_RUN_ID"
_SWEEPERS = ("hyperopt", "ax", "nevergrad", "skopt", "bayes_opt", "flaml", "smac", "keras_tuner")


def trial_parameters() -> dict[str, Any] | None:
    """None unless a sweeper has picked this training. Empty if it has, but we cannot see what it picked.

    A grid that is written down in the script or on the command line is no sweeper: its order is fixed.
    """
    for find in (_of_hydra, _of_optuna, _of_wandb, _of_any_objective):
        if (parameters := find()) is not None:
            return parameters
    return None


def _of_hydra() -> dict[str, Any] | None:
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    hydra = module.HydraConfig.get()
    sweeper = (hydra.get("sweeper") or {}).get("_target_", "")
    if hydra.job.get("num", None) is None or sweeper.endswith(".BasicSweeper"):
        return None
    picked = [line for line in hydra.overrides.task if line not in sys.argv]
    return dict(line.partition("=")[::2] for line in picked)


def _of_optuna() -> dict[str, Any] | None:
    """From the nearest variable that holds a trial, which also serves `study.ask()`."""
    if (module := sys.modules.get("optuna.trial")) is None:
        return None
    for frame in stack():
        # `isinstance` would wake a lazy proxy.
        trials = [each for each in variables(frame).values() if issubclass(type(each), module.BaseTrial)]
        live = [each for each in trials if not isinstance(each, module.FrozenTrial)]
        if trials:
            return dict((live or trials)[-1].params)
    return None


def _of_wandb() -> dict[str, Any] | None:
    """An agent calls a function, or starts a command with the parameters in its arguments."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return None
    is_function = any(package_name(each.f_globals) == "wandb" for each in stack())
    if sys.argv[1:] and not is_function:
        return {"arguments": sys.argv[1:]}
    run = os.environ.get(WANDB_RUN)
    return {WANDB_RUN: run} if run else {}


def _of_any_objective() -> dict[str, Any] | None:
    """The arguments of the function that a sweeper has called."""
    for objective, caller in itertools.pairwise(stack()):
        if package_name(caller.f_globals) in _SWEEPERS:
            values = variables(objective)
            return {name: values.get(name) for name in argument_names(objective)}
    return None
