"""The ordinary Lightning checkpoint inside each of our checkpoint folders."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from preempt._base.log import log
from preempt._base.patches import wrapped
from preempt._checkpoint import lightning_file, trust
from preempt._script.fingerprints import size_of
from preempt.errors import CheckpointError
from preempt.integrations._lightning import private

NAME = lightning_file.NAME
_FEWEST_SPLIT_BYTES = 16 << 20
"""Less is quickly written, and not worth a file that `load_from_checkpoint` cannot read."""


def write(trainer: Any, folder: Path, *, split_frozen: bool) -> None:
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
        frozen = [each for each in trainer.lightning_module.parameters() if not each.requires_grad]
        is_split = split_frozen and sum(map(size_of, frozen)) >= _FEWEST_SPLIT_BYTES
        lightning_file.write(checkpoint, folder, set_apart=frozen if is_split else ())


def write_through_trainer(trainer: Any, folder: Path) -> None:
    """Collective."""
    strategy, errors = trainer.strategy, []

    def put_off_errors(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            save(*args, **kwargs)
        except Exception as error:  # The other ranks would wait for this one in the barrier that follows.
            errors.append(error)

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, strategy, "checkpoint_io", strategy.checkpoint_io)
        strategy.checkpoint_io = _synchronous_io(trainer)
        undo.enter_context(wrapped(strategy, "save_checkpoint", put_off_errors))
        trainer.save_checkpoint(folder / NAME, weights_only=False)
    if errors:
        raise errors[0]
    if trainer.is_global_zero:
        trust.protect(folder / NAME)  # It may become an HPC checkpoint, which is in no folder of ours.


def _synchronous_io(trainer: Any) -> Any:
    """An asynchronous one would still be writing after the commit."""
    io = trainer.strategy.checkpoint_io
    return io.checkpoint_io if isinstance(io, private.package(trainer).plugins.AsyncCheckpointIO) else io


def is_trusted(path: Path) -> bool:
    return trust.objection(path) is None


def options_for_loading(trainer: Any, stock: Callable[..., Any], folder: Path) -> dict[str, Any]:
    """Arguments that keep `stock` from running code out of a checkpoint that other users can write to.

    There are none if the checkpoint is trusted. This raises if Lightning cannot restrict its load.
    """
    if is_trusted(folder):
        return {}
    root = private.package(trainer)
    # FSDP, DeepSpeed and ModelParallel unpickle some of their files whatever `weights_only` says.
    can_restrict = (
        "weights_only" in inspect.signature(stock).parameters
        and type(_synchronous_io(trainer)) is root.plugins.TorchCheckpointIO
        and type(trainer.strategy).load_checkpoint is root.strategies.Strategy.load_checkpoint
    )
    if not can_restrict:
        trust.require(folder, "Lightning's checkpoint")
    return {"weights_only": True}


def refuse_objects(folder: Path) -> None:
    """A restricted load has failed. Raise, unless the checkpoint may be loaded without restrictions."""
    trust.require(folder, "the Python objects in Lightning's checkpoint")


def read(trainer: Any, stock: Callable[..., None], folder: Path, **options: Any) -> dict[str, Any]:
    """Have Lightning read the file, and return a copy that its hooks cannot change. Tensors are shared."""
    path = folder / NAME
    try:
        stock(str(path), **options | options_for_loading(trainer, stock, folder))
    except pickle.UnpicklingError as error:
        # Hydra's configs in `hparams` are enough to end up here, and a requeued job has nobody to ask.
        refuse_objects(folder)
        may_retry = "weights_only" in inspect.signature(stock).parameters
        if not may_retry or options.get("weights_only"):
            raise CheckpointError(
                f"{path} holds Python objects besides tensors, and loading those can run code. If you "
                "trust it, call trainer.fit(..., weights_only=False)."
            ) from error
        if trainer.is_global_zero:
            log.warning("%s is yours and holds Python objects, so it is loaded with weights_only=False", path)
        stock(str(path), weights_only=False)
    checkpoint: dict[str, Any] = private.get(trainer, "what was read")
    lightning_file.complete_now(checkpoint, folder)
    shared: dict[int, Any] = {}
    apply_to_collection(checkpoint, torch.Tensor, lambda tensor: shared.setdefault(id(tensor), tensor))
    return copy.deepcopy(checkpoint, shared)
