"""Hashes of Python values and tensors. There are two kinds, for two purposes.

`digest` tells whether two values are equal, within one job. It reads every byte, and also the types and
shapes. It goes through pickle, whose bytes may change with the versions of Python and torch. So its results
must never be stored.

`stable_digest` gives the same result in every process and every release. Checkpoints and the run's folder
store its results, so its algorithm can never change.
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

from preempt._checkpoint.disk.transfer import host_memory
from preempt._torch import private_api as private

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""The types whose values cannot change and hold no other objects."""
_CHUNK = 16 << 20  # The most bytes that we copy at once, from a device or to make them contiguous.
# Later versions of this format record which objects are shared, and that differs between processes.
_MARSHAL_VERSION = 2


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether this is an ordinary tensor or parameter, whose data we can read from its storage.

    It is false for sparse, quantized and nested tensors, for subclasses such as DTensor, and for other
    values.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def memory_layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for two dense tensors that view the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def digest(value: Any) -> str:
    """Return 16 hex digits, which are equal only for equal values.

    A value that cannot be hashed gets random digits, so that it always counts as changed.
    """
    # Bytes and tensors have short cuts, because for small ones the pickler would take several times as long.
    if type(value) is bytes:
        return xxhash.xxh3_64_hexdigest(value)
    try:
        if is_dense(value):
            return digest_of_buffers(_bytes_of(value))
        return digest_of_beginning(value, math.inf)
    except Exception:
        return os.urandom(8).hex()


def digest_of_buffers(buffers: Iterable[Any]) -> str:
    """Return a hash of the bytes in these buffers. The types of the buffers do not count."""
    hasher = xxhash.xxh3_64()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def digest_of_beginning(value: Any, most_bytes: float) -> str:
    """Return a hash like `digest`, but stop after `most_bytes`. Raise if `value` cannot be pickled."""
    # The data of arrays and tensors has a limit of its own. With one limit, a large array would use it up
    # before the pickler had flushed the other fields from its buffer.
    fields = _HashingFile(most_bytes)
    arrays = _HashingFile(most_bytes)
    with contextlib.suppress(_ReadEnough):
        _HashingPickler(fields, arrays).dump(value)
    fields.hasher.update(arrays.hasher.digest())
    return fields.hasher.hexdigest()


class _ReadEnough(Exception):
    """A `_HashingFile` has reached its limit."""


class _HashingFile(io.RawIOBase):
    """A file that only hashes what is written to it, and raises `_ReadEnough` after `most_bytes`."""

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
    """Pickles a value into `fields`, but sends the data of its tensors and arrays to `arrays`.

    We cannot hash a tensor's own pickle. That has the tensor's address, and the whole storage of a view.
    """

    def __init__(self, fields: _HashingFile, arrays: _HashingFile) -> None:
        super().__init__(fields, protocol=5)
        self.fast = True  # Otherwise the bytes would depend on which equal values are also the same object.
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        """Hash the data of a tensor or an array, and return a tuple for the pickler to write in its place."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            with contextlib.suppress(_ReadEnough):
                self._arrays.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return tuple, ((value.dtype.str, value.shape),)
        if not issubclass(type(value), torch.Tensor):
            return NotImplemented  # The pickler goes on in its usual way.
        if is_dense(value):
            with contextlib.suppress(_ReadEnough):
                for piece in _bytes_of(value):
                    self._arrays.write(piece)
            return tuple, ()
        wrapped = private.wrapped_tensors(value)
        if wrapped is not None:  # It is of a subclass. The tensors inside it will come back to this method.
            return tuple, ((type(value).__qualname__, value.shape, *wrapped),)
        # It is sparse, quantized, or of a class that does not show its data. We hash what a save would write.
        saved = _HashingFile(math.inf)
        torch.save(value, saved)  # type: ignore[arg-type]
        return tuple, ((saved.hasher.digest(),),)


def _bytes_of(tensor: torch.Tensor) -> Iterator[bytes | memoryview]:
    """Yield a dense tensor's dtype and shape, and then its elements.

    Each piece is valid only until the next one is asked for.
    """
    yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    for chunk in _chunks(tensor):
        yield host_memory(chunk.data_ptr(), chunk.nbytes)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield contiguous tensors on the CPU, which together have the elements of `tensor` in order."""
    is_contiguous_on_cpu = tensor.is_cpu and tensor.is_contiguous()
    # With `is_conj` or `is_neg`, torch changes the values as it reads them, so we need a copy.
    if is_contiguous_on_cpu and not (tensor.is_conj() or tensor.is_neg()):
        yield tensor
        return
    tensor = tensor.detach()
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    if tensor.nbytes <= _CHUNK:
        yield torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    elif len(tensor) > 1:
        for piece in tensor.chunk(math.ceil(tensor.nbytes / _CHUNK)):
            yield from _chunks(piece)
    else:  # Its first dimension cannot be cut, so we cut the next one.
        yield from _chunks(tensor[0])


def stable_digest(value: Any) -> int:
    """Return a hash of 63 bits that is the same in every process and every release.

    An object of an unknown type counts as the name of its type. Stored checkpoints and fingerprints depend on
    these results, so do not change what `_feed` hashes.
    """
    hasher = xxhash.xxh64()
    _feed(hasher, value)
    return hasher.intdigest() >> 1


def _feed(hasher: xxhash.xxh64, value: Any) -> None:
    """Add `value` to the hash. This may run for each batch, so all cases are inline."""
    if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
        if value.is_meta or value.is_quantized:
            return
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.copy_(value.detach().reshape(-1))
        hasher.update(flat.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        hasher.update(value.tobytes())
    elif isinstance(value, Mapping):
        _feed(hasher, list(value.items()))
    elif isinstance(value, list | tuple):
        if set(map(type, value)) <= ATOMS:
            hasher.update(marshal.dumps(tuple(value), _MARSHAL_VERSION))
        else:
            for item in value:
                _feed(hasher, item)
    elif type(value) in ATOMS:
        hasher.update(marshal.dumps(value, _MARSHAL_VERSION))
    else:
        hasher.update(type(value).__name__.encode())
