"""Turns any state into short texts, called digests, that are equal in two processes if the state's bits are.

`digests_by_key` splits nested dicts and lists into keys such as `model['weight']`, so that a report can say
which value differs. `digest_of` writes a small value as Python would, so that a report can show it, and any
other value as "#" and a hash. No digest depends on an object's address or on the order of a set, since those
differ between processes.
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

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.digests import ATOMS, digest

_MAX_DEPTH = 12
"""We look no deeper than this. The limit also ends the walk through a structure that contains itself."""
_DEPTH_OF_AN_OBJECT = 3
"""An object's attributes count as this many levels, since they may lead to much of the program."""
_MAX_ITEMS = 64
"""A longer sequence gets one digest, rather than one for each item."""
# A value is written out if it is a number, a string or a list of those, within these two limits.
_MAX_READABLE_ITEMS = 8
_MAX_READABLE_LENGTH = 48


def digests_by_key(name: str, state: Any) -> dict[str, str]:
    """Return a digest for each value in a nested state. All keys begin with `name`."""
    return {tree.spell(keys): digest_of(leaf) for keys, leaf in _leaves(state, (name,))}


def _leaves(node: Any, keys: tree.Keys) -> Iterator[tuple[tree.Keys, Any]]:
    """Yield each value that gets a digest of its own, with the keys that lead to it."""
    if len(keys) >= _MAX_DEPTH:
        yield keys, node
    elif isinstance(node, Mapping):
        for key, child in node.items():
            # The `repr` of another kind of key may have an address in it.
            stable_key = key if type(key) in ATOMS else digest_of(key)
            yield from _leaves(child, (*keys, stable_key))
    elif isinstance(node, list | tuple) and tree.is_branch(node) and len(node) <= _MAX_ITEMS:
        for index, child in enumerate(node):
            yield from _leaves(child, (*keys, index))
    else:
        yield keys, node


def digest_of(value: Any, depth: int = 0) -> str:
    """Return a short value as Python writes it, and any other as "#" and a hash."""
    plain = _to_plain(value, depth)
    if isinstance(plain, torch.Tensor) and plain.dim() == 0:
        plain = _to_plain(plain.item())  # So a count such as Adam's step can be read in the report.
    is_flat = type(plain) in ATOMS
    if type(plain) is list and len(plain) <= _MAX_READABLE_ITEMS:
        is_flat = set(map(type, plain)) <= ATOMS
    if is_flat:
        text = repr(plain)
        if len(text) <= _MAX_READABLE_LENGTH:
            return text
    return f"#{digest(plain)}"


def _to_plain(value: Any, depth: int = 0, ancestors: frozenset[int] = frozenset()) -> Any:
    """Convert `value` to types whose hash is the same in every process.

    `ancestors` has the ids of the containers that we are inside. A value that contains itself ends there.
    """
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return _local_dense_tensor(value)
    if isinstance(value, np.generic):
        item = value.item()
        if type(item) in ATOMS:
            return item
        return str(value)  # It is a date or a complex number, for example.
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value
    # Only subclasses of str, int and float get this far, since the types themselves are in ATOMS.
    if isinstance(value, enum.Enum | os.PathLike | torch.dtype | complex | range | str | int | float):
        return str(value)

    if depth > _MAX_DEPTH or id(value) in ancestors:
        return None
    ancestors |= {id(value)}
    if isinstance(value, set | frozenset):
        return sorted(digest_of(item, depth + 1) for item in value)
    if isinstance(value, np.ndarray):
        return _to_plain(value.tolist(), depth + 1, ancestors)
    if isinstance(value, list | tuple | deque):
        if set(map(type, value)) <= ATOMS:  # This is much faster for a long list of numbers.
            return list(value)
        return [_to_plain(item, depth + 1, ancestors) for item in value]
    if isinstance(value, Mapping):
        pairs = [
            [digest_of(key, depth + 1), _to_plain(item, depth + 1, ancestors)] for key, item in value.items()
        ]
        return sorted(pairs, key=lambda pair: pair[0])  # A restored dict may have its keys in another order.
    return _to_plain(_state_of_object(value), depth + _DEPTH_OF_AN_OBJECT, ancestors)


def _local_dense_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of any kind of tensor, as an ordinary dense tensor."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return torch.empty(0)  # These have no data yet.
    data: Any = tensor.detach()
    if hasattr(data, "to_local"):  # It is a DTensor. Gathering its shards would need a collective.
        data = data.to_local()
    if data.is_quantized:
        data = data.dequantize()
    if data.is_nested:
        data = torch.cat([row.reshape(-1) for row in data.unbind()])
    dense: torch.Tensor = data.to_dense()
    if type(dense) is torch.Tensor:
        return dense
    return dense.as_subclass(torch.Tensor)


def _state_of_object(value: Any) -> Any:
    """Return the state of an object that is no container. If it shows none, return the name of its type."""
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
    attributes = getattr(value, "__dict__", None)
    if attributes:
        return attributes
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots or type(value).__name__
