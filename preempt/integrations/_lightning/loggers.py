"""Makes `CSVLogger` and `TensorBoardLogger` go on in the folder of the earlier attempt.

Left alone, each attempt would pick a new `version_N` folder. So we save each logger's version, and give it
back before the logger makes its folder. `LogFiles` then drops the rows of the steps that were lost.
"""

from __future__ import annotations

import contextlib
import csv
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]

from preempt._base.patches import replaced
from preempt._training.attempt import Attempt
from preempt.integrations._lightning import private
from preempt.integrations._log_files import NOTE, LogFiles
from preempt.integrations._notes import read_note


class FitLogs(contextlib.ExitStack):
    """The loggers of one fit. Every rank has one of these, but only rank 0 touches files."""

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any], *, is_resumed: bool) -> None:
        """Collective: give each logger its old version. Call this before any logger has made its folder.

        `saved` is this rank's part of our checkpoint.
        """
        super().__init__()
        self._trainer = trainer
        self._attempt = attempt
        self._saved_snapshot = saved.get("logs")
        self._files: LogFiles | None = None
        if is_resumed:
            _restore_versions(trainer, saved)
        elif attempt.run.requeues and attempt.config.mode == "managed":  # It was killed before any save.
            _restore_versions(trainer, read_note(attempt.dir / NOTE))
        if not trainer.is_global_zero:
            return
        if is_resumed:
            for logger in self._loggers_of_class("CSVLogger").values():
                with private.keeping_csv_files(trainer):
                    _restore_columns(logger.experiment)
        # Asking for `log_dir` would make a logger pick its version earlier than it does without us.
        folders = map(private.chosen_folder, self._loggers_of_class("TensorBoardLogger").values())
        self._files = LogFiles(attempt, [folder for folder in folders if folder])

    def begin(self, *, is_restored: bool, final: bool = False) -> None:
        """Drop the rows of lost steps. Call this at the place from which training goes on.

        `is_restored` says that this is the place of our checkpoint, and `final` that it is a final one.
        """
        if self._files is None:
            return
        flush(self._trainer)
        tensorboards = self._loggers_of_class("TensorBoardLogger").values()
        csv_writers = {key: logger.experiment for key, logger in self._loggers_of_class("CSVLogger").items()}
        csv_paths = {key: writer.metrics_file_path for key, writer in csv_writers.items()}
        self._files.watch([logger.log_dir for logger in tensorboards], csv_paths)
        if self._attempt.run.attempt > 0:
            for logger in tensorboards:
                logger.experiment.close()  # It opens a new file when it is used again.
        snapshot = self._saved_snapshot if is_restored else None
        self._files.begin(self._trainer.global_step, snapshot, final=final, **_versions(self._trainer))
        for writer in csv_writers.values():
            _restore_columns(writer)
        self.push(self._end)

    def capture(self) -> dict[str, Any]:
        """Return the loggers' versions and a snapshot of their files. The keys are stored."""
        if self._files is None:
            # On another rank, a logger finds its version by counting the folders, rank 0's new one included.
            return {}
        return {**_versions(self._trainer), "logs": self._files.snapshot()}

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None and self._files is not None:
            self._files.finish()

    def _loggers_of_class(self, name: str) -> dict[str, Any]:
        """Return the loggers of the Lightning class with this name, by their stored keys."""
        logger_class = getattr(private.package(self._trainer).loggers, name)
        loggers = _versioned_loggers(self._trainer)
        return {key: logger for key, logger in loggers.items() if isinstance(logger, logger_class)}


def flush(trainer: Any) -> None:
    """Have all loggers write out what they hold in memory."""
    tensorboard_class = private.package(trainer).loggers.TensorBoardLogger
    for logger in trainer.loggers:
        logger.save()
        if trainer.is_global_zero and isinstance(logger, tensorboard_class):
            logger.experiment.flush()


@contextlib.contextmanager
def allowing_config_overwrite(trainer: Any) -> Iterator[None]:
    """Keep `LightningCLI` from refusing to start over the config.yaml that this run's last attempt wrote."""
    cli = sys.modules.get(f"{private.package(trainer).__name__}.cli")
    with contextlib.ExitStack() as patches:
        for callback in trainer.callbacks:
            if cli is not None and isinstance(callback, cli.SaveConfigCallback):
                patches.enter_context(replaced(callback, "overwrite", True))
        yield


def _versioned_loggers(trainer: Any) -> dict[str, Any]:
    """Return the loggers that write into a `version_N` folder, by stored keys."""
    return {
        f"{index} {type(logger).__name__}": logger
        for index, logger in enumerate(trainer.loggers)
        if private.has_version_folder(logger)
    }


def _versions(trainer: Any) -> dict[str, Any]:
    """Return each logger's version, and the folder that holds its versions."""
    loggers = _versioned_loggers(trainer)
    return {
        "loggers": {key: logger.version for key, logger in loggers.items()},
        "logger_roots": {key: _root_dir(logger) for key, logger in loggers.items()},
    }


def _restore_versions(trainer: Any, saved: dict[str, Any]) -> None:
    """Collective: give the loggers on all ranks the versions that `_versions` has returned on rank 0."""
    versions = dict(saved.get("loggers", {}))
    for key, logger in _versioned_loggers(trainer).items():
        # In another `save_dir` that version may be another run's, unless the whole folder has been moved.
        old_root = saved.get("logger_roots", {}).get(key)
        if old_root not in (None, _root_dir(logger)) and os.path.isdir(old_root):
            versions.pop(key, None)
    versions = trainer.strategy.broadcast(versions)
    for key, logger in _versioned_loggers(trainer).items():
        if key not in versions:
            continue
        abandoned_folder = private.chosen_folder(logger) if trainer.is_global_zero else None
        private.set_version(logger, versions[key])
        if abandoned_folder is not None:
            _move_dirpaths(trainer, os.path.realpath(abandoned_folder), logger.log_dir)


def _root_dir(logger: Any) -> str | None:
    root = getattr(logger, "root_dir", None)
    return None if root is None else os.path.realpath(root)


def _move_dirpaths(trainer: Any, old: str, new: str) -> None:
    """Move each `dirpath` that the script has built from a logger's `log_dir` to that logger's new folder.

    Only rank 0 needs to, because Lightning broadcasts its `dirpath` to the other ranks.
    """
    for callback in trainer.checkpoint_callbacks:
        dirpath = getattr(callback, "dirpath", None)
        if dirpath and Path(dirpath).is_relative_to(old):
            callback.dirpath = os.path.realpath(new / Path(dirpath).relative_to(old))


def _restore_columns(writer: Any) -> None:
    """Tell a CSV writer which columns its file has, so that the rows that it appends fit the header."""
    file_system, path = url_to_fs(writer.metrics_file_path)
    writer.metrics_keys = []
    if file_system.isfile(path):
        with file_system.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
