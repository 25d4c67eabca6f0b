"""Which rank this process is. Nothing here imports torch before the user has."""

from __future__ import annotations

import os
import sys

from preempt._base.launch_context import slurm_variables


def is_up() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and bool(dist.is_available() and dist.is_initialized())


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks: (0, 1) with no group."""
    if not is_up():
        return 0, 1
    import torch.distributed as dist

    return dist.get_rank(), dist.get_world_size()


def likely_rank() -> int:
    """The rank, or before the group is up, the one that the launcher has promised."""
    if is_up():
        return rank_and_size()[0]
    if os.environ.get("RANK", "").isdigit():
        return int(os.environ["RANK"])
    # Workers share their task's number, and Lightning's own launcher sets no RANK. Only 0 has to be right.
    return max(task(), _number("LOCAL_RANK"), _number("NODE_RANK"))


def task() -> int:
    """This process's number among the tasks that srun, or submitit's local executor, has started."""
    text = os.environ.get("SUBMITIT_LOCAL_GLOBALID") or slurm_variables().get("SLURM_PROCID", "")
    return int(text) if text.isdigit() else 0


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0
