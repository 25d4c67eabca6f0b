"""The handler for an `Accelerator` of Hugging Face Accelerate, which is tracked as one object.

We call its `save_state` and `load_state` on a subfolder of the checkpoint, so that folder has Accelerate's
usual files. Those are not enough for an exact resume. They have only rank 0's buffers, loaders and registered
objects, and no gradients. We save each rank's buffers, loaders and gradients as the handler's state, and its
registered objects in a file beside Accelerate's.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from preempt._base import storage_errors
from preempt._base.log import log
from preempt._base.patches import replaced
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.digests import digest
from preempt._checkpoint.save.redirect import redirected
from preempt._checkpoint.tracking.handlers import Stateful
from preempt._torch import private_api as private
from preempt.errors import CheckpointError, ConfigError

# A resume checks that the accelerator has as many of each of these as at the save. They are stored keys.
_COUNTED = ("models", "optimizers", "schedulers", "registered objects")


def shards_are_pickled(accelerator: Any) -> bool:
    """Return whether the accelerator's backend unpickles files without restrictions when it loads.

    DeepSpeed and Megatron do that with their files, and FSDP with the metadata of a sharded state.
    """
    backend = str(accelerator.distributed_type.value)
    if backend == "FSDP":
        return "FULL_STATE_DICT" not in str(accelerator.state.fsdp_plugin.state_dict_type)
    return backend in ("DEEPSPEED", "MEGATRON_LM")


class AcceleratorHandler(Stateful):
    """The handler for an `Accelerator`, with everything that it has prepared."""

    kind = "accelerator"
    shows_what_it_loaded = False
    needs_process_group = True

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        # The lists of prepared objects are private. Without them we only call `save_state` and `load_state`.
        self._can_see_prepared = private.ACCELERATOR.available(Accelerator=obj)
        self._is_sharded = str(obj.distributed_type.value) in ("DEEPSPEED", "FSDP", "MEGATRON_LM")
        self._loaded_state: dict[str, Any] = {}  # It waits here between `load` and `read_files`.
        self._has_warned_of_gradients = False
        if self._can_see_prepared and not any(self._counts().values()):
            raise ConfigError(
                f"resume({name}=...) comes after accelerator.prepare(), which has not been called."
            )
        # Accelerate loads registered objects with `weights_only=False`. Before 1.1 it loaded all files so.
        is_before_1_1 = importlib.metadata.version("accelerate").startswith("1.0.")
        may_have_registered_objects = not self._can_see_prepared or bool(self._prepared("registered objects"))
        self.loads_pickles = is_before_1_1 or may_have_registered_objects or shards_are_pickled(obj)

    # What the accelerator holds.

    def _prepared(self, what: str) -> list[Any]:
        """Return the accelerator's own list of its "models", "loaders" and so on. It is not a copy."""
        return private.prepared(self.obj, what) if self._can_see_prepared else []

    def _counts(self) -> dict[str, int]:
        return {what: len(self._prepared(what)) for what in _COUNTED}

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._prepared("loaders") if getattr(each, "use_stateful_dataloader", False)]

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{key}": buffer
            for number, model in enumerate(self._prepared("models"))
            for key, buffer in model.named_buffers()
        }

    def _unsharded_parameters(self) -> dict[str, torch.Tensor]:
        """Return the parameters whose gradients we can save. A sharding backend keeps those to itself."""
        if self._is_sharded:
            return {}
        return {
            f"{number}.{key}": parameter
            for number, model in enumerate(self._prepared("models"))
            for key, parameter in model.named_parameters()
        }

    def parts(self) -> dict[str, Any]:
        return {
            f"{self.name}'s {what}[{number}]": each
            for what in ("models", "optimizers")
            for number, each in enumerate(self._prepared(what))
        }

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [
            (tree.spell((self.name, key)), weight)
            for model in self._prepared("models")
            for key, weight in model.named_parameters()
        ]

    def saved_parts(self) -> Iterable[Any]:
        return self.parts().values()

    # Saving.

    def peek(self) -> Any:
        return {}

    def get(self) -> Any:
        """Return what Accelerate's own files leave out."""
        is_accumulating = not self.obj.sync_gradients
        gradients = {}
        if is_accumulating:
            self._warn_if_gradients_are_lost()
            parameters = self._unsharded_parameters()
            gradients = {key: each.grad for key, each in parameters.items() if each.grad is not None}
        return {
            "accumulates": is_accumulating,
            "gradients": gradients,
            "buffers": self._buffers() if self.obj.num_processes > 1 else {},
            "loaders": [loader.state_dict() for loader in self._stateful_loaders()],
        }

    def _warn_if_gradients_are_lost(self) -> None:
        """Warn once, on the main process, if a sharding backend has the gradients that are accumulating."""
        if not self._is_sharded or self._has_warned_of_gradients:
            return
        if self.obj.is_main_process:
            self._has_warned_of_gradients = True
            log.warning(
                "this save came between two optimizer steps, and sharded gradients cannot be saved, so a "
                "resume is not exact. Call guard.step() only if accelerator.sync_gradients."
            )

    def describe(self) -> dict[str, Any]:
        return {"counts": self._counts()} if self._can_see_prepared else {}

    def write_files(self, folder: Path) -> None:
        try:
            with self._without_numbering_and_loaders(), self._through_our_writer(folder):
                self.obj.save_state(str(folder / self.name))
        finally:
            # This must run even if this rank has met a full disk, since the others wait in its broadcast.
            self._write_registered_objects(folder)

    @contextlib.contextmanager
    def _through_our_writer(self, folder: Path) -> Iterator[None]:
        """Redirect the files that `save_state` writes itself, so that they can be written in the background.

        The user's hooks and a sharding backend write first, and may read their files back. So the redirection
        begins only after them, in a hook of our own.
        """
        with contextlib.ExitStack() as patches:
            # All nodes share our folder, so one copy of each file is enough.
            patches.enter_context(replaced(self.obj.project_configuration, "save_on_each_node", False))
            hook = self.obj.register_save_state_pre_hook(lambda *_: patches.enter_context(redirected(folder)))
            patches.callback(hook.remove)
            yield

    def _write_registered_objects(self, folder: Path) -> None:
        """Write this rank's registered objects, if they differ from rank 0's. This is a collective."""
        registered = self._prepared("registered objects")
        if self.obj.num_processes <= 1 or not registered:
            return
        data = io.BytesIO()
        torch.save([each.state_dict() for each in registered], data)
        own_digest = digest(data.getvalue())
        from_rank_0 = [own_digest]
        importlib.import_module("accelerate.utils").broadcast_object_list(from_rank_0)
        if from_rank_0 != [own_digest]:
            self._registered_objects_file(folder).write_bytes(data.getbuffer())

    def _registered_objects_file(self, folder: Path) -> Path:
        return folder / self.name / f"registered-rank-{self.obj.process_index}.pkl"

    @contextlib.contextmanager
    def _without_numbering_and_loaders(self) -> Iterator[None]:
        """Turn off two habits of `save_state` and `load_state` for the time of the block.

        With `automatic_checkpoint_naming`, Accelerate would number and rotate folders of its own, and not use
        ours. And for a stateful loader, all ranks would write to the same file.
        """
        project = self.obj.project_configuration
        automatic_naming = project.automatic_checkpoint_naming
        iteration = project.iteration
        loaders = self._prepared("loaders")
        hidden_loaders = loaders[:]
        project.automatic_checkpoint_naming = False
        loaders[:] = []
        try:
            yield
        finally:
            project.automatic_checkpoint_naming = automatic_naming
            project.iteration = iteration
            loaders[:] = hidden_loaders

    # Loading.

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        if not self._can_see_prepared:
            return
        live_counts = self._counts()
        for what, saved_count in notes.get("counts", {}).items():
            if live_counts[what] != saved_count:
                raise CheckpointError(
                    f"{self.name} has {saved_count} {what} in the checkpoint and {live_counts[what]} now. "
                    "Prepare and register all of them before guard.resume()."
                )

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        """Keep the state for `read_files`. If we applied it now, `load_state` would overwrite it."""
        self._loaded_state = saved

    def read_files(self, folder: Path) -> None:
        """Let Accelerate load its files, and then put this rank's own state in the place of rank 0's."""
        with self._without_numbering_and_loaders():
            self.obj.load_state(str(storage_errors.require_visible(folder / self.name)))
        self._read_registered_objects(folder)
        state = self._loaded_state
        self._loaded_state = {}
        self._apply_own_state(state)

    def _read_registered_objects(self, folder: Path) -> None:
        """Load this rank's own registered objects. If it has no file, rank 0's were the same."""
        registered = self._prepared("registered objects")
        path = self._registered_objects_file(folder)
        if registered and storage_errors.exists(path):
            states = torch.load(path, "cpu", weights_only=False)  # Accelerate loads rank 0's in this way too.
            for each, state in zip(registered, states, strict=False):
                each.load_state_dict(state)

    def _apply_own_state(self, state: dict[str, Any]) -> None:
        """Apply what `get` returned at the save."""
        for key, buffer in self._buffers().items():
            if key in state["buffers"]:
                buffer.detach().copy_(state["buffers"][key])
        for key, parameter in self._unsharded_parameters().items():
            if key in state["gradients"]:
                parameter.grad = state["gradients"][key].to(parameter.device)
        # While this is False, a `zero_grad()` above the training loop does not clear the loaded gradients.
        self.obj.sync_gradients = not state["accumulates"]
        for loader, loader_state in zip(self._stateful_loaders(), state["loaders"], strict=False):
            loader.load_state_dict(loader_state)
