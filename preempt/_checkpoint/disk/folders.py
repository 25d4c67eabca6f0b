"""Finds, commits and prunes the checkpoint folders of a run. In a job, only rank 0 calls these functions.

A checkpoint appears by a rename, and disappears by a rename. So a kill at any instant leaves only complete
checkpoints, and scratch folders that the next attempt removes.

A checkpoint's name is usually `step-N`. There are other names for a step that is saved twice, or whose name
is taken:

- `step-N.previous-K` is an earlier save of the step, which has made way for a new `step-N`.
- `step-N.later-K` is a newer save of a step whose `step-N` must stay where it is.
- `step-N.preempt-K` takes the place of `step-N` if the user has a folder of that name.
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

from preempt._base import storage_errors
from preempt._base.log import log
from preempt._checkpoint.disk.files import sync
from preempt._checkpoint.disk.manifest import (
    FINAL,
    KEEP,
    MANIFEST,
    MILESTONE,
    NON_FINITE,
    OURS,
    Damaged,
    Manifest,
)
from preempt.errors import CheckpointError, PreemptError

_CHECKPOINT_NAME = re.compile(
    r"step-(?P<step>\d+)(?:\.preempt(?:-\d+)?|\.(?P<suffix>previous|later)-(?P<number>\d+))?", re.ASCII
)
_SCRATCH_NAME = re.compile(r"\.preempt-(staging|trash|probe)-[0-9a-f]{16}")
# The order of the saves of one step, from the oldest to the newest.
_PREVIOUS, _PLAIN, _LATER = range(3)
_ORDER_OF_SUFFIX = {"previous": _PREVIOUS, None: _PLAIN, "later": _LATER}


@dataclass(frozen=True, order=True)
class Entry:
    """One checkpoint folder. A newer checkpoint compares as greater."""

    step: int
    order: int
    """`_PREVIOUS`, `_PLAIN` or `_LATER`, by the suffix of the folder's name."""
    number: int
    """The number after "previous" or "later", and otherwise 0."""
    path: Path


# Finding checkpoints.


def entries(folder: Path) -> list[Entry]:
    """Return our checkpoints in a run's folder, newest first. Some of them may be damaged."""
    found = []
    for path in folder.iterdir():
        match = _CHECKPOINT_NAME.fullmatch(path.name)
        if match and _is_ours(path):
            order = _ORDER_OF_SUFFIX[match["suffix"]]
            found.append(Entry(int(match["step"]), order, int(match["number"] or 0), path))
    return sorted(found, reverse=True)


def _is_ours(path: Path) -> bool:
    """Return whether we have written this folder. The user's script may make `step-N` folders too."""
    try:
        if not storage_errors.exists(path):
            return False
        names = os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        # Reading the checkpoint will report what is wrong. If we skipped it, the run could restart from zero.
        return True
    return MANIFEST in names or OURS in names


def files_below(folder: Path) -> list[str]:
    """Return the relative names of all files and symbolic links below `folder`, sorted."""
    found = []
    with os.scandir(folder) as listing:
        for item in listing:
            if item.is_dir(follow_symlinks=False):
                found += [f"{item.name}/{name}" for name in files_below(Path(item.path))]
            else:
                found.append(item.name)
    return sorted(found)


# Scratch folders.


def scratch(folder: Path, purpose: str) -> Path:
    """Return a new path for a folder that `sweep` may remove. `purpose` is "staging", "trash" or "probe"."""
    return folder / f".preempt-{purpose}-{secrets.token_hex(8)}"


def sweep(folder: Path) -> None:
    """Remove the scratch folders that killed jobs have left behind."""
    for path in folder.iterdir():
        if _SCRATCH_NAME.fullmatch(path.name):
            # We rename it first. A job that has lost the run's folder may still be alive, and could otherwise
            # commit this staging folder while we have removed half of it.
            with contextlib.suppress(OSError):
                path = path.rename(scratch(folder, "trash"))
            shutil.rmtree(path, ignore_errors=True)


# Checkpoints that the user has asked for.


def keep(path: Path, label: str) -> None:
    """Mark a checkpoint so that it is never moved or pruned. `label` names who has asked for it first."""
    if not is_kept(path):
        marker = path / KEEP
        marker.write_text(label)
        sync(marker)
        sync(marker.parent)


def is_kept(path: Path) -> bool:
    return storage_errors.is_visible(path / KEEP)


def kept(folder: Path) -> dict[Path, str]:
    """Return the label of each checkpoint that `keep` has marked, newest first."""
    return {entry.path: (entry.path / KEEP).read_text() for entry in entries(folder) if is_kept(entry.path)}


# Committing.


def commit(staging: Path, step: int, info: Collection[str]) -> Path:
    """Make a complete staging folder the newest checkpoint of `step`, and return its new path.

    The files in it must have been synced. This syncs the folders, so the checkpoint then survives a crash.
    """
    folder = staging.parent
    for inner_folder, _, _ in os.walk(staging, topdown=False):
        sync(Path(inner_folder))
    target = _free_newest_name(folder, step, is_final=FINAL in info)
    staging.rename(target)
    sync(folder)
    return target


