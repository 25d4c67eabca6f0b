"""Gives `WandbLogger` and `MLFlowLogger` the one run that all attempts log to."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

from preempt._patches import wrapped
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
            ours.follow(guard, logger.experiment)
    for logger in _loggers(trainer, "MLFlowLogger"):
        ours = importlib.import_module("preempt.integrations.mlflow")
        if (client := private.mlflow_client(logger)) is None:
            continue
        if (earlier := ours.earlier_run(guard, client)) is None:
            trainer.loggers = [each for each in trainer.loggers if each is not logger] or [
                private.no_logger(trainer)
            ]
            continue
        if earlier:
            private.suggest_run_id(logger, earlier)
        ours.follow(guard, client, logger.run_id)
