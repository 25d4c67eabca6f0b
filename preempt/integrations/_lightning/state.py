"""What a run depends on, and Lightning's checkpoint leaves out or takes from rank 0 alone."""

from __future__ import annotations

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from preempt.integrations._lightning import private


def capture(trainer: Any) -> dict[str, Any]:
    """This rank's own part."""
    module, model = trainer.lightning_module, trainer.strategy.model
    parts = dict(module.named_modules())
    return {
        "loops": private.unsaved_state(trainer),
        "logged": private.logged_state(trainer),
        "metrics": {
            name: private.metric_state(part) for name, part in parts.items() if isinstance(part, Metric)
        },
        "monitors": {
            key: (callback.state_dict(), private.callback_state(callback))
            for key, callback in _monitors(trainer).items()
        },
        # A hook of some earlier epoch may have changed these.
        "training": {name: part.training for name, part in parts.items()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        "syncs_buffers": getattr(model, "require_forward_param_sync", None),
    }


def tensors(trainer: Any) -> dict[str, Any]:
    """What may be large and is often alike on all ranks, so that the checkpoint layer writes it once."""
    module, model = trainer.lightning_module, trainer.strategy.model
    replicated = isinstance(model, DistributedDataParallel)
    buffers, gradients = {}, {}
    if replicated and not model.will_sync_module_buffers():
        buffers = dict(module.named_buffers())
    if not module.automatic_optimization and (replicated or trainer.world_size == 1):
        # One optimizer's step says nothing of the gradients that another has yet to use.
        gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
    return {"buffers": buffers, "gradients": gradients}


def learned(trainer: Any) -> dict[str, Any]:
    """What the drill compares between runs."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        "model": trainer.lightning_module.state_dict(),
        # ZeroRedundancyOptimizer has a state only after a collective, but its own shard is in `optim`.
        "optimizers": [getattr(each, "optim", each).state_dict() for each in trainer.optimizers],
        "lr_schedulers": [each.state_dict() for each in schedulers],
    }


def load(trainer: Any, own: dict[str, Any], shared: dict[str, Any]) -> None:
    module, model = trainer.lightning_module, trainer.strategy.model
    private.load_unsaved_state(trainer, own["loops"])
    for name, part in module.named_modules():
        part.training = own["training"].get(name, part.training)
        if isinstance(part, Metric) and name in own["metrics"]:
            # Copies: the metrics of a collection share their tensors only once it has grouped them.
            vars(part).update(apply_to_collection(own["metrics"][name], torch.Tensor, torch.clone))
    private.load_logged_state(trainer, own["logged"])
    for key, callback in _monitors(trainer).items():
        if key in own["monitors"]:
            public, hidden = own["monitors"][key]
            callback.load_state_dict(public)
            vars(callback).update(hidden)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad != own["requires_grad"].get(name, parameter.requires_grad):
            parameter.requires_grad = not parameter.requires_grad
        if name in shared["gradients"]:
            parameter.grad = shared["gradients"][name].to(parameter.device)
    for name, buffer in module.named_buffers():
        if name in shared["buffers"] and shared["buffers"][name].shape == buffer.shape:
            buffer.detach().copy_(shared["buffers"][name])
    if isinstance(model, DistributedDataParallel) and own["syncs_buffers"] is not None:
        model.require_forward_param_sync = own["syncs_buffers"]


def _monitors(trainer: Any) -> dict[str, Any]:
    """Callbacks whose state follows a metric, which differs between ranks unless it is synced."""
    return {
        each.state_key: each for each in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
    }