def _free_newest_name(folder: Path, step: int, *, is_final: bool) -> Path:
    """Return an unused name that counts as newer than all other saves of `step`. We prefer `step-N`."""
    same_step = [entry for entry in entries(folder) if entry.step == step]

    def next_name(suffix: str) -> Path:
        numbers = [entry.number for entry in same_step if entry.order == _ORDER_OF_SUFFIX[suffix]]
        return _unused_name(folder, f"step-{step}.{suffix}", max(numbers, default=0) + 1)

    in_the_way = [entry for entry in same_step if entry.order != _PREVIOUS]
    if any(_must_keep_its_name(entry, new_one_is_final=is_final) for entry in in_the_way):
        return next_name("later")
    # A folder cannot be renamed over another one, and NFS and Lustre cannot exchange two folders. So an
    # earlier save of this step moves to a name under which it can still be loaded.
    for entry in in_the_way:
        entry.path.rename(next_name("previous"))
    target = folder / f"step-{step}"
    with contextlib.suppress(OSError):
        target.rmdir()  # This works only for an empty folder.
    if os.path.lexists(target):  # It is the user's.
        return _unused_name(folder, f"step-{step}.preempt")
    return target


def _must_keep_its_name(entry: Entry, *, new_one_is_final: bool) -> bool:
    """Return whether an earlier save of a step must not make way for a new one."""
    if entry.order == _LATER or is_kept(entry.path):
        return True
    return not new_one_is_final and _is_final(entry.path)


def _is_final(path: Path) -> bool:
    try:
        return FINAL in Manifest.read(path).info
    except Damaged:
        return False


def _unused_name(folder: Path, stem: str, first_number: int = 1) -> Path:
    """Return the first path `<stem>-<number>` in `folder` that does not exist."""
    paths = (folder / f"{stem}-{number}" for number in itertools.count(first_number))
    return next(path for path in paths if not os.path.lexists(path))


def mark_damaged(path: Path) -> None:
    """Rename a damaged checkpoint, so that it is never loaded or pruned, and the user can look at it."""
    path.rename(_unused_name(path.parent, f"{path.name}.damaged"))


# Pruning.


class _Survivors:
    """Decides which checkpoints survive a pruning. Ask it about them from the newest to the oldest."""

    def __init__(self, keep: int, newest_step: int, newest_info: Collection[str]) -> None:
        self._keep = keep
        self._steps: set[int] = set()
        self._roles: set[tuple[int, str]] = set()
        self._has_finite_weights = False
        self.add(newest_step, newest_info)

    def needs(self, step: int, info: Collection[str]) -> bool:
        """Return whether this checkpoint has something that the newer survivors lack."""
        is_among_the_newest = len(self._steps) < self._keep and step not in self._steps
        is_newest_finite = NON_FINITE not in info and not self._has_finite_weights
        has_new_role = not _roles(step, info) <= self._roles
        return is_among_the_newest or is_newest_finite or has_new_role

    def add(self, step: int, info: Collection[str]) -> None:
        """Note that this checkpoint survives."""
        self._steps.add(step)
        self._roles |= _roles(step, info)
        if NON_FINITE not in info:
            self._has_finite_weights = True


def _roles(step: int, info: Collection[str]) -> set[tuple[int, str]]:
    """Return what a checkpoint is for its step: its milestone, its final checkpoint, both, or neither."""
    return {(step, role) for role in (MILESTONE, FINAL) if role in info}


def prune(
    newest: Path, step: int, keep: int, check_owner: Callable[[], None], in_use: Collection[Path] = ()
) -> None:
    """Remove old checkpoints, so that those of `keep` different steps are left. A failure is only logged.

    `newest` is the checkpoint of `step` that has just been committed. Some others stay in any case: those of
    higher steps, those that are marked as kept or are `in_use`, the newest one with finite weights, and for
    each step the newest milestone and the newest final checkpoint.

    We call `check_owner` before each removal. It raises if another job has taken over the run's folder.
    """
    try:
        survivors = _Survivors(keep, step, Manifest.read(newest).info)
        for entry in entries(newest.parent):
            is_older = entry.path != newest and entry.step <= step
            if not is_older or entry.path.is_symlink():  # A link is the user's, since we make none.
                continue
            try:
                manifest = Manifest.read(entry.path)
            except CheckpointError:
                continue  # It stays, since we cannot tell which of its files are ours.
            if survivors.needs(entry.step, manifest.info) or is_kept(entry.path):
                survivors.add(entry.step, manifest.info)
            elif entry.path not in in_use:
                check_owner()
                _remove(entry.path, manifest)
    except (OSError, PreemptError) as error:
        log.warning("could not remove an old checkpoint from %s: %s", newest.parent, error)


def _remove(path: Path, manifest: Manifest) -> None:
    """Remove the files that a checkpoint's manifest lists, and the folders that this leaves empty."""
    ours = {MANIFEST, *manifest.files, *manifest.links}
    present = files_below(path)
    if ours.issuperset(present):
        shutil.rmtree(path.rename(scratch(path.parent, "trash")))
        return
    # The user has added files since the save, such as evaluation results. Those stay where they are. The
    # manifest goes last, so that a later pruning can finish the work if we are killed.
    for name in sorted(ours.intersection(present), key=lambda name: name == MANIFEST):
        (path / name).unlink()
        with contextlib.suppress(OSError):
            os.removedirs((path / name).parent)  # It stops at the first folder that is not empty.
