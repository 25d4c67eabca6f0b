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

from preempt._base import storage_errors
from preempt._base.log import log
from preempt._checkpoint.files import sync
from preempt._checkpoint.manifest import FINAL, KEEP, MANIFEST, MILESTONE, NON_FINITE, OURS, Damaged, Manifest
from preempt.errors import CheckpointError, PreemptError

# `.preempt` is for a step whose plain name a folder of the user's has taken.
_CHECKPOINT = re.compile(r"step-(\d+)(?:\.preempt(?:-\d+)?|\.(previous|later)-(\d+))?", re.ASCII)
_PREVIOUS, _PLAIN, _LATER = range(3)
_ORDER = {"previous": _PREVIOUS, None: _PLAIN, "later": _LATER}
_SCRATCH = re.compile(r"\.preempt-(staging|trash|probe)-[0-9a-f]{16}")


@dataclass(frozen=True, order=True)
class Entry:
    step: int
    # Among saves of one step, the one with the higher order and number is the newer.
    order: int
    number: int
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
        names = os.listdir(path) if storage_errors.exists(path) else []
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # Reading it will say what is wrong. Passing over it could restart the run from zero.
    return MANIFEST in names or OURS in names


def entries(folder: Path) -> list[Entry]:
    """Our checkpoints, whole or not, newest first."""
    found = [
        Entry(int(match[1]), _ORDER[match[2]], int(match[3] or 0), path)
        for path in folder.iterdir()
        if (match := _CHECKPOINT.fullmatch(path.name)) and _is_ours(path)
    ]
    return sorted(found, reverse=True)


def _unused(folder: Path, stem: str, first: int = 1) -> Path:
    names = (folder / f"{stem}-{n}" for n in itertools.count(first))
    return next(path for path in names if not os.path.lexists(path))


def is_kept(path: Path) -> bool:
    return storage_errors.is_visible(path / KEEP)


def keep(path: Path, label: str) -> None:
    """From now on this checkpoint stays where it is. `label` says who has asked for it first."""
    if not is_kept(path):
        (path / KEEP).write_text(label)
        sync(path / KEEP)
        sync((path / KEEP).parent)


def kept(folder: Path) -> dict[Path, str]:
    """The label of each kept checkpoint, newest first."""
    return {entry.path: (entry.path / KEEP).read_text() for entry in entries(folder) if is_kept(entry.path)}


def _is_final(path: Path) -> bool:
    try:
        return FINAL in Manifest.read(path).info
    except Damaged:
        return False


def commit(staging: Path, step: int, info: Collection[str]) -> Path:
    """Make a complete staging folder the newest checkpoint of `step`, durably."""
    folder = staging.parent
    for inner, _, _ in os.walk(staging, topdown=False):
        sync(Path(inner))
    target = _free_newest_name(folder, step, is_final=FINAL in info)
    staging.rename(target)
    sync(folder)
    return target


def _free_newest_name(folder: Path, step: int, *, is_final: bool) -> Path:
    """A name that counts as newer than all other saves of `step`. It is the plain one where that can be."""
    same = [entry for entry in entries(folder) if entry.step == step]

    def next_name(word: str) -> Path:
        last = max((entry.number for entry in same if entry.order == _ORDER[word]), default=0)
        return _unused(folder, f"step-{step}.{word}", last + 1)

    def must_stay(entry: Entry) -> bool:
        return entry.order == _LATER or is_kept(entry.path) or (not is_final and _is_final(entry.path))

    in_the_way = [entry for entry in same if entry.order != _PREVIOUS]
    if any(map(must_stay, in_the_way)):
        return next_name("later")
    # A folder cannot be renamed over another, and NFS and Lustre cannot exchange two. So an earlier save
    # of this step moves to a name under which it still counts.
    for entry in in_the_way:
        entry.path.rename(next_name("previous"))
    target = folder / f"step-{step}"
    with contextlib.suppress(OSError):
        target.rmdir()  # Only if it is empty.
    return _unused(folder, f"step-{step}.preempt") if os.path.lexists(target) else target


def mark_damaged(path: Path) -> None:
    """Rename a damaged checkpoint so that it is never loaded or pruned, and the user can look at it."""
    path.rename(_unused(path.parent, f"{path.name}.damaged"))


def prune(
    newest: Path, step: int, keep: int, check_owner: Callable[[], None], in_use: Collection[Path] = ()
) -> None:
    """Remove all but `keep` checkpoints up to `step`, and earlier saves of one step. Never raises.

    Some stay in any case: those that are kept or `in_use`, the newest one with finite weights, and of each
    step the newest milestone and the newest final one.
    """
    steps = {step}
    try:
        info = Manifest.read(newest).info
        has_finite, roles = NON_FINITE not in info, _roles(step, info)
        for entry in entries(newest.parent):
            if entry.path == newest or entry.step > step or entry.path.is_symlink():
                continue
            try:
                manifest = Manifest.read(entry.path)
            except CheckpointError:
                continue  # It stays, since we cannot tell which of its files are ours.
            finite = NON_FINITE not in manifest.info
            is_recent = len(steps) < keep and entry.step not in steps
            new_roles = _roles(entry.step, manifest.info) - roles
            if is_recent or (finite and not has_finite) or new_roles or is_kept(entry.path):
                steps.add(entry.step)
                roles |= new_roles
                has_finite |= finite
            elif entry.path not in in_use:
                check_owner()
                _remove(entry.path, manifest)
    except (OSError, PreemptError) as error:
        log.warning("could not remove an old checkpoint from %s: %s", newest.parent, error)


def _roles(step: int, info: Collection[str]) -> set[tuple[int, str]]:
    return {(step, role) for role in (MILESTONE, FINAL) if role in info}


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
