"""Whether a checkpoint can fit on the disk, judged without writing one.

The sizes here are lower bounds, so that a run whose checkpoints would fit is never refused. The free space is
what the file system reports. That follows a quota on a folder or project, but not one on a user.
"""

from __future__ import annotations

import dataclasses
import os
import resource
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from preempt._base.log import log, size_text
from preempt._checkpoint import tree
from preempt._checkpoint.codec import is_dtensor, local_part
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.kinds import Stateful
from preempt._checkpoint.refill import identity
from preempt._checkpoint.state import Tracked
from preempt.errors import CheckpointError


@dataclasses.dataclass
class Sizes:
    """Of one checkpoint, in bytes."""

    total: int = 0
    frozen: int = 0
    """The part of `total` that a checkpoint may share with the one before it."""
    largest_file: int = 0


def check(folder: Path, sizes: Sizes, *, present: int, keep: int) -> None:
    """Raise if the next checkpoint cannot be written, and warn if there is no room for `keep + 1`."""
    file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if file_limit != resource.RLIM_INFINITY and sizes.largest_file > file_limit:
        raise CheckpointError(
            f"a checkpoint has a file of at least {size_text(sizes.largest_file)}, but this process may "
            f"write only {size_text(file_limit)} to a file, so every save would fail. Raise that limit with "
            "`ulimit -f`."
        )
    free, wanted = _free_bytes(folder), max(keep + 1 - present, 1)
    each_later = sizes.total - sizes.frozen
    first = each_later if present else sizes.total
    if free is None or first + (wanted - 1) * each_later <= free:
        return
    facts = f"a checkpoint takes at least {size_text(first)}, and {folder} has {size_text(free)} free"
    if first > free:
        raise CheckpointError(
            f"{facts}, so every save would fail. Make room there, or set dir to a folder on another disk."
        )
    log.warning("%s, which is too little for %d more. Make room there, or lower keep.", facts, wanted)


def _free_bytes(folder: Path) -> int | None:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    if disk.f_blocks == 0:  # Mounted object stores report no size.
        return None
    return disk.f_frsize * (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail)


def sizes(tracked: Tracked) -> Sizes:
    """Collective if a `state_dict` is.

    Call this after a step, since an optimizer such as Adam has no state before its first one.
    """
    seen: set[object] = set()
    found, files = Sizes(), Counter[str]()
    weights = [(item.kind, weight) for item in tracked.items.values() for _, weight in item.weights()]
    frozen = {identity(weight) for _, weight in weights if not weight.requires_grad}
    trained = {identity(weight) for kind, weight in weights if kind == "optimizer"} - frozen
    for name, item in tracked.items.items():
        is_in_our_files = item.kind in ("module", "optimizer", "dict") and not item.needs_process_group
        own_file = "this rank's" if tracked.is_apart(name, item) else "shared"
        for tensor in _saved_tensors(item, is_in_our_files=is_in_our_files):
            memory = identity(tensor)
            size = 0 if memory in seen else _bytes(tensor)  # Tied weights count once.
            seen.add(memory)
            found.total += size
            if memory in frozen:
                found.frozen += size
            if is_dtensor(tensor):
                continue
            is_never_shared = item.kind == "optimizer" or memory in trained
            if is_in_our_files and is_never_shared:
                files[own_file] += size
            else:  # These may be spread over several files, but no tensor is split.
                found.largest_file = max(found.largest_file, size)
    found.largest_file = max([found.largest_file, *files.values()])
    return found


def _saved_tensors(item: Stateful, *, is_in_our_files: bool) -> Iterable[Any]:
    if is_in_our_files:
        return tree.find(item.get(), torch.is_tensor, by_samples=True).values()
    # A framework may leave out frozen weights, and any other object may be slow to give its state.
    trained = [weight for _, weight in item.weights() if weight.requires_grad]
    parts = item.saved_parts() if trained else ()
    states = [list(part.state.values()) for part in parts if isinstance(part, torch.optim.Optimizer)]
    return [*trained, *tree.find(states, torch.is_tensor).values()]


def _bytes(tensor: Any) -> int:
    local = local_part(tensor)
    if not is_dense(local) or local.is_meta:
        return 0
    if is_dtensor(tensor):
        return int(tensor.numel() * tensor.element_size())
    return int(min(local.nbytes, local.untyped_storage().nbytes()))
