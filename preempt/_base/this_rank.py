"""Tells which rank this process is. Nothing here imports torch before the user's script has done so."""

from __future__ import annotations

import os
import sys

from preempt._base.launch_context import slurm_variables


def is_up() -> bool:
    """Whether the script has called `init_process_group`, and has not destroyed the group since."""
    dist = sys.modules.get("torch.distributed")
    if dist is None:
        return False
    return bool(dist.is_available() and dist.is_initialized())


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks. Without a process group, that is (0, 1)."""
    if not is_up():
        return 0, 1
    import torch.distributed as dist

    return dist.get_rank(), dist.get_world_size()


def likely_rank() -> int:
    """Return this process's rank. Before the group is up, guess it from the launcher's variables.

    Such a guess only tells reliably whether the rank is 0.
    """
    if is_up():
        return rank_and_size()[0]
    if os.environ.get("RANK", "").isdigit():
        return int(os.environ["RANK"])
    # No one number is enough: workers share their task's number, and Lightning's own launcher sets no RANK.
    local_rank = _number_or_zero(os.environ.get("LOCAL_RANK", ""))
    node_rank = _number_or_zero(os.environ.get("NODE_RANK", ""))
    return max(task(), local_rank, node_rank)


def task() -> int:
    """Return this process's number among the tasks that srun, or submitit's local executor, has started."""
    text = os.environ.get("SUBMITIT_LOCAL_GLOBALID") or slurm_variables().get("SLURM_PROCID", "")
    return _number_or_zero(text)


def _number_or_zero(text: str) -> int:
    return int(text) if text.isdigit() else 0
