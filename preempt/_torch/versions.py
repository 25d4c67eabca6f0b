"""Where the supported releases of torch, 2.6 and later, differ. Each function names those that need it.

Where we can, we look at what torch offers, since nightly and vendor builds have any version number.
Nothing here imports torch until it is called.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from preempt._base.patches import wrapped

_DTENSOR_RANDOM = "torch.distributed.tensor._random"


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def current_accelerator() -> Any:
    """None if torch was built for none, where 2.6 raises."""
    import torch

    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:
        return None


def new_connection(store: Any) -> Any:
    """To the server or file of a `TCPStore` or `FileStore`. 2.8 added `clone`."""
    dist = importlib.import_module("torch.distributed")
    if hasattr(store, "clone"):
        return store.clone()
    if isinstance(store, dist.FileStore):
        return dist.FileStore(store.path)
    return dist.TCPStore(store.host, store.port, timeout=store.timeout, wait_for_workers=False)


def split_locally(whole: Any, mesh: Any, placements: Any) -> Any:
    """A DTensor, from a tensor that every rank has. In 2.6 `distribute_tensor` always scatters rank 0's."""
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    if _takes(distribute_tensor, "src_data_rank"):
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    replicated = DTensor.from_local(whole.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
    return replicated.redistribute(placements=placements)


def group_key(group: Any, name: str) -> str:
    """The same on all its ranks, and on no others. In 2.8 and 2.9 the groups of one split share a name."""
    import torch.distributed as dist

    return f"{name} of rank {dist.get_global_rank(group, 0)}"


def records_gloo_collectives() -> bool:
    """The flight recorder knows Gloo from 2.8 on. Before, its absence is nothing to warn of."""
    import torch

    return bool(torch.__version__ >= "2.8")


def dtensor_rng_states() -> dict[str, Any]:
    """Up to 2.8, DTensors draw from a state of their own, and not from the device's generator."""
    tracker = getattr(sys.modules.get(_DTENSOR_RANDOM), "_rng_tracker", None)
    return {name: state.clone() for name, state in getattr(tracker, "rng_states", {}).items()}


def set_dtensor_rng_states(states: dict[str, Any]) -> None:
    """torch makes their holder at the first draw, and would then take the state from the device."""
    module = importlib.import_module(_DTENSOR_RANDOM)
    kind = module.OffsetBasedRNGTracker

    def make_once(make: Any, tracker: Any, /, *args: Any, **options: Any) -> None:
        patch.close()
        make(tracker, *args, **options)
        tracker.rng_states.update(states)

    if hasattr(kind, "rng_states") and module._rng_tracker is None:
        patch = wrapped(kind, "__init__", make_once)
    elif hasattr(kind, "rng_states"):
        module._rng_tracker.rng_states.update(states)
