"""Writes the safetensors format in parts.

The library would hold the GIL as it writes, and would need all tensors on the host at once.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors.torch
import torch

from preempt._checkpoint.transfer import Part


def can_hold(dtype: torch.dtype) -> bool:
    try:
        _spelled(dtype)
    except Exception:  # Its releases raise different errors.
        return False
    return "float4" not in str(dtype)  # Such a tensor has two values in each element, and another shape.


def _spelled(dtype: torch.dtype) -> str:
    header = safetensors.torch.save({"example": torch.empty(0, dtype=dtype, device="cpu")})[8:]
    return str(json.loads(header)["example"]["dtype"])


def parts(
    tensors: Mapping[str, Any],
    metadata: dict[str, str] | None,
    read: Callable[[Any], torch.Tensor] = torch.Tensor.detach,
) -> Iterator[Part]:
    """`tensors` need only a dtype and a shape. `read` gives the data of each, when its turn has come."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # For alignment.
    spelled = {dtype: _spelled(dtype) for dtype in {each.dtype for each in tensors.values()}}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {"dtype": spelled[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        if math.prod(tensors[name].shape):
            yield _flat(read(tensors[name])).view(torch.uint8)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return flat if flat.stride() == (1,) else flat.new_empty(flat.shape).copy_(flat)
