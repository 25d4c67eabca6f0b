"""Loggers that go on in the folder of the attempt before."""

from __future__ import annotations

import csv
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]

from preempt.integrations._lightning import private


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
            private.set_version(logger, saved[key])
            if trainer.is_global_zero and isinstance(logger, private.package(trainer).loggers.CSVLogger):
                _append(trainer, logger)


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
