"""An `Accelerator` as one tracked object. It writes its own files, which `load_state` reads as ever.

Those hold rank 0's state alone, and no gradients. What they leave out is in our own part of the checkpoint.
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
from preempt._checkpoint import tree
from preempt._checkpoint.digests import digest
from preempt._checkpoint.kinds import Stateful
from preempt._torch import private_api as private
from preempt.errors import CheckpointError, ConfigError


def shards_are_pickled(accelerator: Any) -> bool:
    """DeepSpeed and Megatron unpickle their files without restrictions, and sharded FSDP its metadata."""
    kind = str(accelerator.distributed_type.value)
    if kind == "FSDP":
        return "FULL_STATE_DICT" not in str(accelerator.state.fsdp_plugin.state_dict_type)
    return kind in ("DEEPSPEED", "MEGATRON_LM")


class Prepared(Stateful):
    kind = "accelerator"
    shows_what_it_loaded = False
    needs_process_group = True

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self._can_see = private.ACCELERATOR.available(Accelerator=obj)
        self._is_sharded = str(obj.distributed_type.value) in ("DEEPSPEED", "FSDP", "MEGATRON_LM")
        self._own: dict[str, Any] = {}
        self._warned = False
        if self._can_see and not any(self._counts().values()):
            raise ConfigError(
                f"resume({name}=...) comes after accelerator.prepare(), which has not been called."
            )
        # Accelerate loads registered objects with `weights_only=False`, and before 1.1 all of its files.
        is_old = importlib.metadata.version("accelerate").startswith("1.0.")
        may_have_objects = not self._can_see or bool(self._all("registered objects"))
        self.loads_pickles = is_old or may_have_objects or shards_are_pickled(obj)

    def _all(self, what: str) -> list[Any]:
        return private.prepared(self.obj, what) if self._can_see else []

    def _counts(self) -> dict[str, int]:
        return {
            what: len(self._all(what))
            for what in ("models", "optimizers", "schedulers", "registered objects")
        }

    def parts(self) -> dict[str, Any]:
        kinds = ("models", "optimizers")
        return {
            f"{self.name}'s {what}[{n}]": each for what in kinds for n, each in enumerate(self._all(what))
        }

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        found = (pair for model in self._all("models") for pair in model.named_parameters())
        return [(tree.spell((self.name, key)), weight) for key, weight in found]

    def saved_parts(self) -> Iterable[Any]:
        return self.parts().values()

    def describe(self) -> dict[str, Any]:
        return {"counts": self._counts()} if self._can_see else {}

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        for what, then in notes.get("counts", {}).items() if self._can_see else ():
            if (now := self._counts()[what]) != then:
                raise CheckpointError(
                    f"{self.name} has {then} {what} in the checkpoint and {now} now. Prepare and register "
                    "all of them before guard.resume()."
                )

    def _stateful_loaders(self) -> list[Any]:
        return [each for each in self._all("loaders") if getattr(each, "use_stateful_dataloader", False)]

    def _tensors(self, which: str) -> dict[str, torch.Tensor]:
        models = [] if self._is_sharded and which != "named_buffers" else self._all("models")
        return {f"{n}.{key}": each for n, model in enumerate(models) for key, each in getattr(model, which)()}

    def peek(self) -> Any:
        return {}

    def get(self) -> Any:
        accumulates = not self.obj.sync_gradients
        if accumulates and self._is_sharded and not self._warned and self.obj.is_main_process:
            self._warned = True
            log.warning(
                "this save came between two optimizer steps, and sharded gradients cannot be saved, so a "
                "resume is not exact. Call guard.step() only if accelerator.sync_gradients."
            )
        weights = self._tensors("named_parameters") if accumulates else {}
        return {
            "accumulates": accumulates,
            "gradients": {key: each.grad for key, each in weights.items() if each.grad is not None},
            "buffers": self._tensors("named_buffers") if self.obj.num_processes > 1 else {},
            "loaders": [each.state_dict() for each in self._stateful_loaders()],
        }

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self._own = saved

    @contextlib.contextmanager
    def _in_our_folder(self) -> Iterator[None]:
        """Else it would number and rotate folders of its own, and all ranks would write one loader's file."""
        project, loaders = self.obj.project_configuration, self._all("loaders")
        naming, iteration, hidden = project.automatic_checkpoint_naming, project.iteration, loaders[:]
        project.automatic_checkpoint_naming, loaders[:] = False, []
        try:
            yield
        finally:
            project.automatic_checkpoint_naming, project.iteration, loaders[:] = naming, iteration, hidden

    def _own_file(self, folder: Path) -> Path:
        return folder / self.name / f"registered-rank-{self.obj.process_index}.pkl"

    def write_files(self, folder: Path) -> None:
        try:
            with self._in_our_folder():
                self.obj.save_state(str(folder / self.name))
        finally:  # Even if this rank has met a full disk, since the others wait for it in a broadcast.
            self._write_registered_objects(folder)

    def _write_registered_objects(self, folder: Path) -> None:
        if self.obj.num_processes > 1 and (registered := self._all("registered objects")):
            torch.save([each.state_dict() for each in registered], data := io.BytesIO())
            first = [mine := digest(data.getvalue())]
            importlib.import_module("accelerate.utils").broadcast_object_list(first)
            if first != [mine]:
                self._own_file(folder).write_bytes(data.getbuffer())

    def read_files(self, folder: Path) -> None:
        with self._in_our_folder():
            self.obj.load_state(str(storage_errors.require_name(folder / self.name)))
        registered, path = self._all("registered objects"), self._own_file(folder)
        if registered and storage_errors.exists(path):
            states = torch.load(path, "cpu", weights_only=False)  # As Accelerate loads rank 0's.
            for each, state in zip(registered, states, strict=False):
                each.load_state_dict(state)
        own, self._own = self._own, {}
        for key, buffer in self._tensors("named_buffers").items():
            if key in own["buffers"]:
                buffer.detach().copy_(own["buffers"][key])
        for key, weight in self._tensors("named_parameters").items():
            if key in own["gradients"]:
                weight.grad = own["gradients"][key].to(weight.device)
        self.obj.sync_gradients = not own["accumulates"]  # So that a `zero_grad()` above the loop keeps them.
        for loader, state in zip(self._stateful_loaders(), own["loaders"], strict=False):
            loader.load_state_dict(state)
