"""Saves and restores what a run depends on, but Lightning's checkpoint leaves out or takes from rank 0 alone.

That includes the running sums of `self.log` and of torchmetrics, each rank's own buffers, and whether each
module is training or frozen. The keys of the dicts here are stored.
"""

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
    """Return this rank's own state."""
    module = trainer.lightning_module
    parts = dict(module.named_modules())
    return {
        "loops": private.unsaved_state(trainer),
        "logged": private.logged_state(trainer),
        "metrics": {
            name: private.metric_state(part) for name, part in parts.items() if isinstance(part, Metric)
        },
        "monitors": {
            key: (callback.state_dict(), private.callback_state(callback))
            for key, callback in _monitoring_callbacks(trainer).items()
        },
        # A hook of some earlier epoch may have changed these two.
        "training": {name: part.training for name, part in parts.items()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        # Sharding strategies load their optimizers only once, before the hooks that run again.
        "groups": [_hyperparameters(optimizer) for optimizer in trainer.optimizers],
        "buffers": _own_buffers(trainer),
        "syncs_buffers": getattr(trainer.strategy.model, "require_forward_param_sync", None),
        # Without these, attempts that are shorter than a time interval would never validate, or never save.
        "clocks": {
            key: time.monotonic() - getattr(owner, name)
            for key, (owner, name) in private.clocks(trainer).items()
        },
    }


def pending_gradients(trainer: Any) -> dict[int, torch.Tensor]:
    """Return the gradients that a later optimizer step will still use. Usually there are none.

    They are large, and usually equal on all ranks. So they are kept apart from `capture`, to be written once.
    """
    is_unsharded = trainer.world_size == 1 or isinstance(trainer.strategy.model, DistributedDataParallel)
    if not is_unsharded:
        return {}
    # Under manual optimization, one optimizer may have stepped while another has yet to use its gradients.
    is_manual = not trainer.lightning_module.automatic_optimization
    # SWA's extra epoch for BatchNorm ends in a step with the gradients of the last batch before that epoch.
    swa_class = private.package(trainer).callbacks.StochasticWeightAveraging
    swa_callbacks = [callback for callback in trainer.callbacks if isinstance(callback, swa_class)]
    swa_reuses_them = any(trainer.current_epoch >= callback.swa_end for callback in swa_callbacks)
    if is_manual or swa_reuses_them:
        return gradients.capture(trainer.optimizers)
    return {}


def _hyperparameters(optimizer: Any) -> list[dict[str, float]]:
    """Return the floats in each parameter group, such as the learning rate."""
    groups = []
    for group in optimizer.param_groups:
        groups.append({key: value for key, value in group.items() if isinstance(value, float)})
    return groups


def _own_buffers(trainer: Any) -> dict[str, Any]:
    """Return the buffers, such as BatchNorm's statistics, unless this rank gets them in another way."""
    if trainer.world_size == 1:
        return {}
    model = trainer.strategy.model
    # Under DDP, Lightning's file has the buffers of rank 0, and DDP may broadcast those to the other ranks.
    uses_ddp = isinstance(model, DistributedDataParallel)
    if uses_ddp and (trainer.is_global_zero or model.will_sync_module_buffers()):
        return {}
    buffers = trainer.lightning_module.named_buffers()
    return {name: buffer for name, buffer in buffers if type(buffer) is torch.Tensor}


def _monitoring_callbacks(trainer: Any) -> dict[str, Any]:
    """Return the callbacks whose state follows a metric, which may differ between the ranks."""
    callbacks = (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks)
    return {callback.state_key: callback for callback in callbacks}


def load(trainer: Any, saved: dict[str, Any], saved_gradients: dict[int, torch.Tensor]) -> None:
    """Restore what `capture` and `pending_gradients` have returned."""
    module = trainer.lightning_module
    private.load_unsaved_state(trainer, saved["loops"])
    for name, part in module.named_modules():
        part.training = saved["training"].get(name, part.training)
        if isinstance(part, Metric) and name in saved["metrics"]:
            # We give it copies: the metrics of a collection may share tensors only once it has grouped them.
            _set_metric_state(part, saved["metrics"][name])
    private.load_logged_state(trainer, saved["logged"])
    _load_callbacks_and_clocks(trainer, saved)

    for name, parameter in module.named_parameters():
        requires_grad = saved["requires_grad"].get(name, parameter.requires_grad)
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad = requires_grad
    gradients.restore(trainer.optimizers, saved_gradients)
    for name, buffer in module.named_buffers():
        if name in saved["buffers"] and saved["buffers"][name].shape == buffer.shape:
            buffer.detach().copy_(saved["buffers"][name])
    for optimizer, groups in zip(trainer.optimizers, saved["groups"], strict=False):
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)

    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel) and saved["syncs_buffers"] is not None:
        model.require_forward_param_sync = saved["syncs_buffers"]


def _load_callbacks_and_clocks(trainer: Any, saved: dict[str, Any]) -> None:
    """Restore this rank's own best scores, and the time since each timed validation or save."""
    for key, (owner, name) in private.clocks(trainer).items():
        elapsed_s = saved.get("clocks", {}).get(key, 0)
        setattr(owner, name, time.monotonic() - elapsed_s)
    for key, callback in _monitoring_callbacks(trainer).items():
        if key in saved["monitors"]:
            state_dict, other_attributes = saved["monitors"][key]
            callback.load_state_dict(state_dict)
            vars(callback).update(other_attributes)


def unshare_metrics(trainer: Any) -> None:
    """Give this rank its own copy of each metric's state.

    `ddp_spawn` leaves the states in shared memory, where the ranks would add to each other's sums.
    """
    for part in trainer.lightning_module.modules():
        if isinstance(part, Metric):
            _set_metric_state(part, private.metric_state(part))


def _set_metric_state(metric: Metric, values: dict[str, Any]) -> None:
    """Give a metric copies of these values."""
    vars(metric).update(apply_to_collection(values, torch.Tensor, torch.clone))
