"""The hashes of state.

`digest` tells whether two values are equal, within one job. It reads every byte, and also the types and
shapes. It goes through pickle, whose bytes may change with Python or torch, so its results are never stored.
What a checkpoint or a run's folder keeps comes from `stable_digest`, which therefore can never change.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import math
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from preempt._checkpoint.transfer import host_memory
from preempt._torch import private_api as private

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CHUNK = 16 << 20  # The most bytes that are copied at once, from a device or to put them in order.


def digest(value: Any) -> str:
    """16 hex digits, which are equal only for equal values. What cannot be hashed does not equal itself."""
    if type(value) is bytes:  # The pickler would take several times as long for a few bytes.
        return xxhash.xxh3_64_hexdigest(value)
    try:
        if is_dense(value):  # Likewise for a small tensor.
            return digest_of_buffers(_bytes_of(value))
        return digest_of_beginning(value, math.inf)
    except Exception:
        return os.urandom(8).hex()


def digest_of_buffers(buffers: Iterable[Any]) -> str:
    """Of their bytes alone, whatever their types are."""
    hasher = xxhash.xxh3_64()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def digest_of_beginning(value: Any, most_bytes: float) -> str:
    """Like `digest`, but it stops reading after `most_bytes`, and raises if the value cannot be pickled."""
    # The arrays have a limit of their own. Else a large one would hide the fields in the pickler's buffer.
    fields, arrays = _HashingFile(most_bytes), _HashingFile(most_bytes)
    with contextlib.suppress(_ReadEnough):
        _HashingPickler(fields, arrays).dump(value)
    fields.hasher.update(arrays.hasher.digest())
    return fields.hasher.hexdigest()


class _ReadEnough(Exception):
    pass


class _HashingFile(io.RawIOBase):
    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self.hasher = xxhash.xxh3_64()
        self._bytes_left = most_bytes

    def write(self, data: Any) -> int:
        view = pickle.PickleBuffer(data).raw()
        if len(view) >= self._bytes_left:
            self.hasher.update(view[: int(self._bytes_left)])
            self._bytes_left = 0
            raise _ReadEnough
        self.hasher.update(view)
        self._bytes_left -= len(view)
        return len(view)


class _HashingPickler(pickle.Pickler):
    """A tensor's own pickle would hold its address, and all of the storage that it is a view of."""

    def __init__(self, fields: _HashingFile, arrays: _HashingFile) -> None:
        super().__init__(fields, protocol=5)
        self.fast = True  # Else the bytes depend on which equal values are also one object.
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        """Hashes the data of a tensor or an array, and returns what is pickled in its place."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            with contextlib.suppress(_ReadEnough):
                self._arrays.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return tuple, ((value.dtype.str, value.shape),)
        if not issubclass(type(value), torch.Tensor):
            return NotImplemented
        if is_dense(value):
            with contextlib.suppress(_ReadEnough):
                for piece in _bytes_of(value):
                    self._arrays.write(piece)
            return tuple, ()
        wrapped = private.wrapped_tensors(value)
        if wrapped is not None:
            return tuple, ((type(value).__qualname__, value.shape, *wrapped),)
        # It is sparse, quantized, or of a class that does not show its data. We hash what a save would write.
        saved = _HashingFile(math.inf)
        torch.save(value, saved)  # type: ignore[arg-type]
        return tuple, ((saved.hasher.digest(),),)


def is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def memory_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two plain tensors that show the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes_of(tensor: torch.Tensor) -> Iterator[bytes | memoryview]:
    """Its type and shape, and then its elements. Each piece is good until the next is asked for."""
    yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    for chunk in _chunks(tensor):
        yield host_memory(chunk.data_ptr(), chunk.nbytes)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements in order, in contiguous tensors on the CPU."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor
        return
    tensor = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
    if tensor.nbytes <= _CHUNK:
        yield torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    else:
        for piece in tensor.chunk(-(-tensor.nbytes // _CHUNK)) if len(tensor) > 1 else tensor:
            yield from _chunks(piece)


def stable_digest(value: Any) -> int:
    """63 bits that are the same in every process and release. Its results are part of checkpoint format 1.

    An object of an unknown type counts as its type's name.
    """
    hasher = xxhash.xxh64()
    _feed(hasher, value)
    return hasher.intdigest() >> 1


def _feed(hasher: xxhash.xxh64, value: Any) -> None:
    if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
        if not (value.is_meta or value.is_quantized):
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(
                value.detach().reshape(-1)
            )
            hasher.update(flat.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        hasher.update(value.tobytes())
    elif isinstance(value, Mapping):
        _feed(hasher, list(value.items()))
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= ATOMS:
        for item in value:
            _feed(hasher, item)
    elif type(value) in ATOMS or isinstance(value, list | tuple):
        # Later versions of the format record which objects are shared, and that differs between processes.
        hasher.update(marshal.dumps(tuple(value) if isinstance(value, list | tuple) else value, 2))
    else:
        hasher.update(type(value).__name__.encode())
