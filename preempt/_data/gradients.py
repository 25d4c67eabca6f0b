"""Gradients that wait for an optimizer step, as where an epoch ends in the middle of an accumulation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._torch import private_api as private

_HAZARD = -1  # The stored key for the reason why these gradients are not enough to go on from.


def capture(objects: list[Any]) -> dict[int, Any]:
    """This rank's gradients, by the parameter's number among those of the optimizers in `objects`."""
    gradients = (parameter.grad for parameter in _parameters(objects))
    saved = {number: _local(each).detach() for number, each in enumerate(gradients) if each is not None}
    hazard = _what_is_not_saved(objects)
    return saved if hazard is None else {**saved, _HAZARD: hazard}


def _what_is_not_saved(objects: Iterable[Any]) -> str | None:
    """The setting, if any, under which the gradients alone do not hold an unfinished accumulation."""
    for each in objects:
        if not getattr(getattr(each, "gradient_state", None), "sync_with_dataloader", True):
            return "Accelerate's sync_with_dataloader=False"
        for module in each.modules() if isinstance(each, torch.nn.Module) else ():
            if private.fsdp_holds_gradients(module):
                return "FSDP2's set_requires_gradient_sync(False)"
            if rank_and_size()[1] > 2 and getattr(module, "gradient_as_bucket_view", False):
                return "DDP's gradient_as_bucket_view"
    return None


def are_waiting(objects: list[Any]) -> bool:
    gradients = (_local(each.grad) for each in _parameters(objects) if each.grad is not None)
    return any(each.is_sparse or each.any() for each in gradients)


@torch.no_grad()
def restore(objects: Iterable[Any], saved: dict[int, Any]) -> None:
    if _HAZARD in saved and not rank_and_size()[0]:
        log.warning(
            "the run stopped inside a gradient accumulation, which with %s cannot be resumed bit-exactly. "
            "Take an optimizer step on each epoch's last batch.",
            saved[_HAZARD],
        )
    for number, parameter in enumerate(_parameters(objects)):
        if number not in saved:
            continue
        if hasattr(parameter, "to_local"):
            parameter.grad = torch.zeros_like(parameter)
            _local(parameter.grad).copy_(saved[number])
        else:
            parameter.grad = saved[number].to(parameter.device, copy=True)


def _parameters(objects: Iterable[Any]) -> list[Any]:
    groups = (group for each in objects for group in getattr(each, "param_groups", ()))
    return [parameter for group in groups for parameter in group["params"]]


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
