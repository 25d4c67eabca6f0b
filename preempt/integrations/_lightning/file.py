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
    """Collective."""
    root, strategy = private.package(trainer), trainer.strategy
    io = strategy.checkpoint_io
    if isinstance(io, root.plugins.AsyncCheckpointIO):  # It would still be writing after the commit.
        io = io.checkpoint_io
    stock = (
        type(io) is root.plugins.TorchCheckpointIO
        and type(strategy).save_checkpoint is root.strategies.Strategy.save_checkpoint
        and type(trainer).save_checkpoint is root.Trainer.save_checkpoint
    )
    if stock:
        checkpoint = private.get(trainer, "dump")(False)
        if trainer.is_global_zero:
            write_file(checkpoint, folder / NAME)
        return
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, strategy, "checkpoint_io", strategy.checkpoint_io)
        strategy.checkpoint_io = io
        trainer.save_checkpoint(folder / NAME, weights_only=False)


def read(trainer: Any, stock: Callable[..., None], folder: Path, **options: Any) -> dict[str, Any]:
    """Have Lightning read the file, and return a copy that its hooks cannot change. Tensors are shared."""
    path = folder / NAME
    try:
        stock(str(path), **options)
    except pickle.UnpicklingError as error:
        # Hydra's configs in `hparams` are enough to end up here, and a requeued job has nobody to ask.
        may_retry = "weights_only" in inspect.signature(stock).parameters
        status = path.stat()
        ours = status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH
        if not may_retry or options.get("weights_only") or not ours:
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
