"""Loggers that go on in the folder of the attempt before, and what else writes there."""

from __future__ import annotations

import contextlib
import csv
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]

from preempt.integrations._lightning import private
from preempt.integrations._patches import replaced


def flush(trainer: Any) -> None:
    root = private.package(trainer)
    for logger in trainer.loggers:
        logger.save()
        if trainer.is_global_zero and isinstance(logger, root.loggers.TensorBoardLogger):
            logger.experiment.flush()


def versions(trainer: Any) -> dict[str, Any]:
    if not trainer.is_global_zero:  # Another rank would count the folders, rank 0's new one included.
        return {}
    return {key: logger.version for key, logger in _with_folders(trainer).items()}


def reopen(trainer: Any, saved: dict[str, Any]) -> None:
    """Collective: give each logger the version that it had on rank 0."""
    saved = trainer.strategy.broadcast(saved)
    for key, logger in _with_folders(trainer).items():
        if key in saved:
            unused = private.chosen_folder(logger) if trainer.is_global_zero else None
            private.set_version(logger, saved[key])
            if unused is not None:
                _move_checkpoint_callbacks(trainer, os.path.realpath(unused), logger.log_dir)
            if trainer.is_global_zero and isinstance(logger, private.package(trainer).loggers.CSVLogger):
                _append(trainer, logger)


@contextlib.contextmanager
def saving_config_again(trainer: Any) -> Iterator[None]:
    """`LightningCLI` would refuse to start over the config.yaml that this run's last attempt wrote."""
    cli = sys.modules.get(f"{private.package(trainer).__name__}.cli")
    with contextlib.ExitStack() as undo:
        for callback in trainer.callbacks:
            if cli is not None and isinstance(callback, cli.SaveConfigCallback):
                undo.enter_context(replaced(callback, "overwrite", True))
        yield


def _move_checkpoint_callbacks(trainer: Any, old: str, new: str) -> None:
    """The script may have built a `dirpath` from `logger.log_dir`. Lightning sends rank 0's to the others."""
    for callback in trainer.checkpoint_callbacks:
        if (path := getattr(callback, "dirpath", None)) and Path(path).is_relative_to(old):
            callback.dirpath = os.path.realpath(new / Path(path).relative_to(old))


def _with_folders(trainer: Any) -> dict[str, Any]:
    return {
        f"{index} {type(logger).__name__}": logger
        for index, logger in enumerate(trainer.loggers)
        if private.has_version_folder(logger)
    }


def _append(trainer: Any, logger: Any) -> None:
    with private.keeping_csv_files(trainer):
        writer = logger.experiment
    files, path = url_to_fs(writer.metrics_file_path)
    if files.isfile(path):
        with files.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
