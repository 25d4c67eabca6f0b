"""Makes the Trainer's callbacks for W&B and MLflow log all attempts to one run of their tracker.

Those callbacks start their runs as training begins. We wrap the function with which they do that. The modules
`wandb` and `mlflow` of this package do the rest. We import them only for a trainer that has such a callback.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

from preempt._base.patches import nothing, replaced, wrapped
from preempt.guard import Guard


def follow(trainer: Any, guard: Guard, patches: contextlib.ExitStack) -> None:
    """Tie the trackers' runs to the guard. Rank 0 calls this after the resume, before training begins."""
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, WandbCallback):
            _follow_wandb(guard, patches)
        elif isinstance(callback, MLflowCallback):
            _follow_mlflow(guard, patches)


def _follow_wandb(guard: Guard, patches: contextlib.ExitStack) -> None:
    wandb = importlib.import_module("wandb")
    ours = importlib.import_module("preempt.integrations.wandb")
    patches.enter_context(wrapped(wandb, "init", functools.partial(ours.start, guard)))
    if wandb.run is not None:  # The script has started a run by itself.
        ours.follow(guard, wandb.run)


def _follow_mlflow(guard: Guard, patches: contextlib.ExitStack) -> None:
    """Have the callback start or resume our run. Training goes on even if the server cannot be reached."""
    mlflow = importlib.import_module("mlflow")
    ours = importlib.import_module("preempt.integrations.mlflow")
    active_run = mlflow.active_run()
    if active_run is not None:  # The script has started a run by itself.
        ours.follow(guard, mlflow.MlflowClient(), active_run.info.run_id)
        return
    earlier_id, is_reachable = ours.find_run(guard, mlflow.MlflowClient())
    start = functools.partial(ours.start, guard, earlier_id, is_reachable)
    patches.enter_context(wrapped(mlflow, "start_run", start))
    if not is_reachable:
        # This would call the server. The experiment's name is in the environment, where `start_run` finds it.
        patches.enter_context(replaced(mlflow, "set_experiment", nothing))
