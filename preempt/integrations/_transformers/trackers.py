"""Gives the Trainer's callbacks for W&B and MLflow the one run that all attempts log to."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

from preempt._base.patches import nothing, replaced, wrapped
from preempt.guard import Guard


def follow(trainer: Any, guard: Guard, undo: contextlib.ExitStack) -> None:
    """On rank 0, once the guard has resumed. The callbacks start their runs as training begins."""
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, WandbCallback):
            wandb, ours = map(importlib.import_module, ("wandb", "preempt.integrations.wandb"))
            undo.enter_context(wrapped(wandb, "init", functools.partial(ours.start, guard)))
            if wandb.run is not None:
                ours.follow(guard, wandb.run)
        elif isinstance(callback, MLflowCallback):
            _follow_mlflow(guard, undo)


def _follow_mlflow(guard: Guard, undo: contextlib.ExitStack) -> None:
    mlflow, ours = map(importlib.import_module, ("mlflow", "preempt.integrations.mlflow"))
    active = mlflow.active_run()
    if active is not None:
        ours.follow(guard, mlflow.MlflowClient(), active.info.run_id)
        return
    earlier_id, is_reachable = ours.find_run(guard, mlflow.MlflowClient())
    start = functools.partial(ours.start, guard, earlier_id, is_reachable)
    undo.enter_context(wrapped(mlflow, "start_run", start))
    if not is_reachable:  # The callback takes the name from the environment, where `start_run` finds it too.
        undo.enter_context(replaced(mlflow, "set_experiment", nothing))
