"""Refills a tracked dict so that the user's references into it stay good."""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from preempt.checkpoint.codec import is_dtensor
from preempt.checkpoint.digests import is_dense


def identity(value: Any) -> Hashable:
    """Equal for two values if writing into one could change the other."""
    if is_dtensor(value):
        value = value.to_local()
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        return value.device, value.untyped_storage().data_ptr()
    return id(value.base if isinstance(value, np.ndarray) and value.base is not None else value)


def identities(node: Any) -> Iterator[Hashable]:
    yield identity(node)
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            if not isinstance(child, int | float | str):
                yield from identities(child)


def refill(live: dict[Any, Any], saved: dict[Any, Any], tracked: list[Any]) -> None:
    """Make `live` equal to `saved`, writing into the dicts, lists, tensors and generators that it has.

    Not into one that occurs twice in the states in `tracked`: a script that starts with
    `best = {"weights": model.state_dict()}` would have the model overwritten by its best weights.
    """
    uses = Counter(identities(tracked))

    def fill(old: Any, new: Any) -> Any:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            alike = (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, new.layout)
            if alike and _is_written_into(old, uses):
                old.detach().copy_(new)
                return old
            return new
        if type(old) is not type(new) or uses[identity(old)] > 1:
            return new
        if isinstance(old, dict):
            fill_dict(old, new)
        elif isinstance(old, list):
            old[:] = [*map(fill, old, new), *new[len(old) :]]
        elif type(old) is tuple:
            return (*map(fill, old, new), *new[len(old) :])
        elif isinstance(old, set) or (isinstance(old, deque) and old.maxlen == new.maxlen):
            old.clear()
            (old.update if isinstance(old, set) else old.extend)(new)
        elif (
            isinstance(old, np.ndarray)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
            and old.flags["W"]
        ):
            old[...] = new
        elif isinstance(old, torch.Generator | np.random.RandomState):
            old.set_state(new.get_state())
        elif isinstance(old, np.random.Generator) and type(old.bit_generator) is type(new.bit_generator):
            old.bit_generator.state = new.bit_generator.state
        elif isinstance(old, random.Random):
            old.setstate(new.getstate())
        else:
            return new
        return old

    def fill_dict(old: dict[Any, Any], new: dict[Any, Any]) -> None:
        filled = {key: fill(old[key], value) if key in old else value for key, value in new.items()}
        old.clear()
        for key, value in filled.items():  # A Counter's `update` adds.
            old[key] = value

    fill_dict(live, saved)


def written_into(node: Any, uses: Counter[Hashable]) -> Iterator[int]:
    """The address of each tensor and array in a dict that `refill` would write into, and only once."""
    if isinstance(node, torch.Tensor):
        if _is_written_into(node, uses) and uses[identity(node)] == 1:
            yield address(node)
    elif isinstance(node, np.ndarray):
        if uses[identity(node)] <= 1 and node.flags["W"]:
            yield node.ctypes.data
    elif (isinstance(node, dict | list) or type(node) is tuple) and uses[identity(node)] <= 1:
        for child in node.values() if isinstance(node, dict) else node:
            if not isinstance(child, int | float | str):
                yield from written_into(child, uses)


def address(tensor: Any) -> int:
    """0 for a tensor that is not a plain one, or a shard of such."""
    local = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return int(local.data_ptr()) if is_dense(local) else 0


def is_sole_owner(tensor: torch.Tensor, uses: Counter[Hashable]) -> bool:
    return uses[identity(tensor)] == 1 and _owns_memory(tensor)


def _is_written_into(tensor: torch.Tensor, uses: Counter[Hashable]) -> bool:
    # A parameter must stay the one that its optimizer has.
    return (tensor.is_leaf and tensor.requires_grad) or is_sole_owner(tensor, uses)


def _owns_memory(tensor: torch.Tensor) -> bool:
    """False for what cannot be written into: a result with a graph, or an expanded or inference tensor."""
    if tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_inference():
        return False
    return 0 not in tensor.stride()
