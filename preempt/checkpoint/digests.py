"""Tells in which values two ranks' states differ, from a short message that stands for all of one state.

A state is cut into parts: each tensor is one, and so is each largest branch that has no tensor in it. Every
byte of every part is hashed. Where there are very many parts, neighbours share a digest.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from preempt import _torch_private as private
from preempt.checkpoint import tree

_MOST_DIGESTS = 8192  # For one object.
_WIDTH = 16  # Of a digest, in hex digits.
_CHUNK = 16 << 20  # The most bytes that are copied at once, from a device or to put them in order.


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        super().__init__()
        self.digest = xxhash.xxh3_64()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return memoryview(data).nbytes

    def add(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            pickler = pickle.Pickler(self)
            pickler.fast = True  # Else the bytes depend on which equal strings are also one object.
            pickler.dump(value)
        elif is_dense(value):
            self.add((value.dtype, value.shape))
            for chunk in _chunks(value.detach()):
                self.write(chunk.view(torch.uint8).numpy().data)
        elif (wrapped := private.wrapped_tensors(value)) is not None:
            for each in (type(value).__qualname__, value.shape, wrapped[1], *wrapped[0]):
                self.add(each)
        else:  # Sparse, quantized, or of a class that does not show its data: as it would be written.
            torch.save(value, self)  # type: ignore[arg-type]


def is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in order, in flat tensors on the CPU."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    if tensor.is_cpu and tensor.stride() == (1,) and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor
    elif tensor.nbytes <= _CHUNK:
        yield torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    else:
        for piece in tensor.chunk(-(-tensor.nbytes // _CHUNK)) if len(tensor) > 1 else tensor:
            yield from _chunks(piece)


def digest(*values: Any) -> str:
    """Equal only for equal values. What cannot be hashed equals nothing, not even itself."""
    hasher = _Hasher()
    try:
        for value in values:
            hasher.add(value)
    except Exception:
        return os.urandom(_WIDTH // 2).hex()
    return hasher.digest.hexdigest()


class Digests:
    """Of one object's encoded state."""

    def __init__(self, state: Any) -> None:
        self._state = state
        above_tensors = {keys[:n] for keys in tree.find(state, torch.is_tensor) for n in range(len(keys))}
        parts = list(_parts(state, (), above_tensors))
        size = -(-len(parts) // _MOST_DIGESTS)
        self._groups = [dict(parts[start : start + size]) for start in range(0, len(parts), size)]
        self.text = digest([keys for keys, _ in parts]) + "".join(digest(*g.values()) for g in self._groups)

    def differences(self, other: str) -> dict[tree.Keys, Any]:
        """The values that turn the state whose digests are `other` into this one."""
        if other[:_WIDTH] != self.text[:_WIDTH]:
            return {(): self._state}
        found: dict[tree.Keys, Any] = {}
        for number, group in enumerate(self._groups, 1):
            place = slice(number * _WIDTH, (number + 1) * _WIDTH)
            if other[place] != self.text[place]:
                found |= group
        return found


def _parts(node: Any, keys: tree.Keys, to_open: set[tree.Keys]) -> Iterator[tuple[tree.Keys, Any]]:
    if keys in to_open:
        for key, child in tree.children(node):
            yield from _parts(child, (*keys, key), to_open)
    else:
        yield keys, node
