"""Copies of values in the types that `torch.load(weights_only=True)` accepts.

The tags and keys that `encode` writes are part of checkpoint format 1.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.digests import ATOMS

_TAG = "preempt.type"


class NotPlain(TypeError):
    """A value that only pickle could save."""


def encode(value: Any) -> Any:
    """A deep copy made of dicts, lists, tuples, tensors and primitives."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUS":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "dtype": value.dtype.str, "shape": value.shape, "raw": raw}
    if isinstance(value, Mapping) and set(map(type, value)) <= ATOMS | {tuple}:
        return {key: encode(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if set(map(type, value)) <= ATOMS else map(encode, value))
    if type(value) is deque:
        return {_TAG: "deque", "items": encode(list(value)), "maxlen": value.maxlen}
    if type(value) is set:
        return {_TAG: "set", "items": encode(sorted(value, key=repr))}
    raise NotPlain(f"a value of type {type(value).__name__}")


def decode(value: Any) -> Any:
    """A fresh copy of what `encode` was given."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list | tuple):
        return type(value)(value if set(map(type, value)) <= ATOMS else map(decode, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_TAG)
    if kind is None:
        return {key: decode(item) for key, item in value.items()}
    if kind == "deque":
        return deque(decode(value["items"]), value["maxlen"])
    if kind == "set":
        return set(decode(value["items"]))
    array = np.frombuffer(value["raw"].numpy().tobytes(), value["dtype"]).reshape(value["shape"]).copy()
    return array if kind == "array" else array[()]
