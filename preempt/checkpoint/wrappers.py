"""The kinds of tracked objects that FSDP1, DeepSpeed and trainers make, and the choice among all kinds."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from preempt.checkpoint import storage, tree
from preempt.checkpoint.kinds import Dict, Module, Stateful
from preempt.checkpoint.marks import Deferred
from preempt.checkpoint.optimizers import Optimizer, Zero
from preempt.errors import CheckpointError


class FullyShardedModule(Module):
    """One with FSDP1 in it. Under `rank0_only` the other ranks could neither check nor load its state."""

    @contextlib.contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

        settings = FSDP.get_state_dict_type(self.obj)
        if not getattr(settings.state_dict_config, "rank0_only", False):
            yield
            return
        config = dataclasses.replace(settings.state_dict_config, rank0_only=False)  # type: ignore[call-arg]
        with FSDP.state_dict_type(
            self.obj, settings.state_dict_type, config, settings.optim_state_dict_config
        ):
            yield

    def get(self) -> Any:
        with self._on_all_ranks():
            state = super().get()
        if any(type(value).__name__ == "ShardedTensor" for value in state.values()):
            raise CheckpointError(
                "FSDP gives it as ShardedTensors. Leave its state_dict_type at FULL_STATE_DICT, or use "
                "fully_shard."
            )
        return state

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        with self._on_all_ranks():
            super().load(saved, notes)


class DeepSpeedEngine(Module):
    """A module whose `state_dict` lacks the master weights and the optimizer, and under ZeRO-3 everything.

    So it writes its own files. A checkpoint that has none of them holds the state of a plain module.
    """

    shows_what_it_loaded = False

    def __init__(self, name: str, obj: Any, given: Collection[Any]) -> None:
        super().__init__(name, obj)
        self._is_alone = obj.optimizer is not None and not any(each is obj.optimizer for each in given)

    def get(self) -> Any:
        return {}

    def saves(self, optimizer: Any) -> bool:
        return optimizer is self.obj.basic_optimizer

    saves_weights_of = saves

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """DeepSpeed does that as it loads."""

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        if saved:
            super().load(saved, notes)

    def write_files(self, folder: Path) -> None:
        self.obj.save_checkpoint(str(folder), tag=f"deepspeed-{self.name}", save_latest=False)

    def read_files(self, folder: Path) -> None:
        tag = f"deepspeed-{self.name}"
        if storage.exists(folder / tag):
            if self.obj.load_checkpoint(str(folder), tag=tag)[0] is None:
                raise CheckpointError(f"DeepSpeed found no checkpoint for this rank in {folder / tag}")
        elif self._is_alone and not any(folder.rglob("*model_states.pt")):  # The script's hook writes those.
            raise CheckpointError(
                "it was saved as a plain module, without DeepSpeed's master weights and optimizer. "
                "Start a new run, whose checkpoints will hold them."
            )


class DeepSpeedOptimizer(Stateful):
    """One of DeepSpeed's wrappers, beside its engine, which saves it."""

    def get(self) -> Any:
        return {}

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        if saved:
            super().load(saved, notes)


class Framework(Stateful):
    """Stands for a trainer, which saves its model and optimizers in its own files."""

    shows_what_it_loaded = False

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        model = self.obj.model()
        found = model.named_parameters() if isinstance(model, nn.Module) else ()
        return [(tree.spell(("model", key)), weight) for key, weight in found]


def adapt(name: str, obj: Any, others: Collection[Stateful], given: Collection[Any]) -> Stateful | None:
    """The handler for `obj`, if it can be tracked. `others` will hold the handlers of all that is `given`."""
    if isinstance(obj, Deferred):
        return Framework(name, obj)
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    if isinstance(obj, engine):
        return DeepSpeedEngine(name, obj, given)
    if type(obj).__module__.startswith("deepspeed.runtime.") and any(
        isinstance(each, engine) and each.optimizer is obj for each in given
    ):
        return DeepSpeedOptimizer(name, obj)
    zero = sys.modules.get("torch.distributed.optim")  # Whoever has such an optimizer has imported it.
    if isinstance(obj, getattr(zero, "ZeroRedundancyOptimizer", ())):
        return Zero(name, obj, others)
    if isinstance(obj, nn.Module):
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        is_sharded = any(isinstance(module, fsdp) for module in obj.modules())
        return FullyShardedModule(name, obj) if is_sharded else Module(name, obj)
    if isinstance(obj, torch.optim.Optimizer):
        return Optimizer(name, obj, others)
    methods = [getattr(obj, method, None) for method in ("state_dict", "load_state_dict")]
    if all(map(callable, methods)) and not isinstance(obj, type):
        return Stateful(name, obj)
    return Dict(name, obj, others) if isinstance(obj, dict) else None
