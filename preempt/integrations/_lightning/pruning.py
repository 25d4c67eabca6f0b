"""The masks of `ModelPruning`. Lightning's checkpoint drops them, or holds keys that a new model lacks.

torch prunes `weight` by renaming it `weight_orig`, and computing `weight` from that and `weight_mask` before
each forward pass. A resumed model loads unpruned, and is then pruned as it was.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils import prune

from preempt.integrations._lightning import private


def capture(trainer: Any) -> dict[str, list[Any]]:
    kind = private.package(trainer).callbacks.ModelPruning
    if not any(isinstance(each, kind) for each in trainer.callbacks):
        return {}
    module, masks, tickets = trainer.lightning_module, {}, private.lottery_tickets(trainer)
    for key, original in module.named_parameters():
        owner, name = _split(module, path := key.removesuffix("_orig"))
        if path != key and hasattr(owner, f"{name}_mask"):
            # The next pruning ranks the product of the latest forward pass, which is a step behind.
            product = getattr(owner, name).detach()
            # On the CPU, a reset to the initial weights makes them share their memory with its copy.
            shared = (owner, name) in tickets and tickets[owner, name].data_ptr() == original.data_ptr()
            masks[path] = [original.detach(), getattr(owner, f"{name}_mask"), product, shared]
    return masks


def fit_keys_to_model(trainer: Any, weights: dict[str, torch.Tensor], masks: dict[str, Any]) -> None:
    """Of `weights`, for the tensors that were pruned while training."""
    for path in masks:
        owner, name = _split(trainer.lightning_module, path)
        if f"{path}_orig" in weights and not hasattr(owner, f"{name}_mask"):
            weights[path] = weights.pop(f"{path}_orig") * weights.pop(f"{path}_mask")


def load(trainer: Any, masks: dict[str, list[Any]]) -> None:
    tickets = private.lottery_tickets(trainer)
    for path, (original, mask, product, shared) in masks.items():
        owner, name = _split(trainer.lightning_module, path)
        if not hasattr(owner, f"{name}_mask"):
            prune.identity(owner, name)
        getattr(owner, f"{name}_orig").detach().copy_(original)
        getattr(owner, f"{name}_mask").copy_(mask)
        setattr(owner, name, product.to(getattr(owner, name).device, copy=True))
        if shared and (owner, name) in tickets:
            tickets[owner, name].data = getattr(owner, f"{name}_orig").data


def _split(module: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    owner, _, name = path.rpartition(".")
    return module.get_submodule(owner), name
