"""Which accelerator is this rank's: for our collectives, for its generators, and for restored tensors.

It is chosen once, as the guard resumes. A rank that changed its mind would wait alone for a new NCCL
communicator. Nothing here imports torch until it is called, or creates a context on a device.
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
_for_collectives: dict[str, int] = {}


def choose(tensors: Iterable[torch.Tensor]) -> None:
    """Take the device that holds most of the tracked `tensors`, unless the script has set another."""
    held: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for tensor in tensors:
        if tensor.device.index is not None and not tensor.is_cpu:
            held[tensor.device.type][tensor.device.index] += tensor.numel()
    _own.clear()
    _for_collectives.clear()
    for kind, sizes in held.items():
        current = _current(kind)
        _own[kind] = _for_collectives[kind] = current if current and current in sizes else _largest(sizes)
    if (present := accelerator()) is not None:
        _own.setdefault(present, _current(present))


def accelerator() -> str | None:
    """The type of this machine's accelerators, such as "cuda", if it has any."""
    device = current_accelerator()
    return str(device.type) if device is not None and count(device.type) else None


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph. Reading a tensor or a generator would then fail."""
    device = current_accelerator()
    backend = None if device is None else _backend(device.type)
    if backend is None or not hasattr(backend, "is_current_stream_capturing"):
        return False
    # Asking before the script has used CUDA would start it, which a fork cannot inherit.
    return bool(backend.is_initialized() and backend.is_current_stream_capturing())


def count(kind: str) -> int:
    backend = _backend(kind)
    return len(getattr(backend, "default_generators", ())) or int(backend.device_count())


def own(kind: str) -> int:
    """The index of this rank's device. Other devices are stored by their distance from it."""
    return _own[kind] if kind in _own else _current(kind)


def distance(device: torch.device) -> int:
    return 0 if device.index is None else device.index - own(device.type)


def at(kind: str, distance: int = 0) -> torch.device:
    """Undoes `distance`, in a job whose ranks may have other devices, or fewer, or none."""
    import torch

    if kind != accelerator():
        return torch.device("cpu")
    index = own(kind) + distance
    return torch.device(kind, index if 0 <= index < count(kind) else own(kind))


def is_chosen(kind: str) -> bool:
    """Whether `for_collectives` has no need to guess."""
    return kind in _for_collectives


def for_collectives(kind: str) -> int:
    """If no tracked tensor has told, it goes by what the script has done by our first collective."""
    if kind not in _for_collectives:
        used = {index: _backend(kind).memory_allocated(index) for index in range(count(kind))}
        # A script that never calls set_device leaves every rank on device 0, which NCCL refuses.
        local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", ""))
        guess = int(local_rank) if local_rank.isdigit() and int(local_rank) in used else 0
        _for_collectives[kind] = _current(kind) or (_largest(used) if any(used.values()) else guess)
    return _for_collectives[kind]


def _largest(sizes: dict[int, int]) -> int:
    return max(sorted(sizes), key=sizes.__getitem__)


def _current(kind: str) -> int:
    """0 until the script has used its accelerator. Asking would start CUDA, which a fork cannot inherit."""
    backend = _backend(kind)
    return int(backend.current_device()) if getattr(backend, "is_initialized", lambda: True)() else 0


def _backend(kind: str) -> Any:
    import torch

    return torch.get_device_module(kind)
