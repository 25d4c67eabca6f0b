"""Gives `WandbLogger` and `MLFlowLogger` the one run that all attempts log to."""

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


def _loggers(trainer: Any, name: str) -> list[Any]:
    kind = getattr(private.package(trainer).loggers, name)
    return [each for each in trainer.loggers if isinstance(each, kind)][:1]


def before_fit(trainer: Any, folder: Path) -> None:
    """As the trainer is made: a script may use its loggers before `fit`, which starts their runs."""
    for tracker, name in (("wandb", "WandbLogger"), ("mlflow", "MLFlowLogger")):
        for logger in _loggers(trainer, name):
            if (run_id := stored_id(folder, tracker)) and not os.environ.get(f"{tracker.upper()}_RUN_ID"):
                private.suggest_run_id(logger, run_id)


def follow(trainer: Any, guard: Guard) -> None:
    """On rank 0, once the guard has resumed."""
    for logger in _loggers(trainer, "WandbLogger"):
        wandb, ours = map(importlib.import_module, ("wandb", "preempt.integrations.wandb"))
        with wrapped(wandb, "init", functools.partial(ours.start, guard)):
            run = logger.experiment
        ours.follow(guard, run)  # The script may have started it before the guard.
    for logger in _loggers(trainer, "MLFlowLogger"):
        _follow_mlflow(logger, guard)


def _follow_mlflow(logger: Any, guard: Guard) -> None:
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
        # The logger gets a temporary id. A copy of it makes the real run once the server is back.
        twin, temporary_id = copy.copy(logger), uuid.uuid4().hex
        private.suggest_run_id(logger, temporary_id)
        ours.follow(guard, client, temporary_id, lambda: twin.run_id)
