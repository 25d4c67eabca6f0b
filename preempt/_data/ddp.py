"""Makes DDP add up the gradients in the same order in every step, the first included.

DDP lays its buckets out anew after its first step. From three ranks up, a gradient's place in its bucket
decides in which order the ranks' parts are added, so the first step of a resumed run would round
differently from the same step of an undisturbed one. So every attempt fixes the layout before it trains.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from preempt._base.log import log
from preempt._script.data import instances_of
from preempt._torch import private_api as private
from preempt.errors import PreemptError

_fixed: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def fix_buckets(objects: Iterable[object]) -> None:
    """Give every DDP model in this process its final bucket layout before its next step.

    Every rank calls this, in fresh and resumed runs alike. It sends nothing: DDP does, in its next forward.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < 3:
        return  # Two numbers add up the same in either order.
    tracked: list[Any] = [
        part for obj in objects if isinstance(obj, torch.nn.Module) for part in obj.modules()
    ]
    # A module has no link to the DDP around it, and the user may have tracked only that, or nothing.
    for candidate in tracked + instances_of(DistributedDataParallel):
        if _is_ddp(candidate) and candidate not in _fixed:
            _fixed.add(candidate)
            _fix(candidate)


def is_in_a_join(objects: Iterable[object]) -> bool:
    """Whether the script trains one of these under `model.join()`, which lets a rank run out of batches."""
    return any(map(private.has_joined, filter(_is_ddp, objects)))


def _is_ddp(obj: object) -> bool:
    return issubclass(type(obj), DistributedDataParallel)


def check_even_inputs(counts: list[int | None]) -> None:
    """`counts` has each rank's number of batches, or None where that is not known yet."""
    if len(set(counts) - {None}) > 1:
        raise PreemptError(
            f"the ranks have {', '.join(map(str, counts))} batches under join(). A rank that has run out "
            "takes no steps, so the ranks could not agree on one to stop at. Give all ranks equally many "
            "batches, as DistributedSampler does, or loop over guard.batches(loader, until_step=n)."
        )


def _fix(ddp: Any) -> None:
    if not private.has_buckets(ddp):
        return
    if ddp.find_unused_parameters and not ddp.static_graph:
        return  # Such a model keeps its first layout.
    if not private.DDP_BUCKETS.available(DDP=ddp):
        return
    if ddp.static_graph and not private.DDP_STATIC_GRAPH.available(DDP=ddp):
        return
    try:
        if private.can_replace_reducer(ddp):
            # Buckets are sent in order, and the last layer's gradients are ready first. In the model's own
            # order, nothing could be sent until the backward pass was over.
            private.reverse_reducer(ddp)
        elif private.has_final_buckets(ddp):
            return
        elif private.has_run_backward(ddp):
            raise RuntimeError("it has taken a step before resume(), and its hooks cannot be moved")
        private.keep_parameter_order(ddp)
    except (AttributeError, TypeError, RuntimeError) as error:  # A name may stay while its signature changes.
        if dist.get_rank() == 0:
            log.warning(
                "cannot fix the gradient buckets of DDP(%s): %s. A resumed run may differ in the last bits; "
                "find_unused_parameters=True avoids that.",
                type(ddp.module).__name__,
                error,
            )
