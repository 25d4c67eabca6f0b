"""Produces a safetensors file in parts, one tensor at a time.

The library's own writer holds the GIL while it writes, and needs all tensors on the host at once. The format
is simple: the length of a JSON header in eight bytes, that header, and then the data of the tensors.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors.torch
import torch

from preempt._checkpoint.disk.transfer import Part

_LENGTH_BYTES = 8


def can_hold(dtype: torch.dtype) -> bool:
    """Return whether we can write tensors of this dtype to a safetensors file."""
    try:
        _name_in_header(dtype)
    except Exception:  # The releases of safetensors raise different errors.
        return False
    # A float4 tensor has two values in each element, so its header would need another shape.
    return "float4" not in str(dtype)


def _name_in_header(dtype: torch.dtype) -> str:
    """Return the library's name for a dtype, such as "F32". We let it save an empty tensor to find out."""
    example = safetensors.torch.save({"example": torch.empty(0, dtype=dtype, device="cpu")})
    header = json.loads(example[_LENGTH_BYTES:])
    return str(header["example"]["dtype"])


def parts(
    tensors: Mapping[str, Any],
    metadata: dict[str, str] | None,
    read: Callable[[Any], torch.Tensor] = torch.Tensor.detach,
) -> Iterator[Part]:
    """Yield the parts of a file with these tensors.

    The values of `tensors` only need a dtype and a shape. We call `read` on each when its data is needed.
    """
    # With the widest dtypes first, each tensor begins at a multiple of its element size.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    yield _header({name: tensors[name] for name in names}, metadata)
    for name in names:
        if math.prod(tensors[name].shape) > 0:
            yield _flat(read(tensors[name])).view(torch.uint8)


def _header(tensors: Mapping[str, Any], metadata: dict[str, str] | None) -> bytes:
    """Return the length and the header for a file that has the data of `tensors` in their order."""
    dtype_names = {dtype: _name_in_header(dtype) for dtype in {each.dtype for each in tensors.values()}}
    header: dict[str, Any] = {}
    if metadata:
        header["__metadata__"] = metadata
    start = 0
    for name, tensor in tensors.items():
        end = start + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": dtype_names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The data must begin at a multiple of eight bytes.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements in one dimension with stride 1, which a view as bytes needs."""
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() == (1,):
        return flat
    return flat.new_empty(flat.shape).copy_(flat)
