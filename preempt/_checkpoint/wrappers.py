"""The kinds of tracked objects that FSDP1, DeepSpeed and trainers make, and the choice among all kinds."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from preempt._base import storage_errors
from preempt._checkpoint import tree
from preempt._checkpoint.accelerator import Prepared
from preempt._checkpoint.kinds import Dict, Module, Stateful
from preempt._checkpoint.marks import Deferred
from preempt._checkpoint.optimizers import Optimizer, Zero
from preempt.errors import CheckpointError


class FullyShardedModule(Module):
    """One with FSDP1 in it. Its state is whole or in this rank's shards, as its `state_dict_type` says."""

    needs_process_group = True
    _ranks: int | None = None
    """Among which `get` last found it split. None if it is whole or of DTensors, which fit any number."""
    _split_shapes: Mapping[str, tuple[int, ...]] = {}
    """The whole shape of each weight of which `get` last found some rows, for `preempt.load`."""

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Under `rank0_only` the other ranks could neither check nor load a whole state.

        And without `offload_to_cpu`, each GPU would have to hold all of it, and not one layer at a time.
        """
        from torch.distributed.fsdp import FullStateDictConfig
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

        settings = FSDP.get_state_dict_type(self.obj)
        config = settings.state_dict_config
        if isinstance(config, FullStateDictConfig):
            on_device = any(str(unit.compute_device) != "cpu" for unit in FSDP.fsdp_modules(self.obj))
            config = FullStateDictConfig(offload_to_cpu=on_device, rank0_only=False)
        kind, for_optimizers = settings.state_dict_type, settings.optim_state_dict_config
        with FSDP.state_dict_type(self.obj, kind, config, for_optimizers), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "offload_to_cpu=True and rank0_only=False|.*ShardedTensor")
            yield

    def get(self) -> Any:
        with self._settings():
            state = super().get()
        is_split = any(map(_is_sharded, state.values()))
        self._ranks = torch.distributed.get_world_size() if is_split else None
        rows = {key: each for key, each in state.items() if _is_sharded(each) and "flat_param" not in key}
        self._split_shapes = {key: tuple(each.size()) for key, each in rows.items()}
        return tree.like(state, map(_own_part, state.values()))

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj]

    def describe(self) -> dict[str, Any]:
        return {"ranks_with_shards": self._ranks, "split_shapes": self._split_shapes} if self._ranks else {}

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        self.get()
        if (then := notes.get("ranks_with_shards")) != (now := self._ranks):
            was, is_now = (f"in the shards of {ranks} ranks" if ranks else "whole" for ranks in (then, now))
            raise CheckpointError(
                f"{self.name} is {was} in the checkpoint and {is_now} now. Keep FSDP's state_dict_type and "
                "the world size."
            )
        super().check(saved, notes)

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        with self._settings(), torch.no_grad():
            live = super().get() if self._ranks else {}
            sharded = {key: value for key, value in live.items() if _is_sharded(value)}
            for key, value in sharded.items():
                _own_part(value).copy_(saved[key])
            super().load(tree.replace(saved, {(key,): value for key, value in sharded.items()}), notes)


def _is_sharded(value: Any) -> bool:
    return type(value).__name__ == "ShardedTensor"


def _own_part(value: Any) -> Any:
    """Of a `ShardedTensor`, which FSDP gives at most one shard on each rank."""
    if not _is_sharded(value):
        return value
    return next((shard.tensor for shard in value.local_shards()), torch.empty(0, dtype=value.dtype))


class DeepSpeedEngine(Module):
    """A module whose `state_dict` lacks the master weights and the optimizer, and under ZeRO-3 everything.

    So it writes its own files. A checkpoint that has none of them holds the state of a plain module.
    """

    shows_what_it_loaded = False
    needs_process_group = loads_pickles = True

    def __init__(self, name: str, obj: Any, given: Collection[Any]) -> None:
        super().__init__(name, obj)
        self._is_alone = obj.optimizer is not None and not any(each is obj.optimizer for each in given)
        self._buffers: dict[str, torch.Tensor] = {}

    def peek(self) -> Any:
        return {}

    def get(self) -> Any:
        """Below ZeRO-3, its files have only rank 0's buffers. No key of a plain module begins with a dot."""
        return {".buffers": dict(self.obj.named_buffers())} if self.obj.world_size > 1 else {}

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj, self.obj.basic_optimizer]

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        """DeepSpeed does that as it loads."""

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self._buffers = saved.get(".buffers", {})
        if saved and ".buffers" not in saved:
            super().load(saved, notes)

    def write_files(self, folder: Path) -> None:
        self.obj.save_checkpoint(str(folder), tag=f"deepspeed-{self.name}", save_latest=False)

    def read_files(self, folder: Path) -> None:
        tag = f"deepspeed-{self.name}"
        if storage_errors.exists(folder / tag):
            if self.obj.load_checkpoint(str(folder), tag=tag)[0] is None:
                raise CheckpointError(f"DeepSpeed found no checkpoint for this rank in {folder / tag}")
            own, self._buffers = self._buffers, {}
            for key, buffer in self.obj.named_buffers():
                if key in own:
                    buffer.detach().copy_(own[key])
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
    needs_process_group = True

    def __init__(self, name: str, obj: Any) -> None:
        super().__init__(name, obj)
        self.loads_pickles = obj.loads_pickles

    def saved_parts(self) -> Iterable[Any]:
        return self.obj.saved_parts()  # type: ignore[no-any-return]

    def weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        model = self.obj.model()
        found = model.named_parameters() if isinstance(model, nn.Module) else ()
        return [(tree.spell(("model", key)), weight) for key, weight in found]


def adapt(name: str, obj: Any, others: Collection[Stateful], given: Collection[Any]) -> Stateful:
    """The handler for a dict or a stateful object. `others` will hold those of all that is `given`."""
    if isinstance(obj, Deferred):
        return Framework(name, obj)
    if isinstance(obj, getattr(sys.modules.get("accelerate"), "Accelerator", ())):
        return Prepared(name, obj)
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
    return Stateful(name, obj) if all(map(callable, methods)) else Dict(name, obj)
