"""Makes `WandbLogger` and `MLFlowLogger` log all attempts to one run of their tracker.

The modules `wandb` and `mlflow` of this package do the work. We import them only for a trainer that has such
a logger, since they need their trackers to be installed.
"""

from __future__ import annotations

import copy
import functools
import importlib
import os
import uuid
from pathlib import Path
from typing import Any

from preempt._base.patches import wrapped
from preempt.guard import Guard
from preempt.integrations._lightning import private
from preempt.integrations._trackers import stored_id


def suggest_run_ids(trainer: Any, folder: Path) -> None:
    """Give the loggers the ids that the run in `folder` has in their trackers, if it has any.

    This happens as the trainer is made, since a script may use a logger before `fit`, which starts its run.
    """
    for tracker, class_name in (("wandb", "WandbLogger"), ("mlflow", "MLFlowLogger")):
        logger = _first_logger(trainer, class_name)
        if logger is None:
            continue
        run_id = stored_id(folder, tracker)
        user_has_chosen = os.environ.get(f"{tracker.upper()}_RUN_ID")
        if run_id and not user_has_chosen:
            private.suggest_run_id(logger, run_id)


def follow(trainer: Any, guard: Guard) -> None:
    """Start or resume the loggers' runs, and tie them to the guard. Rank 0 calls this after the resume."""
    wandb_logger = _first_logger(trainer, "WandbLogger")
    if wandb_logger is not None:
        _follow_wandb(wandb_logger, guard)
    mlflow_logger = _first_logger(trainer, "MLFlowLogger")
    if mlflow_logger is not None:
        _follow_mlflow(mlflow_logger, guard)


def _first_logger(trainer: Any, class_name: str) -> Any:
    """Return the trainer's first logger of a class, or None. A run has only one id in each tracker."""
    logger_class = getattr(private.package(trainer).loggers, class_name)
    for logger in trainer.loggers:
        if isinstance(logger, logger_class):
            return logger
    return None


def _follow_wandb(logger: Any, guard: Guard) -> None:
    wandb = importlib.import_module("wandb")
    ours = importlib.import_module("preempt.integrations.wandb")
    with wrapped(wandb, "init", functools.partial(ours.start, guard)):
        run = logger.experiment  # This calls `wandb.init`, unless the logger has a run already.
    ours.follow(guard, run)  # The script may have started the run before the guard.


def _follow_mlflow(logger: Any, guard: Guard) -> None:
    """Start or resume the logger's run. Training goes on even if the server cannot be reached."""
    ours = importlib.import_module("preempt.integrations.mlflow")
    client = private.mlflow_client(logger)
    if client is None:
        return
    earlier_id, is_reachable = ours.find_run(guard, client)
    if earlier_id is not None:
        private.suggest_run_id(logger, earlier_id)
    if is_reachable:
        ours.follow(guard, client, logger.run_id)
    elif private.mlflow_run_id(logger) is not None:
        ours.follow(guard, client, private.mlflow_run_id(logger))
    else:
        # The logger gets a temporary id. A copy of the logger makes the real run once the server is back.
        logger_copy = copy.copy(logger)
        temporary_id = uuid.uuid4().hex
        private.suggest_run_id(logger, temporary_id)
        ours.follow(guard, client, temporary_id, lambda: logger_copy.run_id)
