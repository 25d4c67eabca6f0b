"""One order of DDP's gradient sums, from the first step on.

DDP lays its buckets out anew after its first step. From three ranks up, a gradient's place in its bucket
decides in which order the ranks' parts are added, so the first step of a resumed run would round
differently from the same step of an undisturbed one.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from preempt._log import log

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
    for candidate in tracked + gc.get_objects():
        if issubclass(type(candidate), DistributedDataParallel) and candidate not in _fixed:
            _fixed.add(candidate)
            _fix(candidate)


def _fix(ddp: Any) -> None:
    if not hasattr(ddp, "reducer") or getattr(ddp, "_use_python_reducer", False):
        return  # It has no buckets.
    if ddp.find_unused_parameters and not ddp.static_graph:
        return  # It keeps its first layout.
    try:
        if _can_rebuild(ddp):
            _reverse(ddp)
        elif ddp._has_rebuilt_buckets:
            return
        elif _has_run(ddp):
            raise RuntimeError("it has taken a step before resume(), and its hooks cannot be moved")
        # DDP takes this for the order in which the gradients came, and settles on it.
        ddp.reducer._push_all_rebuilt_params()
    except (AttributeError, TypeError, RuntimeError) as error:
        if dist.get_rank() == 0:
            log.warning(
                "cannot fix the gradient buckets of DDP(%s): %s. A resumed run may differ in the last bits; "
                "find_unused_parameters=True avoids that.",
                type(ddp.module).__name__,
                error,
            )


def _has_run(ddp: Any) -> bool:
    return any(ddp.reducer.get_backward_stats())


def _can_rebuild(ddp: Any) -> bool:
    """Whether all that was registered with the reducer can be registered with a new one."""
    builtin_hook = ddp._get_ddp_logging_data().get("comm_hook") and not ddp._comm_hooks
    in_backward = any(hasattr(parameter, "_in_backward_optimizers") for parameter in ddp.parameters())
    return not (builtin_hook or in_backward or ddp.mixed_precision or ddp._delay_all_reduce_params)


def _reverse(ddp: Any) -> None:
    """Replace the reducer by one that lists the parameters from last to first.

    Buckets are sent in order, and the last layer's gradients come first. In the model's own order nothing
    could be sent until the backward pass was over.
    """
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer  # Renamed.
    parameters, sparse = build()
    parameters, sparse = parameters[::-1], sparse[::-1]
    names = ddp._build_debug_param_to_name_mapping(parameters)
    old = ddp.reducer
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    old._remove_autograd_hooks()
    ddp._has_rebuilt_buckets = False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
