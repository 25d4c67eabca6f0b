"""Estimates whether a checkpoint will fit on the disk, without writing one.

The guard checks this after the first step, so that a job with a full disk fails at once, and not at its first
save. The estimated sizes are lower bounds, so that we never refuse a run whose checkpoints would fit.

The free space is what the file system reports. That reflects a quota on a folder or a project, but not a
quota on a user.
"""

from __future__ import annotations

import dataclasses
import os
import resource
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import torch

from preempt._base.log import log, size_text
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import is_dtensor, local_part
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.tracking.aliasing import memory_identity
from preempt._checkpoint.tracking.handlers import Stateful
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError


@dataclasses.dataclass
class Sizes:
    """Lower bounds for the sizes of one checkpoint, in bytes."""

    total: int = 0
    frozen: int = 0
    """The part of `total` that a checkpoint may share with the one before it."""
    largest_file: int = 0


def check(folder: Path, sizes: Sizes, *, present: int, keep: int) -> None:
    """Raise `CheckpointError` if the next checkpoint cannot be written, and warn if later ones will not fit.

    `present` is the number of checkpoints that `folder` has already. A run needs room for `keep + 1`, because
    an old checkpoint is pruned only after the new one has been committed.
    """
    _check_limit_on_file_size(sizes.largest_file)
    free = _free_bytes(folder)
    if free is None:
        return
    still_to_write = max(keep + 1 - present, 1)
    later_size = sizes.total - sizes.frozen  # Only the first checkpoint of a run writes the frozen weights.
    next_size = later_size if present else sizes.total
    needed = next_size + (still_to_write - 1) * later_size
    if needed <= free:
        return
    facts = f"a checkpoint takes at least {size_text(next_size)}, and {folder} has {size_text(free)} free"
    if next_size > free:
        raise CheckpointError(
            f"{facts}, so every save would fail. Make room there, or set dir to a folder on another disk."
        )
    log.warning("%s, which is too little for %d more. Make room there, or lower keep.", facts, still_to_write)


def _check_limit_on_file_size(largest_file: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and largest_file > limit:
        raise CheckpointError(
            f"a checkpoint has a file of at least {size_text(largest_file)}, but this process may "
            f"write only {size_text(limit)} to a file, so every save would fail. Raise that limit with "
            "`ulimit -f`."
        )


def _free_bytes(folder: Path) -> int | None:
    """Return the space that this user may still fill, or None if the file system does not tell."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    if disk.f_blocks == 0:  # Mounted object stores report no size.
        return None
    free_blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail  # Some blocks are reserved for root.
    return disk.f_frsize * free_blocks


def sizes(tracked: Tracked) -> Sizes:
    """Estimate the sizes of a checkpoint of these objects. This is a collective if any `state_dict` is one.

    Call this after a step, since an optimizer such as Adam has no state before its first step.
    """
    frozen, trained = _frozen_and_trained(tracked)
    found = Sizes()
    archive_sizes = Counter[bool]()
    seen: set[Hashable] = set()
    for handler in tracked.items.values():
        is_in_our_files = handler.kind in ("module", "optimizer", "dict") and not handler.needs_process_group
        # An object that is saved per rank goes to the rank's own file, and any other to the shared file.
        is_per_rank = tracked.is_saved_per_rank(handler)
        tensors = _tensors_of_state(handler) if is_in_our_files else _trained_tensors(handler)
        for tensor in tensors:
            memory = memory_identity(tensor)
            if memory in seen:  # Tied weights count once.
                continue
            seen.add(memory)
            size = _saved_bytes(tensor)
            found.total += size
            if memory in frozen:
                found.frozen += size
            if is_dtensor(tensor):  # It is spread over the files of several ranks.
                continue
            changes_at_every_step = handler.kind == "optimizer" or memory in trained
            if is_in_our_files and changes_at_every_step:
                archive_sizes[is_per_rank] += size
            else:  # Such tensors may be spread over several files, but no single one is split.
                found.largest_file = max(found.largest_file, size)
    found.largest_file = max([found.largest_file, *archive_sizes.values()])
    return found


def _frozen_and_trained(tracked: Tracked) -> tuple[set[Hashable], set[Hashable]]:
    """Return the memory of the weights that need no gradient, and of those that an optimizer trains."""
    frozen = set()
    in_an_optimizer = set()
    for handler in tracked.items.values():
        for _, weight in handler.weights():
            if not weight.requires_grad:
                frozen.add(memory_identity(weight))
            if handler.kind == "optimizer":
                in_an_optimizer.add(memory_identity(weight))
    return frozen, in_an_optimizer - frozen


def _tensors_of_state(handler: Stateful) -> Iterable[Any]:
    return tree.find(handler.get(), torch.is_tensor, by_samples=True).values()


def _trained_tensors(handler: Stateful) -> Iterable[Any]:
    """Return the trained weights of an object and the state of its optimizers, which are sure to be saved.

    We do not ask such an object for its whole state. That may be slow, and a framework may leave out the
    frozen weights when it saves.
    """
    trained = [weight for _, weight in handler.weights() if weight.requires_grad]
    if not trained:
        return []
    optimizers = [part for part in handler.saved_parts() if isinstance(part, torch.optim.Optimizer)]
    states = [list(optimizer.state.values()) for optimizer in optimizers]
    return [*trained, *tree.find(states, torch.is_tensor).values()]


def _saved_bytes(tensor: Any) -> int:
    """Return the bytes that all ranks together write for a tensor, or 0 if we cannot tell."""
    local = local_part(tensor)
    if not is_dense(local) or local.is_meta:
        return 0
    if is_dtensor(tensor):
        return int(tensor.numel() * tensor.element_size())
    return int(min(local.nbytes, local.untyped_storage().nbytes()))  # An expanded tensor has a small storage.
