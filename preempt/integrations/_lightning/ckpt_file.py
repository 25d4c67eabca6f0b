"""Writes and reads `lightning.ckpt`, the ordinary Lightning checkpoint inside each of our checkpoint folders.

The file is a pickle, and loading a pickle can run code. So a file that other users can write to is loaded
with `weights_only=True`, or else refused.
"""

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
from preempt._checkpoint.disk import trust
from preempt._checkpoint.formats import lightning_file
from preempt._script.state.checksums import size_of
from preempt.errors import CheckpointError
from preempt.integrations._lightning import private

NAME = lightning_file.NAME
_FEWEST_SPLIT_BYTES = 16 << 20
"""Fewer frozen bytes are quickly written, and not worth a file that `load_from_checkpoint` cannot read."""


def write(trainer: Any, folder: Path, *, split_frozen: bool) -> None:
    """Collective: write the file into `folder`, with our faster writer if Lightning would use `torch.save`.

    With `split_frozen`, large frozen weights go into files of their own, which later checkpoints can share.
    """
    if not _saves_with_torch_save(trainer):
        write_through_trainer(trainer, folder)
        return
    checkpoint = private.get(trainer, "dump")(False)  # The argument is `weights_only`.
    if not trainer.is_global_zero:
        return
    frozen = [weight for weight in trainer.lightning_module.parameters() if not weight.requires_grad]
    is_split = split_frozen and sum(map(size_of, frozen)) >= _FEWEST_SPLIT_BYTES
    lightning_file.write(checkpoint, folder, set_apart=frozen if is_split else ())


def _saves_with_torch_save(trainer: Any) -> bool:
    """Return whether the plug-in, the strategy and the trainer all save in Lightning's default way."""
    lightning = private.package(trainer)
    return (
        type(_synchronous_io(trainer)) is lightning.plugins.TorchCheckpointIO
        and type(trainer.strategy).save_checkpoint is lightning.strategies.Strategy.save_checkpoint
        and type(trainer).save_checkpoint is lightning.Trainer.save_checkpoint
    )


def write_through_trainer(trainer: Any, folder: Path) -> None:
    """Collective: write the file into `folder` with `trainer.save_checkpoint`, and wait until it is there."""
    strategy = trainer.strategy
    errors = []

    def save_and_keep_error(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except Exception as error:  # The other ranks would wait for this one in the barrier that follows.
            errors.append(error)

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, strategy, "checkpoint_io", strategy.checkpoint_io)
        strategy.checkpoint_io = _synchronous_io(trainer)
        undo.enter_context(wrapped(strategy, "save_checkpoint", save_and_keep_error))
        trainer.save_checkpoint(folder / NAME, weights_only=False)
    if errors:
        raise errors[0]
    if trainer.is_global_zero:
        trust.protect(folder / NAME)  # It may become an HPC checkpoint, which is in no folder of ours.


def _synchronous_io(trainer: Any) -> Any:
    """Return the `CheckpointIO` without an asynchronous wrapper, which would write after the commit."""
    checkpoint_io = trainer.strategy.checkpoint_io
    if isinstance(checkpoint_io, private.package(trainer).plugins.AsyncCheckpointIO):
        return checkpoint_io.checkpoint_io
    return checkpoint_io


def is_trusted(path: Path) -> bool:
    """Return whether a file or folder is safe to unpickle, because no other user can write to it."""
    return trust.objection(path) is None


def options_for_loading(trainer: Any, load: Callable[..., Any], folder: Path) -> dict[str, Any]:
    """Return the arguments that keep `load` from running code out of a checkpoint that is not trusted.

    There are none if the checkpoint is trusted. If it is not, and Lightning cannot restrict its load, this
    raises an error.
    """
    if is_trusted(folder):
        return {}
    lightning = private.package(trainer)
    # FSDP, DeepSpeed and ModelParallel unpickle some of their files whatever `weights_only` says.
    can_restrict = (
        "weights_only" in inspect.signature(load).parameters
        and type(_synchronous_io(trainer)) is lightning.plugins.TorchCheckpointIO
        and type(trainer.strategy).load_checkpoint is lightning.strategies.Strategy.load_checkpoint
    )
    if not can_restrict:
        trust.require(folder, "Lightning's checkpoint")
    return {"weights_only": True}


def require_trust(folder: Path) -> None:
    """Call this after a restricted load has failed. It raises, unless an unrestricted load is safe."""
    trust.require(folder, "the Python objects in Lightning's checkpoint")


def read(trainer: Any, load: Callable[..., None], folder: Path, **options: Any) -> dict[str, Any]:
    """Have Lightning read the file with `load`, and return a copy that its hooks cannot change.

    The copy shares its tensors with the original, so it takes little memory.
    """
    path = folder / NAME
    try:
        load(str(path), **options | options_for_loading(trainer, load, folder))
    except pickle.UnpicklingError as error:
        # Hydra's configs in `hparams` are enough to end up here, and a requeued job has nobody to ask.
        require_trust(folder)
        takes_weights_only = "weights_only" in inspect.signature(load).parameters
        if not takes_weights_only or options.get("weights_only"):
            raise CheckpointError(
                f"{path} holds Python objects besides tensors, and loading those can run code. If you "
                "trust it, call trainer.fit(..., weights_only=False)."
            ) from error
        if trainer.is_global_zero:
            log.warning("%s is yours and holds Python objects, so it is loaded with weights_only=False", path)
        load(str(path), weights_only=False)
    checkpoint: dict[str, Any] = private.get(trainer, "what was read")
    lightning_file.complete_now(checkpoint, folder)
    memo: dict[int, Any] = {}  # `deepcopy` takes whatever is in its memo for copied already.
    apply_to_collection(checkpoint, torch.Tensor, lambda tensor: memo.setdefault(id(tensor), tensor))
    return copy.deepcopy(checkpoint, memo)
