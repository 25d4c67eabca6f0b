"""The handlers for a DeepSpeed engine and its optimizer, and the wait for DeepSpeed's background writer.

An engine's `state_dict` lacks the master weights and the optimizer's state, and under ZeRO-3 it lacks the
weights too. So we let the engine write its own files into the checkpoint, with `save_checkpoint`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from preempt._base import private_names, storage_errors
from preempt._base.patches import wrapped
from preempt._checkpoint.tracking.handlers import Module, Stateful
from preempt.errors import CheckpointError

_BUFFERS = ".buffers"  # A stored key. No key of a plain module begins with a dot.
_WAIT_FOR_WRITER = "_commit_decoupled_checkpoint"  # A private method of the engine.


class DeepSpeedEngine(Module):
    """The handler for a DeepSpeed engine.

    A checkpoint that has none of DeepSpeed's files holds the state of a plain module, which we also load.
    """

    shows_what_it_loaded = False
    needs_process_group = True
    loads_pickles = True

    def __init__(self, name: str, obj: Any, given: Collection[Any]) -> None:
        """`given` has all objects that were given to `resume()`."""
        super().__init__(name, obj)
        optimizer_is_given = any(each is obj.optimizer for each in given)
        self._has_untracked_optimizer = obj.optimizer is not None and not optimizer_is_given
        self._loaded_buffers: dict[str, torch.Tensor] = {}  # They wait here between `load` and `read_files`.

    @property
    def _tag(self) -> str:
        """The name of the engine's folder in a checkpoint."""
        return f"deepspeed-{self.name}"

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj, self.obj.basic_optimizer]

    def peek(self) -> Any:
        return {}

    def get(self) -> Any:
        """Return this rank's buffers. Below ZeRO-3, DeepSpeed's own files have only those of rank 0."""
        if self.obj.world_size > 1:
            return {_BUFFERS: dict(self.obj.named_buffers())}
        return {}

    def write_files(self, folder: Path) -> None:
        self.obj.save_checkpoint(str(folder), tag=self._tag, save_latest=False)

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """Do nothing, since DeepSpeed checks its files as it loads them."""

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self._loaded_buffers = saved.get(_BUFFERS, {})
        is_state_of_a_plain_module = bool(saved) and _BUFFERS not in saved
        if is_state_of_a_plain_module:
            super().load(saved, notes)

    def read_files(self, folder: Path) -> None:
        if storage_errors.exists(folder / self._tag):
            self._load_checkpoint(folder)
            return
        # The script may have saved the engine in a hook of its own. It then also loads those files.
        if self._has_untracked_optimizer and not any(folder.rglob("*model_states.pt")):
            raise CheckpointError(
                "it was saved as a plain module, without DeepSpeed's master weights and optimizer. "
                "Start a new run, whose checkpoints will hold them."
            )

    def _load_checkpoint(self, folder: Path) -> None:
        """Let the engine load its files, and then put this rank's own buffers in the place of rank 0's."""
        loaded_path = self.obj.load_checkpoint(str(folder), tag=self._tag)[0]
        if loaded_path is None:
            raise CheckpointError(f"DeepSpeed found no checkpoint for this rank in {folder / self._tag}")
        own_buffers = self._loaded_buffers
        self._loaded_buffers = {}
        for key, buffer in self.obj.named_buffers():
            if key in own_buffers:
                buffer.detach().copy_(own_buffers[key])


class DeepSpeedOptimizer(Stateful):
    """The handler for DeepSpeed's wrapper of an optimizer, if its engine is tracked too and so saves it."""

    def get(self) -> Any:
        return {}

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        if saved:  # The checkpoint has a state only if the engine did not save this optimizer.
            super().load(saved, notes)


def waiting_for_deepspeed() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which an engine's `save_checkpoint` returns only when its files are complete.

    With `"decoupled": true`, `save_checkpoint` only hands the state to another process, and the engine waits
    for that process in its next `step()`. We would then commit a folder that is still being written.

    We wrap the method in the engine's class, because the caller may also be Lightning, the Trainer,
    Accelerate or a hook of the script.
    """
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if engine_class is None:
        return contextlib.nullcontext()
    return wrapped(engine_class, "save_checkpoint", _save_and_wait)


def _save_and_wait(save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the place of the engine's `save_checkpoint`, which is passed as `save`."""
    if not _has_decoupled_writer(engine):
        return save(engine, *args, **kwargs)
    if private_names.missing(engine, [_WAIT_FOR_WRITER]):
        raise CheckpointError(
            "this version of DeepSpeed does not let us wait for its decoupled writer, so the checkpoint "
            'would be incomplete. Set "decoupled": false in its configuration.'
        )
    wait_for_writer = getattr(engine, _WAIT_FOR_WRITER)
    wait_for_writer()  # The writer takes one save at a time, and the script may have begun one of its own.
    result = save(engine, *args, **kwargs)
    wait_for_writer()
    return result


def _has_decoupled_writer(engine: Any) -> bool:
    if private_names.missing(engine, ["checkpoint_engine.is_decoupled"]):
        return False
    return bool(engine.checkpoint_engine.is_decoupled())
