"""Checksums: short values that change when an array, a generator or an opaque object does.

The baseline keeps a checksum of each such object, and a save compares it with a new one.

A script's dataset may be an array of many gigabytes, and a save must not read all of it. So a large array is
only sampled, unless the source writes into it by name. A tensor also has torch's count of its writes
(`_version`), which misses only the writes that go through `.data` or through NumPy.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.encoding.codec import local_part
from preempt._checkpoint.encoding.digests import digest, digest_of_beginning, is_dense
from preempt._script.introspection.objects import is_a

SMALL_BYTES = 1 << 16
"""An array up to this size is always read whole."""
_SAMPLES = 1024
"""About how many elements of a larger array are read."""
_MOST_PICKLED_BYTES = 1 << 20
_MOST_PICKLED_ROWS = 10_000


def has_data(tensor: torch.Tensor) -> bool:
    """False for a tensor on the meta device, and for a lazy parameter that has no shape yet."""
    return not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def size_of(array: Any) -> int:
    """The size of a tensor or a NumPy array, in bytes."""
    if not is_a(array, torch.Tensor):
        return int(array.nbytes)
    if not has_data(array):
        return 0
    return int(array.numel() * array.element_size())


def storage_of(tensor: Any) -> tuple[torch.device, int] | None:
    """A key that is equal for all views of one piece of memory. None if the tensor has no plain memory."""
    local = local_part(tensor)
    if not is_dense(local) or local.is_meta or not local.numel():
        return None
    return local.device, local.untyped_storage().data_ptr()


def count_of_writes(tensor: Any) -> int:
    """How often torch has changed the tensor in place. It does not count for inference tensors."""
    if tensor.is_inference():
        return 0
    return int(tensor._version)


def of_array(array: Any, *, whole: bool) -> Any:
    """The checksum of a tensor or a NumPy array. With `whole`, even a large one is read in full."""
    if not is_a(array, torch.Tensor):
        return array.shape, _of_numpy(array, whole=whole)
    if not has_data(array):
        return None
    local = local_part(array).detach()
    if not is_dense(local):
        return count_of_writes(array)
    if not whole and size_of(local) > SMALL_BYTES:
        if local.is_contiguous():
            local = local.view(-1)
        local = _sample(local)
    return count_of_writes(array), array.shape, _of_tensor(local)


def _of_tensor(tensor: torch.Tensor) -> str:
    # NumPy is several times quicker for small tensors, but it cannot take all of them.
    if tensor.is_cpu and tensor.dtype in (torch.float32, torch.int64) and not tensor.is_neg():
        return _of_numpy(tensor.numpy(), whole=True)
    return digest(tensor)


def _of_numpy(array: Any, *, whole: bool) -> str:
    """A digest of the array's bytes, or of a sample of them if it is large and not to be read `whole`."""
    if array.nbytes <= SMALL_BYTES:
        return digest(array.tobytes())
    if whole and array.dtype.hasobject:
        # Only the addresses of its objects count, since these may be large or have no pickle.
        return digest(array.tobytes())
    if whole:
        return digest(np.asarray(array))
    flat = array.reshape(-1) if array.flags.c_contiguous else array
    # The first elements are always read. A buffer that the script fills bit by bit changes there first.
    return digest(_sample(flat).tobytes() + array.flat[:_SAMPLES].tobytes())


def _sample(array: Any) -> Any:
    """A view of about `_SAMPLES` elements."""
    per_axis = max(int(_SAMPLES ** (1 / array.ndim)), 2)
    # `| 1` makes each stride odd. Otherwise all samples of a flattened matrix could lie in one column.
    return array[tuple(slice(None, None, length // per_axis | 1) for length in array.shape)]


def generator_state(generator: Any) -> Any:
    """The state of a random generator of NumPy, Python or torch, without any tensor in it."""
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    if is_a(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if is_a(generator, random.Random):
        return generator.getstate()
    return generator.get_state().numpy()


def set_generator_state(generator: Any, state: Any) -> None:
    """Give a generator a state from `generator_state`."""
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif is_a(generator, random.Random):
        generator.setstate(state)
    elif is_a(generator, torch.Generator):
        generator.set_state(torch.tensor(state, device="cpu"))
    else:
        generator.set_state(state)


def of_generator(generator: Any) -> bytes:
    """The checksum of a generator. It is the whole state, so `rewind_generator` can put it back."""
    return pickle.dumps(generator_state(generator))


def rewind_generator(generator: Any, checksum: bytes) -> None:
    """Give a generator the state that it had when `of_generator` gave this checksum."""
    set_generator_state(generator, pickle.loads(checksum))


def of_opaque(obj: Any) -> Any:
    """The checksum of an object that we cannot look into. None if it cannot be pickled.

    It is made from the length and from the beginning of the object's pickle. That pickle is never stored.
    """
    try:
        length = len(obj) if is_a(obj, Sized) else 0
        if length > _MOST_PICKLED_ROWS:
            return length, ""
        return length, digest_of_beginning(obj, _MOST_PICKLED_BYTES)
    except Exception:
        return None


def of_state_dict(obj: Any) -> str:
    """The checksum of an object's `state_dict()`. It is empty if that call fails."""
    try:
        return digest(obj.state_dict())
    except Exception:  # Some objects need arguments for it, or are not ready before their first use.
        return ""
