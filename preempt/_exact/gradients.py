"""Gradients that wait for an optimizer step, as where an epoch ends in the middle of an accumulation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


def capture(objects: Iterable[Any]) -> dict[int, torch.Tensor]:
    """This rank's gradients, by the parameter's number among those of the optimizers in `objects`."""
    gradients = (parameter.grad for parameter in _parameters(objects))
    return {number: _local(each).detach() for number, each in enumerate(gradients) if each is not None}


@torch.no_grad()
def restore(objects: Iterable[Any], saved: dict[int, torch.Tensor]) -> None:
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
