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

from preempt._base.patches import replaced
from preempt._training.attempt import Attempt
from preempt.integrations._lightning import private
from preempt.integrations._log_files import NOTE, LogFiles
from preempt.integrations._notes import read_note


class Logs(contextlib.ExitStack):
    """Every rank has one, but only rank 0 touches files. `saved` is this rank's part of the checkpoint."""

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any], *, is_resumed: bool) -> None:
        """Collective, before any logger has made its folder: give each the version that it had on rank 0."""
        super().__init__()
        self._trainer, self._attempt, self._saved = trainer, attempt, saved.get("logs")
        self._files: LogFiles | None = None
        if is_resumed:
            _reopen(trainer, saved)
        elif attempt.run.requeues and attempt.config.mode == "managed":  # It was killed before any save.
            _reopen(trainer, read_note(attempt.dir / NOTE))
        if not trainer.is_global_zero:
            return
        if is_resumed:
            for logger in self._of_kind("CSVLogger").values():
                with private.keeping_csv_files(trainer):
                    _read_columns(logger.experiment)
        # Asking for `log_dir` would make a logger pick its version earlier than it does without us.
        folders = map(private.chosen_folder, self._of_kind("TensorBoardLogger").values())
        self._files = LogFiles(attempt, filter(None, folders))

    def begin(self, *, is_restored: bool, final: bool = False) -> None:
        """Training goes on from here. If it `is_restored`, then that is the place of our checkpoint."""
        if self._files is None:
            return
        flush(self._trainer)
        boards = self._of_kind("TensorBoardLogger").values()
        tables = {key: logger.experiment for key, logger in self._of_kind("CSVLogger").items()}
        paths = {key: writer.metrics_file_path for key, writer in tables.items()}
        self._files.watch([logger.log_dir for logger in boards], paths)
        if self._attempt.run.attempt > 0:
            for logger in boards:
                logger.experiment.close()  # It opens a new file when it is used again.
        saved = self._saved if is_restored else None
        self._files.begin(self._trainer.global_step, saved, final=final, **_versions(self._trainer))
        for writer in tables.values():
            _read_columns(writer)
        self.push(self._end)

    def capture(self) -> dict[str, Any]:
        """The keys are stored. Another rank would count the folders, rank 0's new one included."""
        return {**_versions(self._trainer), "logs": self._files.snapshot()} if self._files else {}

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None and self._files is not None:
            self._files.finish()

    def _of_kind(self, name: str) -> dict[str, Any]:
        kind = getattr(private.package(self._trainer).loggers, name)
        return {key: each for key, each in _with_folders(self._trainer).items() if isinstance(each, kind)}


def flush(trainer: Any) -> None:
    root = private.package(trainer)
    for logger in trainer.loggers:
        logger.save()
        if trainer.is_global_zero and isinstance(logger, root.loggers.TensorBoardLogger):
            logger.experiment.flush()


def _versions(trainer: Any) -> dict[str, Any]:
    found = _with_folders(trainer)
    return {
        "loggers": {key: logger.version for key, logger in found.items()},
        "logger_roots": {key: _root(logger) for key, logger in found.items()},
    }


def _reopen(trainer: Any, saved: dict[str, Any]) -> None:
    """Collective."""
    versions = dict(saved.get("loggers", {}))
    for key, logger in _with_folders(trainer).items():
        # In another `save_dir` that version may be another run's, unless the whole folder has been moved.
        old_root = saved.get("logger_roots", {}).get(key)
        if old_root not in (None, _root(logger)) and os.path.isdir(old_root):
            versions.pop(key, None)
    versions = trainer.strategy.broadcast(versions)
    for key, logger in _with_folders(trainer).items():
        if key in versions:
            unused = private.chosen_folder(logger) if trainer.is_global_zero else None
            private.set_version(logger, versions[key])
            if unused is not None:
                _move_checkpoint_callbacks(trainer, os.path.realpath(unused), logger.log_dir)


def _root(logger: Any) -> str | None:
    root = getattr(logger, "root_dir", None)
    return None if root is None else os.path.realpath(root)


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


def _read_columns(writer: Any) -> None:
    files, path = url_to_fs(writer.metrics_file_path)
    writer.metrics_keys = []
    if files.isfile(path):
        with files.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
