"""Makes DDP add up the gradients in the same order in every step, also in the first one.

DDP sends the gradients in buckets, and it lays these buckets out anew after its first step. From three ranks
up, a gradient's place in its bucket decides in which order the ranks' parts are added. So the first step of a
resumed run would round differently from the same step of a run that was never stopped. To prevent that, every
attempt fixes the layout before it trains.

This module also has the check for DDP's `join()`, under which the ranks may take unequal numbers of steps.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from preempt._base.log import log
from preempt._script.introspection.data import instances_of
from preempt._torch import private_api as private
from preempt.errors import PreemptError

_already_fixed: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def fix_buckets(objects: Iterable[object]) -> None:
    """Give every DDP model in this process its final bucket layout before its next step.

    Every rank calls this, in new and resumed runs alike. It is no collective: the ranks agree on the layout
    inside DDP's next forward pass.
    """
    is_distributed = dist.is_available() and dist.is_initialized()
    if not is_distributed or dist.get_world_size() < 3:
        return  # Two numbers add up to the same bits in either order.
    candidates: list[Any] = []
    for obj in objects:
        if isinstance(obj, torch.nn.Module):
            candidates.extend(obj.modules())
    # The script may have tracked only the inner module, which has no link to the DDP around it, or nothing.
    candidates.extend(instances_of(DistributedDataParallel))
    for candidate in candidates:
        if _is_ddp(candidate) and candidate not in _already_fixed:
            _already_fixed.add(candidate)
            if _can_and_must_fix(candidate):
                _fix_or_warn(candidate)


def _is_ddp(obj: object) -> bool:
    return issubclass(type(obj), DistributedDataParallel)


def _can_and_must_fix(ddp: Any) -> bool:
    """Return whether this model would change its layout, and torch has the private names to prevent that."""
    if not private.has_buckets(ddp):
        return False
    if ddp.find_unused_parameters and not ddp.static_graph:
        return False  # Such a model keeps its first layout.
    if not private.DDP_BUCKETS.available(DDP=ddp):
        return False
    return not ddp.static_graph or private.DDP_STATIC_GRAPH.available(DDP=ddp)


def _fix_or_warn(ddp: Any) -> None:
    try:
        _fix_layout(ddp)
    except (AttributeError, TypeError, RuntimeError) as error:
        # A release of torch may keep a private name, and yet change its signature.
        if dist.get_rank() == 0:
            log.warning(
                "cannot fix the gradient buckets of DDP(%s): %s. A resumed run may differ in the last bits; "
                "find_unused_parameters=True avoids that.",
                type(ddp.module).__name__,
                error,
            )


def _fix_layout(ddp: Any) -> None:
    if private.can_replace_reducer(ddp):
        # DDP sends its buckets in order, and the last layer's gradients are ready first. If the buckets had
        # the model's own order, nothing could be sent until the backward pass was over.
        private.reverse_reducer(ddp)
    elif private.has_final_buckets(ddp):
        return
    elif private.has_run_backward(ddp):
        raise RuntimeError("it has taken a step before resume(), and its hooks cannot be moved")
    private.keep_parameter_order(ddp)


def is_in_a_join(objects: Iterable[object]) -> bool:
    """Return whether one of these is a DDP model under `join()`, which lets a rank run out of batches."""
    return any(_is_ddp(obj) and private.has_joined(obj) for obj in objects)


def check_even_inputs(counts: list[int | None]) -> None:
    """Raise `PreemptError` if the ranks have different numbers of batches.

    `counts` has each rank's number, or None for a rank whose number is not known yet.
    """
    known_counts = set(counts) - {None}
    if len(known_counts) > 1:
        raise PreemptError(
            f"the ranks have {', '.join(map(str, counts))} batches under join(). A rank that has run out "
            "takes no steps, so the ranks could not agree on one to stop at. Give all ranks equally many "
            "batches, as DistributedSampler does, or loop over guard.batches(loader, until_step=n)."
        )
