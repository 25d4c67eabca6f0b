"""Gives the Trainer's callbacks for W&B and MLflow the one run that all attempts log to."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

from preempt._patches import wrapped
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
            mlflow, ours = map(importlib.import_module, ("mlflow", "preempt.integrations.mlflow"))
            if (active := mlflow.active_run()) is not None:
                ours.follow(guard, mlflow.MlflowClient(), active.info.run_id)
            elif ours.earlier_run(guard, mlflow.MlflowClient()) is None:
                trainer.remove_callback(callback)
            else:
                undo.enter_context(wrapped(mlflow, "start_run", functools.partial(ours.start, guard)))
