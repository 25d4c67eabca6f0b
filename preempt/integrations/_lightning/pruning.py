"""Saves the masks of `ModelPruning`. Lightning's checkpoint drops them, or holds keys that a new model lacks.

torch prunes `weight` by renaming it `weight_orig`, and by computing `weight` from that and `weight_mask`
before each forward pass. A resumed model is loaded unpruned, and is then pruned as it was.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils import prune

from preempt.integrations._lightning import private


def capture(trainer: Any) -> dict[str, list[Any]]:
    """Return the state of each pruned tensor by its path. The order within each list is stored."""
    pruning_class = private.package(trainer).callbacks.ModelPruning
    if not any(isinstance(callback, pruning_class) for callback in trainer.callbacks):
        return {}
    module = trainer.lightning_module
    initial_weights = private.lottery_tickets(trainer)
    masks = {}
    for key, unpruned in module.named_parameters():
        path = key.removesuffix("_orig")
        owner, name = _owner_and_name(module, path)
        if path == key or not hasattr(owner, f"{name}_mask"):
            continue
        # The next pruning ranks the masked weight of the latest forward pass, which is a step behind.
        masked = getattr(owner, name).detach()
        # On the CPU, a reset to the initial weights makes the weight share memory with the callback's copy.
        initial = initial_weights.get((owner, name))
        shares_memory = initial is not None and initial.data_ptr() == unpruned.data_ptr()
        masks[path] = [unpruned.detach(), getattr(owner, f"{name}_mask"), masked, shares_memory]
    return masks


def fit_keys_to_model(trainer: Any, weights: dict[str, torch.Tensor], masks: dict[str, Any]) -> None:
    """Change the state dict `weights` in place, so that a model that is not pruned yet can load it."""
    for path in masks:
        owner, name = _owner_and_name(trainer.lightning_module, path)
        if f"{path}_orig" in weights and not hasattr(owner, f"{name}_mask"):
            weights[path] = weights.pop(f"{path}_orig") * weights.pop(f"{path}_mask")


def load(trainer: Any, masks: dict[str, list[Any]]) -> None:
    """Prune the model as it was when `capture` returned `masks`."""
    initial_weights = private.lottery_tickets(trainer)
    for path, (unpruned, mask, masked, shares_memory) in masks.items():
        owner, name = _owner_and_name(trainer.lightning_module, path)
        if not hasattr(owner, f"{name}_mask"):
            prune.identity(owner, name)
        getattr(owner, f"{name}_orig").detach().copy_(unpruned)
        getattr(owner, f"{name}_mask").copy_(mask)
        setattr(owner, name, masked.to(getattr(owner, name).device, copy=True))
        if shares_memory and (owner, name) in initial_weights:
            initial_weights[owner, name].data = getattr(owner, f"{name}_orig").data


def _owner_and_name(module: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    """Split a tensor's dotted path into the submodule that holds it, and its name there."""
    owner_path, _, name = path.rpartition(".")
    return module.get_submodule(owner_path), name
