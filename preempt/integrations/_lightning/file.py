"""The ordinary Lightning checkpoint inside each of our checkpoint folders."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import pickle
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from preempt._log import log
from preempt.checkpoint.files import write_file
from preempt.errors import CheckpointError
from preempt.integrations._lightning import private

NAME = "lightning.ckpt"


def write(trainer: Any, folder: Path) -> None:
    """Collective. Where Lightning would only call `torch.save`, our faster writer takes its place."""
    root = private.package(trainer)
    if not (
        type(_synchronous_io(trainer)) is root.plugins.TorchCheckpointIO
        and type(trainer.strategy).save_checkpoint is root.strategies.Strategy.save_checkpoint
        and type(trainer).save_checkpoint is root.Trainer.save_checkpoint
    ):
        return write_through_trainer(trainer, folder)
    checkpoint = private.get(trainer, "dump")(False)
    if trainer.is_global_zero:
        write_file(checkpoint, folder / NAME)


def write_through_trainer(trainer: Any, folder: Path) -> None:
    """Collective."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, trainer.strategy, "checkpoint_io", trainer.strategy.checkpoint_io)
        trainer.strategy.checkpoint_io = _synchronous_io(trainer)
        trainer.save_checkpoint(folder / NAME, weights_only=False)


def _synchronous_io(trainer: Any) -> Any:
    """An asynchronous one would still be writing after the commit."""
    io = trainer.strategy.checkpoint_io
    return io.checkpoint_io if isinstance(io, private.package(trainer).plugins.AsyncCheckpointIO) else io


def is_trusted(path: Path) -> bool:
    """Whether the file is this user's, and not open to everyone's writes."""
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH


def read(trainer: Any, stock: Callable[..., None], folder: Path, **options: Any) -> dict[str, Any]:
    """Have Lightning read the file, and return a copy that its hooks cannot change. Tensors are shared."""
    path = folder / NAME
    try:
        stock(str(path), **options)
    except pickle.UnpicklingError as error:
        # Hydra's configs in `hparams` are enough to end up here, and a requeued job has nobody to ask.
        may_retry = "weights_only" in inspect.signature(stock).parameters
        if not may_retry or options.get("weights_only") or not is_trusted(path):
            raise CheckpointError(
                f"{path} holds Python objects besides tensors, and loading those can run code. If you "
                "trust it, call trainer.fit(..., weights_only=False)."
            ) from error
        if trainer.is_global_zero:
            log.warning("%s is yours and holds Python objects, so it is loaded with weights_only=False", path)
        stock(str(path), weights_only=False)
    checkpoint: dict[str, Any] = private.get(trainer, "what was read")
    shared: dict[int, Any] = {}
    apply_to_collection(checkpoint, torch.Tensor, lambda tensor: shared.setdefault(id(tensor), tensor))
    return copy.deepcopy(checkpoint, shared)
