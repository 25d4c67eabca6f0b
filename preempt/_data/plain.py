"""Copies values into the "plain" types that `torch.load(weights_only=True)` accepts, and back.

The state of a sampler or a stream may hold NumPy arrays, sets and deques, which only pickle could load. So
`encode` writes each of those as a dict with a tag. The tags and keys are part of the checkpoint format, and
cannot change.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.encoding.digests import ATOMS

_TAG = "preempt.type"
_PLAIN_DTYPE_KINDS = "biufcUS"  # NumPy's letters for booleans, numbers and strings.


class NotPlain(TypeError):
    """Raised for a value that only pickle could save."""


def encode(value: Any) -> Any:
    """Return a deep copy made of dicts, lists, tuples, tensors and primitives, or raise `NotPlain`."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _PLAIN_DTYPE_KINDS:
        # We store the bytes, since torch lacks some of NumPy's types.
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "dtype": value.dtype.str, "shape": value.shape, "raw": raw}
    if isinstance(value, Mapping) and set(map(type, value)) <= ATOMS | {tuple}:  # All its keys are plain.
        return {key: encode(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        if set(map(type, value)) <= ATOMS:  # This saves a call for each item of a long list of indices.
            return type(value)(value)
        return type(value)(map(encode, value))
    if type(value) is deque:
        return {_TAG: "deque", "items": encode(list(value)), "maxlen": value.maxlen}
    if type(value) is set:
        # The order of a set differs between processes, but its digest must not.
        return {_TAG: "set", "items": encode(sorted(value, key=repr))}
    raise NotPlain(f"a value of type {type(value).__name__}")


def decode(value: Any) -> Any:
    """Return a new copy of what `encode` was given."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= ATOMS:
            return type(value)(value)
        return type(value)(map(decode, value))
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
    if kind == "array":
        return array
    return array[()]  # This turns an array with no dimensions into a scalar.
