"""Hides the differences between the supported releases of torch, which are 2.6 and later.

Each function names the releases that need it, so that it can be removed when we drop them. Where we can, we
look at what torch offers and not at its version number, since a nightly build or a vendor's build can have
any number. Nothing here imports torch until it is called.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from typing import Any

from preempt._base.patches import wrapped

_DTENSOR_RANDOM = "torch.distributed.tensor._random"


def current_accelerator() -> Any:
    """Return the accelerator that torch was built for, or None. In the latter case, 2.6 itself raises."""
    import torch

    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:
        return None


def new_connection(store: Any) -> Any:
    """Open another connection to the server or file of a `TCPStore` or `FileStore`. 2.8 added `clone`."""
    dist = importlib.import_module("torch.distributed")
    if hasattr(store, "clone"):
        return store.clone()
    if isinstance(store, dist.FileStore):
        return dist.FileStore(store.path)
    return dist.TCPStore(store.host, store.port, timeout=store.timeout, wait_for_workers=False)


def split_locally(whole: Any, mesh: Any, placements: Any) -> Any:
    """Make a DTensor from a tensor that every rank has in full, without sending it between the ranks.

    In 2.6, `distribute_tensor` always scatters the tensor of rank 0.
    """
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    replicated = DTensor.from_local(whole.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
    return replicated.redistribute(placements=placements)


def group_key(group: Any, name: str) -> str:
    """Return a name that all ranks of a process group have for it, and that no other group has.

    The group's own `name` is not enough. In 2.8 and 2.9, the groups that one split makes share a name.
    """
    import torch.distributed as dist

    return f"{name} of rank {dist.get_global_rank(group, 0)}"


def records_gloo_collectives() -> bool:
    """Whether torch should have a flight recorder for Gloo. Before 2.8, its absence needs no warning."""
    import torch

    return bool(torch.__version__ >= "2.8")  # This is a `TorchVersion`, which compares numbers and not text.


def dtensor_rng_states() -> dict[str, Any]:
    """Return a copy of the random states of DTensors, if they have any.

    Up to 2.8, DTensors draw from a state of their own, and not from the device's generator.
    """
    tracker = getattr(sys.modules.get(_DTENSOR_RANDOM), "_rng_tracker", None)
    states = getattr(tracker, "rng_states", {})
    return {name: state.clone() for name, state in states.items()}


def set_dtensor_rng_states(states: dict[str, Any]) -> None:
    """Restore a result of `dtensor_rng_states`. This does nothing in the releases after 2.8."""
    module = importlib.import_module(_DTENSOR_RANDOM)
    tracker_class = module.OffsetBasedRNGTracker
    if not hasattr(tracker_class, "rng_states"):
        return
    if module._rng_tracker is not None:
        module._rng_tracker.rng_states.update(states)
        return

    # torch makes the tracker at the first draw, and takes its state from the device. So we wait for that.
    def restore_after_init(init: Any, tracker: Any, /, *args: Any, **options: Any) -> None:
        patch.close()
        init(tracker, *args, **options)
        tracker.rng_states.update(states)

    patch = wrapped(tracker_class, "__init__", restore_after_init)
