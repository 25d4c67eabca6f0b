"""The handler for a module that has FSDP1 (`FullyShardedDataParallel`) in it.

The state of such a module depends on its `state_dict_type`. It is the whole model, or DTensors, or
`ShardedTensor`s. The first two need no special treatment. Of a `ShardedTensor` each rank saves its own shard
as a plain tensor, so that state can only be resumed with the same world size.

FSDP2 needs no handler of its own, because its parameters are DTensors.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.tracking.handlers import Module
from preempt.errors import CheckpointError


class FullyShardedModule(Module):
    """The handler for a module with FSDP1 in it. `get`, `check` and `load` are collectives."""

    needs_process_group = True
    _ranks_with_shards: int | None = None
    """The world size, if the last `get` found `ShardedTensor`s. Other states fit any number of ranks."""
    _whole_shapes: Mapping[str, tuple[int, ...]] = {}
    """The whole shape of each weight of which the last `get` found some rows. `preempt.load` needs these."""

    @contextlib.contextmanager
    def _state_dict_settings(self) -> Iterator[None]:
        """Keep the user's `state_dict_type`, but choose two settings of a full `state_dict` ourselves.

        With `rank0_only`, the other ranks could neither check nor load the state. Without `offload_to_cpu`,
        each GPU would have to hold the whole model, instead of one layer at a time.
        """
        from torch.distributed.fsdp import FullStateDictConfig
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

        settings = FSDP.get_state_dict_type(self.obj)
        config = settings.state_dict_config
        if isinstance(config, FullStateDictConfig):
            is_on_a_device = any(str(unit.compute_device) != "cpu" for unit in FSDP.fsdp_modules(self.obj))
            config = FullStateDictConfig(offload_to_cpu=is_on_a_device, rank0_only=False)
        with (
            FSDP.state_dict_type(
                self.obj, settings.state_dict_type, config, settings.optim_state_dict_config
            ),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "offload_to_cpu=True and rank0_only=False|.*ShardedTensor")
            yield

    def get(self) -> Any:
        """Return the state, with this rank's shard in the place of each `ShardedTensor`."""
        with self._state_dict_settings():
            state = super().get()
        sharded = _sharded_tensors(state)
        self._ranks_with_shards = torch.distributed.get_world_size() if sharded else None
        # A flat parameter, of `LOCAL_STATE_DICT`, is a slice of many weights, and not some rows of one.
        self._whole_shapes = {
            key: tuple(tensor.size()) for key, tensor in sharded.items() if "flat_param" not in key
        }
        return tree.rebuild(state, map(_local_shard, state.values()))

    def saved_parts(self) -> Iterable[Any]:
        return [self.obj]

    def describe(self) -> dict[str, Any]:
        if not self._ranks_with_shards:
            return {}
        return {"ranks_with_shards": self._ranks_with_shards, "split_shapes": self._whole_shapes}

    def check(self, saved: Any, notes: dict[str, Any]) -> None:
        self.get()  # This sets `_ranks_with_shards`.
        saved_ranks = notes.get("ranks_with_shards")
        if saved_ranks != self._ranks_with_shards:
            raise CheckpointError(
                f"{self.name} is {_describe_sharding(saved_ranks)} in the checkpoint and "
                f"{_describe_sharding(self._ranks_with_shards)} now. Keep FSDP's state_dict_type and "
                "the world size."
            )
        super().check(saved, notes)

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        """FSDP expects `ShardedTensor`s. So we copy each saved shard into the live one, and load that."""
        with self._state_dict_settings(), torch.no_grad():
            sharded = {}
            if self._ranks_with_shards:
                sharded = _sharded_tensors(super().get())
            for key, tensor in sharded.items():
                _local_shard(tensor).copy_(saved[key])
            super().load(tree.replace(saved, {(key,): tensor for key, tensor in sharded.items()}), notes)


def _describe_sharding(ranks: int | None) -> str:
    return f"in the shards of {ranks} ranks" if ranks else "whole"


def _is_sharded_tensor(value: Any) -> bool:
    return type(value).__name__ == "ShardedTensor"


def _sharded_tensors(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if _is_sharded_tensor(value)}


def _local_shard(value: Any) -> Any:
    """Return this rank's shard of a `ShardedTensor`, and any other value as it is."""
    if not _is_sharded_tensor(value):
        return value
    shards = value.local_shards()  # FSDP gives each rank one shard at most.
    return shards[0].tensor if shards else torch.empty(0, dtype=value.dtype)
