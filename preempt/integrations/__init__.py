"""Support for frameworks, launchers and experiment trackers.

There is one public module for each: `lightning`, `transformers`, `submitit`, `wandb` and `mlflow`. Hydra
needs no import, because it finds our config group in `hydra_plugins`. A module is imported when it is first
used, so only then does its framework have to be installed.

Lightning and the Hugging Face `Trainer` run the training loop themselves. Read their files in this order:

- `_trainers` has the two base classes, and explains how to support another framework.
- `lightning` and `transformers` have the callbacks. The packages `_lightning` and `_transformers` have the
  adapters behind them.
- `_backups`, `_log_files` and `_output_notes` look after the files that a trainer writes outside our
  checkpoints: its best model, its logs and its predictions. `_notes` stores what the first two must remember.

Launchers submit jobs, and set signal handlers of their own:

- `_modes` decides whether we, Lightning or submitit get Slurm's signals.
- `submitit` has `attach`, and the package `_submitit` does its work.
- `_hydra` has what the config group does, and `_hydra_launcher` attaches Hydra's submitit launcher.

`wandb` and `mlflow` make all attempts log to one run of the tracker. They share `_trackers` and
`_tracker_rows`, and `_mlflow_sender` talks to MLflow's server.
"""

from __future__ import annotations

import importlib

__all__ = ["lightning", "mlflow", "submitit", "transformers", "wandb"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
