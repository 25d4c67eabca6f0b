"""The checkpoint folders of a run: finding, committing and removing them. Only rank 0 comes here.

Every change is a rename, so that a kill at any instant leaves whole checkpoints and scratch folders.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from preempt._log import log
from preempt.checkpoint import storage
from preempt.checkpoint.files import sync
from preempt.checkpoint.manifest import MANIFEST, MILESTONE, NON_FINITE, OURS, Manifest
from preempt.errors import CheckpointError, PreemptError

# `.preempt` is for a step whose plain name a folder of the user's has taken.
_CHECKPOINT = re.compile(r"step-(\d+)(?:\.preempt(?:-\d+)?|\.previous-(\d+))?", re.ASCII)
_SCRATCH = re.compile(r"\.preempt-(staging|trash|probe)-[0-9a-f]{16}")


@dataclass(frozen=True, order=True)
class Entry:
    step: int
    age: float  # Among saves of one step, the higher is the newer.
    path: Path


def scratch(folder: Path, purpose: str) -> Path:
    """A new name for something that `sweep` may remove."""
    return folder / f".preempt-{purpose}-{secrets.token_hex(8)}"


def sweep(folder: Path) -> None:
    """Remove what killed jobs left half-written or half-removed."""
    for path in folder.iterdir():
        if _SCRATCH.fullmatch(path.name):
            # By a rename first: a job that has lost the folder may be alive, and about to commit this one.
            with contextlib.suppress(OSError):
                path = path.rename(scratch(folder, "trash"))
            shutil.rmtree(path, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    try:
        names = os.listdir(path) if storage.exists(path) else []
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # Reading it will say what is wrong. Passing over it could restart the run from zero.
    return MANIFEST in names or OURS in names


def entries(folder: Path) -> list[Entry]:
    """Our checkpoints, whole or not, newest first."""
    found = [
        Entry(int(match[1]), int(match[2]) if match[2] else float("inf"), path)
        for path in folder.iterdir()
        if (match := _CHECKPOINT.fullmatch(path.name)) and _is_ours(path)
    ]
    return sorted(found, reverse=True)


def _unused(folder: Path, stem: str, first: int = 1) -> Path:
    names = (folder / f"{stem}-{n}" for n in itertools.count(first))
    return next(path for path in names if not os.path.lexists(path))


def commit(staging: Path, step: int) -> Path:
    """Make a complete staging folder the newest checkpoint of `step`, durably."""
    folder = staging.parent
    for inner, _, _ in os.walk(staging, topdown=False):
        sync(Path(inner))
    # A folder cannot be renamed over another, and NFS and Lustre cannot exchange two. So an earlier save
    # of this step moves to a name under which it still counts.
    for entry in (same := [entry for entry in entries(folder) if entry.step == step]):
        if entry.age == float("inf"):
            last = max((int(other.age) for other in same if other.age != float("inf")), default=0)
            entry.path.rename(_unused(folder, f"step-{step}.previous", last + 1))
    target = folder / f"step-{step}"
    with contextlib.suppress(OSError):
        target.rmdir()  # Only if it is empty.
    if os.path.lexists(target):
        target = _unused(folder, f"step-{step}.preempt")
    staging.rename(target)
    sync(folder)
    return target


def mark_damaged(path: Path) -> None:
    """Rename a damaged checkpoint so that it is never loaded or pruned, and the user can look at it."""
    path.rename(_unused(path.parent, f"{path.name}.damaged"))


def prune(
    newest: Path, step: int, keep: int, check_owner: Callable[[], None], in_use: Collection[Path] = ()
) -> None:
    """Remove all but `keep` checkpoints up to `step`, and earlier saves of one step. Never raises.

    Milestones, those `in_use` and the newest one with finite weights stay in any case.
    """
    kept = {step}
    try:
        info = Manifest.read(newest).info
        has_finite, milestones = NON_FINITE not in info, {step} if MILESTONE in info else set()
        for entry in entries(newest.parent):
            if entry.path == newest or entry.step > step or entry.path.is_symlink():
                continue
            try:
                manifest = Manifest.read(entry.path)
            except CheckpointError:
                continue  # It stays, since we cannot tell which of its files are ours.
            finite = NON_FINITE not in manifest.info
            is_milestone = MILESTONE in manifest.info and entry.step not in milestones
            if (len(kept) < keep and entry.step not in kept) or (finite and not has_finite) or is_milestone:
                kept.add(entry.step)
                milestones.update([entry.step] if is_milestone else [])
                has_finite |= finite
            elif entry.path not in in_use:
                check_owner()
                _remove(entry.path, manifest)
    except (OSError, PreemptError) as error:
        log.warning("could not remove an old checkpoint from %s: %s", newest.parent, error)


def contents(folder: Path) -> list[str]:
    """Everything below `folder` but its real folders, by relative name."""
    found = []
    with os.scandir(folder) as listing:
        for item in listing:
            if item.is_dir(follow_symlinks=False):
                found += [f"{item.name}/{name}" for name in contents(Path(item.path))]
            else:
                found.append(item.name)
    return sorted(found)


def _remove(path: Path, manifest: Manifest) -> None:
    written = {MANIFEST, *manifest.files, *manifest.links}
    present = contents(path)
    if written.issuperset(present):
        shutil.rmtree(path.rename(scratch(path.parent, "trash")))
        return
    # The user has added files since, such as evaluation results. Those stay where they are.
    for name in sorted(written.intersection(present), key=lambda name: name == MANIFEST):
        (path / name).unlink()
        with contextlib.suppress(OSError):
            os.removedirs((path / name).parent)  # Stops at the first folder that is not empty.
