"""Short values that change when an array, a generator or an opaque object does.

A script's dataset may be an array of many gigabytes, and a save must not read all of it. So a large array is
only sampled, unless the source writes into it by name. A tensor also has torch's count of its writes, which
misses only those that go through `.data` or through NumPy.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.codec import local_part
from preempt._checkpoint.digests import digest, digest_of_beginning, is_dense
from preempt._script.objects import is_a

SMALL_BYTES = 1 << 16
"""An array up to this size is read whole."""
_SAMPLES = 1024
_MOST_PICKLED_BYTES = 1 << 20
_MOST_PICKLED_ROWS = 10_000


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))


def size_of(array: Any) -> int:
    if not is_a(array, torch.Tensor):
        return int(array.nbytes)
    return int(array.numel() * array.element_size()) if has_data(array) else 0


def storage_of(tensor: Any) -> tuple[torch.device, int] | None:
    """Equal for the views of one piece of memory. None if that cannot be told."""
    local = local_part(tensor)
    if not is_dense(local) or local.is_meta or not local.numel():
        return None
    return local.device, local.untyped_storage().data_ptr()


def count_of_writes(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def of_array(array: Any, *, whole: bool) -> Any:
    if not is_a(array, torch.Tensor):
        return array.shape, _of_numpy(array, whole=whole)
    if not has_data(array):
        return None
    local = local_part(array).detach()
    if not is_dense(local):
        return count_of_writes(array)
    if not (whole or size_of(local) <= SMALL_BYTES):
        local = _sample(local.view(-1) if local.is_contiguous() else local)
    return count_of_writes(array), array.shape, _of_tensor(local)


def _of_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_cpu and tensor.dtype in (torch.float32, torch.int64) and not tensor.is_neg():
        return _of_numpy(tensor.numpy(), whole=True)  # Several times quicker for small ones.
    return digest(tensor)


def _of_numpy(array: Any, *, whole: bool) -> str:
    if array.nbytes <= SMALL_BYTES:
        return digest(array.tobytes())
    if whole:  # An array of objects counts by their addresses, since they may be large or have no pickle.
        return digest(array.tobytes() if array.dtype.hasobject else np.asarray(array))
    flat = array.reshape(-1) if array.flags.c_contiguous else array
    # A buffer that the script fills bit by bit has changed at its beginning, if anywhere.
    return digest(_sample(flat).tobytes() + array.flat[:_SAMPLES].tobytes())


def _sample(array: Any) -> Any:
    """A view of about `_SAMPLES` elements. The odd stride keeps them from lying in one column."""
    each = max(int(_SAMPLES ** (1 / array.ndim)), 2)
    return array[tuple(slice(None, None, length // each | 1) for length in array.shape)]


def generator_state(generator: Any) -> Any:
    if is_a(generator, np.random.Generator):
        return generator.bit_generator.state
    if is_a(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if is_a(generator, random.Random) else generator.get_state().numpy()


def set_generator_state(generator: Any, state: Any) -> None:
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif is_a(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(torch.tensor(state, device="cpu") if is_a(generator, torch.Generator) else state)


def of_generator(generator: Any) -> bytes:
    """Its whole state, which `rewind_generator` can put back."""
    return pickle.dumps(generator_state(generator))


def rewind_generator(generator: Any, fingerprint: bytes) -> None:
    set_generator_state(generator, pickle.loads(fingerprint))


def of_opaque(obj: Any) -> Any:
    """Of the beginning of its pickle, which is never stored. None if it cannot be pickled."""
    try:
        length = len(obj) if is_a(obj, Sized) else 0
        if length > _MOST_PICKLED_ROWS:
            return length, ""
        return length, digest_of_beginning(obj, _MOST_PICKLED_BYTES)
    except Exception:
        return None


def of_state_dict(obj: Any) -> str:
    try:
        return digest(obj.state_dict())
    except Exception:  # Some need arguments, or are not ready before their first use.
        return ""
