"""Decides which accelerator belongs to this rank.

We need that for our own collectives, for the device's random generator, and for restored tensors. The obvious
answer is `torch.cuda.current_device()`. But many scripts never call `set_device`, and only move their model
to `cuda:N`. So we look at where the tracked tensors are.

The device is chosen once, in `resume()`. A rank that changed its mind later would wait alone for a new NCCL
communicator. Nothing here imports torch until it is called, or creates a context on a device.

In this file, a `kind` is a type of device, such as "cuda".
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from preempt._torch.versions import current_accelerator

if TYPE_CHECKING:
    import torch

_own: dict[str, int] = {}
"""The index of this rank's device, by kind."""
_for_collectives: dict[str, int] = {}
"""The same for our collectives. If no tracked tensor is on a device, it is chosen at the first collective."""


def choose(tensors: Iterable[torch.Tensor]) -> None:
    """Choose the device that holds most of the tracked `tensors`.

    If the script has set another device that also holds some of them, that one is chosen.
    """
    elements: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for tensor in tensors:
        if tensor.device.index is not None and not tensor.is_cpu:
            elements[tensor.device.type][tensor.device.index] += tensor.numel()
    _own.clear()
    _for_collectives.clear()
    for kind, elements_by_index in elements.items():
        index = _current(kind)
        # Device 0 is the default, so it does not show that the script has set it.
        if index == 0 or index not in elements_by_index:
            index = _fullest(elements_by_index)
        _own[kind] = index
        _for_collectives[kind] = index
    machines_kind = accelerator()
    if machines_kind is not None:
        _own.setdefault(machines_kind, _current(machines_kind))


def accelerator() -> str | None:
    """Return the kind of this machine's accelerators, or None if it has none."""
    device = current_accelerator()
    if device is None or not count(device.type):
        return None
    return str(device.type)


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph. Reading a tensor or a generator would then fail."""
    device = current_accelerator()
    if device is None:
        return False
    backend = _backend(device.type)
    if not hasattr(backend, "is_current_stream_capturing"):
        return False
    # Asking before the script has used CUDA would start CUDA, and a forked child could then not use it.
    return bool(backend.is_initialized() and backend.is_current_stream_capturing())


def count(kind: str) -> int:
    """Return how many devices of this kind the process can see."""
    backend = _backend(kind)
    # Once the backend is in use, it has one generator for each device.
    generators = getattr(backend, "default_generators", ())
    return len(generators) or int(backend.device_count())


def own(kind: str) -> int:
    """Return the index of this rank's device."""
    return _own[kind] if kind in _own else _current(kind)


def distance(device: torch.device) -> int:
    """Return the index of `device`, counted from this rank's own device.

    A checkpoint stores this in place of the index, since a rank may have another GPU after a requeue.
    """
    if device.index is None:
        return 0
    return device.index - own(device.type)


def at(kind: str, distance: int = 0) -> torch.device:
    """Return the device for a stored `distance`.

    If this job has no such device, that is the rank's own device. If it has none of this kind, it is the CPU.
    """
    import torch

    if kind != accelerator():
        return torch.device("cpu")
    index = own(kind) + distance
    if not 0 <= index < count(kind):
        index = own(kind)
    return torch.device(kind, index)


def is_chosen(kind: str) -> bool:
    """Whether `for_collectives` knows its answer, and does not have to guess."""
    return kind in _for_collectives


def for_collectives(kind: str) -> int:
    """Return the index of the device for our collectives. It stays the same once it has been asked for."""
    if kind not in _for_collectives:
        _for_collectives[kind] = _guess_for_collectives(kind)
    return _for_collectives[kind]


def _guess_for_collectives(kind: str) -> int:
    """Go by what the script has done so far, since no tracked tensor is on a device of this kind."""
    allocated = {index: _backend(kind).memory_allocated(index) for index in range(count(kind))}
    current = _current(kind)
    if current != 0:
        return current
    if any(allocated.values()):
        return _fullest(allocated)
    # A script that never calls `set_device` leaves every rank on device 0, and NCCL refuses that.
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", ""))
    if local_rank.isdigit() and int(local_rank) in allocated:
        return int(local_rank)
    return 0


def _fullest(sizes: dict[int, int]) -> int:
    """Return the index with the largest size. Of several such indices, return the lowest."""
    return max(sorted(sizes), key=lambda index: sizes[index])


def _current(kind: str) -> int:
    """Return the index of torch's current device. It is 0 until the script has used its accelerator."""
    backend = _backend(kind)
    # Asking before that would start CUDA, and a forked child could then not use it.
    if hasattr(backend, "is_initialized") and not backend.is_initialized():
        return 0
    return int(backend.current_device())


def _backend(kind: str) -> Any:
    """Return torch's module for a kind of device, such as `torch.cuda`."""
    import torch

    return torch.get_device_module(kind)
