"""Tells whether a sweeper has picked the training that is about to begin, and with which parameters.

A sweeper is a tool for hyperparameter search, such as Optuna. It may pick other parameters after a restart,
so its trials cannot be matched to their runs by the order in which they start. A grid that is written in the
script or on the command line is no sweeper, since its order is fixed.

We look only at libraries that the script has imported already.
"""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any

from preempt._script.identity.settings import argument_names
from preempt._script.introspection.frames import package_name, stack, variables
from preempt._script.introspection.objects import is_a

WANDB_RUN = "WANDB_RUN_ID"
_OTHER_SWEEPERS = ("hyperopt", "ax", "nevergrad", "skopt", "bayes_opt", "flaml", "smac", "keras_tuner")


def trial_parameters() -> dict[str, Any] | None:
    """The parameters that a sweeper has picked for this training, or None if there is no sweeper.

    The result is empty if there is a sweeper, but we cannot see what it has picked.
    """
    for find in (_of_hydra, _of_optuna, _of_wandb, _of_any_objective):
        parameters = find()
        if parameters is not None:
            return parameters
    return None


def _of_hydra() -> dict[str, Any] | None:
    """The overrides that a sweeper plugin of Hydra has added to those of the command line."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    hydra = module.HydraConfig.get()
    sweeper = (hydra.get("sweeper") or {}).get("_target_", "")
    is_multirun = hydra.job.get("num", None) is not None
    if not is_multirun or sweeper.endswith(".BasicSweeper"):  # The basic sweeper runs a fixed grid.
        return None
    parameters = {}
    for override in hydra.overrides.task:
        if override not in sys.argv:
            name, _, value = override.partition("=")
            parameters[name] = value
    return parameters


def _of_optuna() -> dict[str, Any] | None:
    """The parameters of the nearest variable that holds a trial. This also serves for `study.ask()`."""
    module = sys.modules.get("optuna.trial")
    if module is None:
        return None
    for frame in stack():
        trials = [value for value in variables(frame).values() if is_a(value, module.BaseTrial)]
        if not trials:
            continue
        # A `FrozenTrial`, such as `study.best_trial`, counts only if no trial is running.
        running = [trial for trial in trials if not isinstance(trial, module.FrozenTrial)]
        trial = running[-1] if running else trials[-1]
        return dict(trial.params)
    return None


def _of_wandb() -> dict[str, Any] | None:
    """A W&B agent either starts a command with the parameters in its arguments, or calls a function."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return None
    is_called_by_agent = any(package_name(frame.f_globals) == "wandb" for frame in stack())
    if sys.argv[1:] and not is_called_by_agent:
        return {"arguments": sys.argv[1:]}
    run_id = os.environ.get(WANDB_RUN)
    if not run_id:
        return {}
    return {WANDB_RUN: run_id}


def _of_any_objective() -> dict[str, Any] | None:
    """The arguments of the function that one of the other sweepers has called."""
    for objective, caller in itertools.pairwise(stack()):
        if package_name(caller.f_globals) in _OTHER_SWEEPERS:
            values = variables(objective)
            return {name: values.get(name) for name in argument_names(objective)}
    return None
