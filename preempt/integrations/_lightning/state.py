"""What a run depends on, and Lightning's checkpoint leaves out or takes from rank 0 alone."""

from __future__ import annotations

import time
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from preempt._data import gradients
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
        # Sharding strategies load their optimizers only once, before the hooks that run again.
        "groups": [
            [
                {key: value for key, value in group.items() if isinstance(value, float)}
                for group in each.param_groups
            ]
            for each in trainer.optimizers
        ],
        "buffers": _own_buffers(trainer),
        "syncs_buffers": getattr(model, "require_forward_param_sync", None),
        # Else attempts that are shorter than the interval would never validate, or never save.
        "clocks": {key: time.monotonic() - getattr(*where) for key, where in private.clocks(trainer).items()},
    }


def waiting_gradients(trainer: Any) -> dict[int, torch.Tensor]:
    """Large, and usually alike on all ranks, so kept apart for the checkpoint layer to write once."""
    whole = trainer.world_size == 1 or isinstance(trainer.strategy.model, DistributedDataParallel)
    # One optimizer's step says nothing of the gradients that another has yet to use.
    manual = not trainer.lightning_module.automatic_optimization
    # SWA's extra epoch for BatchNorm ends in a step with the gradients of the last batch before it.
    swa = private.package(trainer).callbacks.StochasticWeightAveraging
    reused = any(
        isinstance(each, swa) and trainer.current_epoch >= each.swa_end for each in trainer.callbacks
    )
    return gradients.capture(trainer.optimizers) if whole and (manual or reused) else {}


def _own_buffers(trainer: Any) -> dict[str, Any]:
    """Such as BatchNorm's statistics, unless this rank gets them from rank 0 or from Lightning's file."""
    model = trainer.strategy.model
    replicated = isinstance(model, DistributedDataParallel)
    if trainer.world_size == 1 or (
        replicated and (trainer.is_global_zero or model.will_sync_module_buffers())
    ):
        return {}
    buffers = trainer.lightning_module.named_buffers()
    return {name: buffer for name, buffer in buffers if type(buffer) is torch.Tensor}


def learned(trainer: Any) -> dict[str, Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        "model": trainer.lightning_module.state_dict(),
        # ZeroRedundancyOptimizer has a state only after a collective, but its own shard is in `optim`.
        "optimizers": [getattr(each, "optim", each).state_dict() for each in trainer.optimizers],
        "lr_schedulers": [each.state_dict() for each in schedulers],
    }


def load(trainer: Any, own: dict[str, Any], waiting: dict[int, torch.Tensor]) -> None:
    module, model = trainer.lightning_module, trainer.strategy.model
    private.load_unsaved_state(trainer, own["loops"])
    for name, part in module.named_modules():
        part.training = own["training"].get(name, part.training)
        if isinstance(part, Metric) and name in own["metrics"]:
            # Copies: the metrics of a collection share their tensors only once it has grouped them.
            _fill(part, own["metrics"][name])
    private.load_logged_state(trainer, own["logged"])
    for key, (owner, name) in private.clocks(trainer).items():
        setattr(owner, name, time.monotonic() - own.get("clocks", {}).get(key, 0))
    for key, callback in _monitors(trainer).items():
        if key in own["monitors"]:
            public, hidden = own["monitors"][key]
            callback.load_state_dict(public)
            vars(callback).update(hidden)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad != own["requires_grad"].get(name, parameter.requires_grad):
            parameter.requires_grad = not parameter.requires_grad
    gradients.restore(trainer.optimizers, waiting)
    for name, buffer in module.named_buffers():
        if name in own["buffers"] and own["buffers"][name].shape == buffer.shape:
            buffer.detach().copy_(own["buffers"][name])
    for optimizer, groups in zip(trainer.optimizers, own["groups"], strict=False):
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)
    if isinstance(model, DistributedDataParallel) and own["syncs_buffers"] is not None:
        model.require_forward_param_sync = own["syncs_buffers"]


def unshare_metrics(trainer: Any) -> None:
    """`ddp_spawn` leaves their states in shared memory, where the ranks would add to each other's sums."""
    for part in trainer.lightning_module.modules():
        if isinstance(part, Metric):
            _fill(part, private.metric_state(part))


def _fill(metric: Metric, values: dict[str, Any]) -> None:
    vars(metric).update(apply_to_collection(values, torch.Tensor, torch.clone))


def _monitors(trainer: Any) -> dict[str, Any]:
    """Callbacks whose state follows a metric, which differs between ranks unless it is synced."""
    return {
        each.state_key: each for each in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
    }
