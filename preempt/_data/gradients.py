"""Saves and restores gradients that are still waiting for an optimizer step.

A checkpoint usually needs no gradients, because it is saved straight after an optimizer step. But a script
that accumulates gradients may end an epoch in the middle of an accumulation, and carry the gradients over
into the next epoch. A stop between those two epochs must not lose them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._torch import private_api as private

# Under this key, a checkpoint names the setting because of which its gradients are not enough to go on from.
_INEXACT_SETTING = -1


def are_waiting(objects: list[Any]) -> bool:
    """Return whether any optimizer in `objects` has a gradient that is sparse or is not all zeros."""
    for parameter in _parameters(objects):
        if parameter.grad is not None:
            gradient = _local_shard(parameter.grad)
            if gradient.is_sparse or gradient.any():
                return True
    return False


def capture(objects: list[Any]) -> dict[int, Any]:
    """Return this rank's gradients. The key is the parameter's index in all the optimizers of `objects`."""
    saved: dict[int, Any] = {}
    for index, parameter in enumerate(_parameters(objects)):
        if parameter.grad is not None:
            saved[index] = _local_shard(parameter.grad).detach()
    setting = _find_inexact_setting(objects)
    if setting is not None:
        saved[_INEXACT_SETTING] = setting
    return saved


@torch.no_grad()
def restore(objects: Iterable[Any], saved: dict[int, Any]) -> None:
    """Give the parameters the gradients that `capture` has returned."""
    if _INEXACT_SETTING in saved and rank_and_size()[0] == 0:
        log.warning(
            "the run stopped inside a gradient accumulation, which with %s cannot be resumed bit-exactly. "
            "Take an optimizer step on each epoch's last batch.",
            saved[_INEXACT_SETTING],
        )
    for index, parameter in enumerate(_parameters(objects)):
        if index not in saved:
            continue
        if hasattr(parameter, "to_local"):  # The gradient of a DTensor must be sharded in the same way.
            parameter.grad = torch.zeros_like(parameter)
            _local_shard(parameter.grad).copy_(saved[index])
        else:
            parameter.grad = saved[index].to(parameter.device, copy=True)


def _find_inexact_setting(objects: Iterable[Any]) -> str | None:
    """Name the setting, if any, under which `.grad` alone does not hold an unfinished accumulation."""
    for obj in objects:
        gradient_state = getattr(obj, "gradient_state", None)
        if not getattr(gradient_state, "sync_with_dataloader", True):
            return "Accelerate's sync_with_dataloader=False"
        if not isinstance(obj, torch.nn.Module):
            continue
        for module in obj.modules():
            if private.fsdp_holds_gradients(module):
                return "FSDP2's set_requires_gradient_sync(False)"
            if rank_and_size()[1] > 2 and getattr(module, "gradient_as_bucket_view", False):
                return "DDP's gradient_as_bucket_view"
    return None


def _parameters(objects: Iterable[Any]) -> list[Any]:
    """Return the parameters of all the optimizers in `objects`, in a fixed order."""
    parameters: list[Any] = []
    for obj in objects:
        for group in getattr(obj, "param_groups", ()):
            parameters.extend(group["params"])
    return parameters


def _local_shard(tensor: Any) -> Any:
    """Return this rank's part of a DTensor. Any other tensor is returned as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
