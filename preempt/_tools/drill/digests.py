"""Turns any state into short texts by key, which are equal in two processes if the state's bits are.

`leaves` splits nested dicts and lists into keys such as `model['weight']`. `brief` writes a small value as
Python would, so that a report can show it, and any other as "#" and a hash. No text depends on an object's
address or on the order of a set, since those differ between processes.
"""

from __future__ import annotations

import enum
import os
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from preempt._checkpoint import tree
from preempt._checkpoint.digests import ATOMS, digest

_DEPTH = 12  # This limit also ends the walk through a structure that contains itself.
_MAX_ITEMS = 64
"""A longer sequence gets one digest, rather than one for each item."""


def values(name: str, state: Any) -> dict[str, str]:
    return {tree.spell(keys): brief(leaf) for keys, leaf in leaves(state, (name,))}


def leaves(node: Any, keys: tree.Keys = ()) -> Iterator[tuple[tree.Keys, Any]]:
    if len(keys) < _DEPTH and isinstance(node, Mapping):
        for key, child in node.items():
            yield from leaves(child, (*keys, key if type(key) in ATOMS else brief(key)))
    elif (
        len(keys) < _DEPTH
        and isinstance(node, list | tuple)
        and tree.is_branch(node)
        and len(node) <= _MAX_ITEMS
    ):
        for index, child in enumerate(node):
            yield from leaves(child, (*keys, index))
    else:
        yield keys, node


def brief(value: Any, depth: int = 0) -> str:
    simple = _simple(value, depth)
    if isinstance(simple, torch.Tensor) and simple.dim() == 0:
        simple = _simple(simple.item())
    flat = type(simple) in ATOMS or (
        type(simple) is list and len(simple) <= 8 and set(map(type, simple)) <= ATOMS
    )
    if flat and len(text := repr(simple)) <= 48:
        return text
    return f"#{digest(simple)}"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of any tensor, as a plain one."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return torch.empty(0)
    data: Any = tensor.detach()
    data = data.to_local() if hasattr(data, "to_local") else data
    data = data.dequantize() if data.is_quantized else data
    if data.is_nested:
        data = torch.cat([row.reshape(-1) for row in data.unbind()])
    dense: torch.Tensor = data.to_dense()
    return dense if type(dense) is torch.Tensor else dense.as_subclass(torch.Tensor)


def _simple(value: Any, depth: int = 0, within: frozenset[int] = frozenset()) -> Any:
    """`value` in types whose digest is the same in every process."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return local(value)
    if isinstance(value, np.generic):
        return value.item() if type(value.item()) in ATOMS else str(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value
    if isinstance(value, enum.Enum | os.PathLike | torch.dtype | complex | range | str | int | float):
        return str(value)
    if depth > _DEPTH or id(value) in within:
        return None
    within |= {id(value)}
    if isinstance(value, set | frozenset):
        return sorted(brief(item, depth + 1) for item in value)
    if isinstance(value, np.ndarray):
        return _simple(value.tolist(), depth + 1, within)
    if isinstance(value, list | tuple | deque):
        if set(map(type, value)) <= ATOMS:
            return list(value)
        return [_simple(item, depth + 1, within) for item in value]
    if isinstance(value, Mapping):
        # Sorted, since a restored dict may have its keys in another order.
        pairs = ([brief(key, depth + 1), _simple(item, depth + 1, within)] for key, item in value.items())
        return sorted(pairs, key=lambda pair: pair[0])
    return _simple(_state_of(value), depth + 3, within)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return value.state_dict()
    if callable(value):
        return type(value).__name__
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return getattr(value, "__dict__", None) or slots or type(value).__name__
