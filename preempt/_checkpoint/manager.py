"""The checkpoints of one run: restores the newest good one, and saves new ones.

A restore first checks that a save would work, so that a bad state or folder fails now and not hours later.
Then it verifies the checksums of the checkpoints, newest first, and loads the first whole one (`loading`).
A save goes through `saving`, either on the training thread or, from a copy in memory, on a thread of its own.
Every stage ends with an exchange between the ranks (`collective`), so all of them see the same result.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from preempt._base import storage_errors
from preempt._base.log import listed, log
from preempt._base.peers import Peers
from preempt._checkpoint import preflight
from preempt._checkpoint.collective import run_together
from preempt._checkpoint.disk import folders, trust
from preempt._checkpoint.disk.copy_buffer import CopyBuffer
from preempt._checkpoint.disk.files import failing_verification
from preempt._checkpoint.disk.hard_links import EarlierCheckpoint
from preempt._checkpoint.disk.manifest import MANIFEST, NON_FINITE, Damaged, Manifest
from preempt._checkpoint.encoding.safe_pickle import gc_paused
from preempt._checkpoint.load.loading import Load, check_names
from preempt._checkpoint.load.repair import repair
from preempt._checkpoint.save import disk_space, memory
from preempt._checkpoint.save.saving import Hook, Save
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError

# A save that meets a passing fault of the file system is tried this often, even if time is short.
_TRIES_IN_ANY_CASE = 3
# We warn once when the user has asked for this many checkpoints that are never pruned.
_MANY_KEPT = 5


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has been committed."""

    path: Path
    step: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Restored:
    """A checkpoint that has been loaded into the tracked objects."""

    path: Path
    step: int
    world_size: int
    """The number of ranks that wrote it."""
    info: dict[str, Any]
    """What `save` was given as `info`. It is the same for all ranks."""
    private: Any
    """What `save` was given as `private` on this rank, such as its position in the data."""
    objects: tuple[str, ...]
    """The names of the tracked objects."""


class _NonFiniteWeight(NamedTuple):
    """A weight that is NaN or infinite in the checkpoint of `step`."""

    step: int
    name: str


class CheckpointManager:
    """Saves to, and restores from, a folder that the caller has locked.

    All methods but `prune` and `close` are collectives, and fail with one `CheckpointError` on all ranks.
    Rank 0 calls `check_owner` before each change to the folder. It raises if another job has taken the lock.
    The newest `keep` checkpoints are not pruned, and neither are those that `in_use` returns.
    """

    def __init__(
        self,
        folder: Path,
        peers: Peers,
        *,
        keep: int,
        check_owner: Callable[[], None] = lambda: None,
        in_use: Callable[[], Collection[Path]] = tuple,
    ) -> None:
        self._folder = folder
        self._peers = peers
        self._keep = keep
        self._check_owner = check_owner
        self._in_use = in_use
        self._copy_buffer = CopyBuffer()
        self._earlier = EarlierCheckpoint()
        self._newest: tuple[Path, int] | None = None  # The path and the step of our last commit.
        self._non_finite: _NonFiniteWeight | None = None  # Set if the newest checkpoint has such a weight.
        self._logged_no_room = False
        self._logged_many_kept = False

    # Restoring.

    def restore(
        self, tracked: Tracked, *, pickled: Collection[str] = (), may_start_over: bool = False
    ) -> Restored | None:
        """Check that saving will work, and then load the newest checkpoint that is not damaged.

        Returns None if there is none. It is an error if all checkpoints are damaged, unless the run
        `may_start_over`. `pickled` names the objects that the caller is going to unpickle.
        """
        pickled_by_frameworks = [name for name, item in tracked.items.items() if item.loads_pickles]
        unrestricted = listed([*pickled, *pickled_by_frameworks])
        preflight.check_folder(self._folder, self._peers, unrestricted)
        paths = self._list_newest_first()
        preflight.check_state(self._folder, self._peers, tracked, will_load=bool(paths))

        restored = None
        damaged: dict[Path, str] = {}
        for path in paths:
            damage = self._verify(path)
            if damage is not None and self._repair(path, tracked):
                damage = self._verify(path)
            if damage is None:
                with gc_paused():
                    restored = self._load(path, tracked, unrestricted)
                break
            damaged[path] = damage
            if self._peers.rank == 0:
                log.warning("skipping the damaged checkpoint %s: %s", path, damage)

        all_are_damaged = bool(damaged) and restored is None
        if all_are_damaged and not may_start_over:
            raise CheckpointError(
                f"no checkpoint in {self._folder} is readable: {'; '.join(damaged.values())}. "
                "To start again from step 0, remove them or choose another dir."
            )
        self._mark_damaged(damaged)
        return restored

    def _list_newest_first(self) -> list[Path]:
        def list_names() -> list[str]:
            self._check_owner()
            # Remove unfinished saves first, so that a job that has lost the folder can commit nothing more.
            folders.sweep(self._folder)
            return [entry.path.name for entry in folders.entries(self._folder)]

        names = run_together(
            self._peers,
            "list",
            f"could not read {self._folder}",
            on_rank_0=lambda _: storage_errors.retry(list_names),
        )
        return [self._folder / name for name in names]

    def _mark_damaged(self, paths: Collection[Path]) -> None:
        def on_rank_0(_: object) -> None:
            for path in paths:
                self._check_owner()
                storage_errors.retry(functools.partial(folders.mark_damaged, path))

        run_together(self._peers, "tidy", f"could not tidy {self._folder}", on_rank_0=on_rank_0)

    def _verify(self, path: Path) -> str | None:
        """Say what is damaged in a checkpoint, or return None if it is whole. The ranks share the reading."""
        peers = self._peers
        context = f"could not load {path}"

        def check_that_all_files_exist() -> None:
            Manifest.read(path).check_names(path)

        def check_my_files() -> None:
            storage_errors.require_visible(path / MANIFEST)
            manifest = Manifest.read(path)
            names = manifest.share(peers.rank, peers.size)
            failed = failing_verification({path / name: manifest.files[name] for name in names})
            for name in names:
                if path / name in failed:
                    # This reads the file again, to tell damage from a fault of the file system.
                    manifest.verify(path, name)

        damage: str | None = run_together(
            peers, "names", context, on_rank_0=lambda _: _damage_found_by(check_that_all_files_exist)
        )
        if damage is None:
            damage = run_together(
                peers, "verify", context, lambda: _damage_found_by(check_my_files), _first_damage
            )
        return damage

    def _repair(self, path: Path, tracked: Tracked) -> bool:
        """Try to write damaged files of frozen weights again. Return whether any rank could do so."""

        def work() -> bool:
            self._check_owner()
            return repair(path, tracked, self._peers.rank)

        is_repaired: bool = run_together(self._peers, "repair", f"could not repair {path}", work, any)
        return is_repaired

    def _load(self, path: Path, tracked: Tracked, unrestricted: str) -> Restored:
        """Load a verified checkpoint. `unrestricted` names what will be unpickled without restrictions."""
        peers = self._peers
        context = f"could not resume from {path}, which is left as it is"
        # The result of a stage goes to rank 0, so this list keeps what must stay on this rank.
        opened: list[tuple[Manifest, Load]] = []

        def check_that_it_fits() -> memory.Room:
            if unrestricted and peers.rank == 0:
                trust.require(path, unrestricted)
            manifest = Manifest.read(path)
            check_names(manifest.objects, list(tracked.items))
            opened.append((manifest, Load(path, manifest, tracked, peers.rank, peers.size)))
            return memory.room()

        # No object is changed until every rank knows that the checkpoint fits its objects.
        spare_bytes = run_together(
            peers, "fit", context, lambda: storage_errors.retry(check_that_it_fits), memory.slack
        )
        manifest, load = opened[0]
        run_together(peers, "load", context, lambda: load.apply(spare_bytes))
        run_together(peers, "compare", context, load.verify, lambda ranks: _warn_of_mismatches(path, ranks))

        self._earlier.replace_by(path, manifest.files)
        self._note_non_finite(manifest.info.get(NON_FINITE), manifest.step, path)
        if manifest.world_size != peers.size and peers.rank == 0:
            log.warning(
                "the world size was %d and is now %d, so the run is no longer bit-exact",
                manifest.world_size,
                peers.size,
            )
        return Restored(
            path, manifest.step, manifest.world_size, manifest.info, load.private, tuple(manifest.objects)
        )

    def load_again(self, path: Path, tracked: Tracked) -> None:
        """Load some of the objects once more, from the checkpoint that `restore` has loaded.

        The ranks exchange nothing here, unless an object's own `load_state_dict` does.
        """

        def read() -> Load:
            return Load(path, Manifest.read(path), tracked, self._peers.rank, self._peers.size)

        storage_errors.retry(read).apply(0)

    # Saving.

    def save(
        self,
        tracked: Tracked,
        *,
        step: int,
        info: dict[str, Any],
        private: Any,
        hooks: Sequence[Hook],
        within_s: float = math.inf,
    ) -> Saved:
        """Write a checkpoint straight from the objects, and return once it is committed.

        After a fault of the file system that may pass, the save begins again, with its hooks. It does so as
        long as it can still end within `within_s` seconds.
        """
        deadline = time.monotonic() + within_s
        tries = 0
        while True:
            tries += 1
            began = time.monotonic()
            save = Save(self._folder, self._peers, step, None, self._check_owner, self._earlier)
            try:
                save.take(tracked, private, hooks)
                return self._commit(save, step, info)
            except storage_errors.StorageError as error:
                if tries > len(storage_errors.PAUSES_S):
                    raise
                pause_s = storage_errors.PAUSES_S[tries - 1]
                now = time.monotonic()
                next_try_would_end_at = now + pause_s + (now - began)
                may_try_again = tries < _TRIES_IN_ANY_CASE or next_try_would_end_at < deadline
                if not self._peers.gather_and_broadcast("checkpoint/again", may_try_again, all):
                    raise
                if self._peers.rank == 0:
                    log.warning("%s; trying again in %g s", error, pause_s)
            time.sleep(pause_s)

    def save_in_background(
        self,
        tracked: Tracked,
        *,
        step: int,
        info: dict[str, Any],
        private: Any,
        hooks: Sequence[Hook],
    ) -> Future[Saved]:
        """Copy the state, and write the copy on a thread while training goes on.

        The checkpoint is written at once if the copy does not fit in memory, or if only the training thread
        can reach the other ranks. Until the future is done, nobody else may use the manager or its peers.
        """
        future: Future[Saved] = Future()
        future.set_running_or_notify_cancel()
        copy_buffer = self._copy_buffer if self._peers.any_thread else None
        save = Save(self._folder, self._peers, step, copy_buffer, self._check_owner, self._earlier)
        info = json.loads(json.dumps(info))  # A copy, since the caller may change its dict meanwhile.

        def commit() -> None:
            try:
                future.set_result(self._commit(save, step, info))
            except BaseException as error:
                # The future is done already if a failure of the job has interrupted one of its callbacks.
                if not future.done():
                    future.set_exception(error)

        try:
            save.take(tracked, private, hooks)
            if save.in_background:
                threading.Thread(target=commit, name="preempt-save", daemon=True).start()
                return future
            self._copy_buffer.free()
            if copy_buffer is not None:
                self._log_no_room_once()
            future.set_result(self._commit(save, step, info))
        except BaseException as error:
            future.set_exception(error)
        return future

    def _log_no_room_once(self) -> None:
        if self._peers.rank == 0 and not self._logged_no_room:
            self._logged_no_room = True
            log.info("a copy of the state does not fit in memory, so training waits for periodic saves")

    def _commit(self, save: Save, step: int, info: dict[str, Any]) -> Saved:
        # We know of weights that are not tracked by name only once they have changed. Until then, a save of
        # the same step has the same non-finite weight as the checkpoint that was loaded.
        if self._non_finite is not None and self._non_finite.step == step and not save.knows_weights:
            save.non_finite = self._non_finite.name
        path, size, seconds = save.commit(info, self._prune_up_to)
        self._note_non_finite(save.non_finite, step, path)
        return Saved(path, step, size, seconds)

    # Keeping and pruning.

    def keep(self, path: Path, label: str) -> None:
        """Never move or prune this checkpoint. `find_kept` finds it by its `label`."""

        def on_rank_0(_: object) -> None:
            self._check_owner()
            storage_errors.retry(lambda: folders.keep(path, label))
            if self._logged_many_kept:
                return
            if len(storage_errors.retry(lambda: folders.kept(self._folder))) >= _MANY_KEPT:
                self._logged_many_kept = True
                log.warning(
                    "%s holds %d or more checkpoints that guard.save() or `preempt save` has asked for, and "
                    "those are never pruned. If you save only so that a stop loses no work, call "
                    "guard.save(keep=False).",
                    *(self._folder, _MANY_KEPT),
                )

        run_together(self._peers, "keep", f"could not keep {path}", on_rank_0=on_rank_0)

    def find_kept(self, label: str) -> Path | None:
        """The newest checkpoint that was kept with this `label`."""

        def on_rank_0(_: object) -> str | None:
            kept = storage_errors.retry(lambda: folders.kept(self._folder))
            for path, its_label in kept.items():
                if its_label == label:
                    return path.name
            return None

        name = run_together(self._peers, "kept", f"could not read {self._folder}", on_rank_0=on_rank_0)
        if name is None:
            return None
        return self._folder / str(name)

    def check_room(self, tracked: Tracked) -> None:
        """Raise on rank 0 if no checkpoint would fit on the disk. No rank waits for another.

        Call this after the first step, when the optimizers have made their state.
        """
        sizes = disk_space.sizes(tracked)
        if self._peers.rank == 0:
            present = len(storage_errors.retry(lambda: folders.entries(self._folder)))
            disk_space.check(self._folder, sizes, present=present, keep=self._keep)

    def _prune_up_to(self, path: Path, step: int) -> None:
        self._newest = path, step
        folders.prune(path, step, self._keep, self._check_owner, self._in_use())

    def prune(self) -> None:
        """Remove the old checkpoints that were still in use at the last commit. Only rank 0 calls this."""
        if self._newest is not None:
            self._prune_up_to(*self._newest)

    def _note_non_finite(self, name: str | None, step: int, path: Path) -> None:
        """Remember whether the newest checkpoint has a non-finite weight, and warn when the first one has."""
        if not name:
            self._non_finite = None
            return
        if self._non_finite is None and self._peers.rank == 0:
            log.warning(
                "%s has NaN or infinite values in %s. The last checkpoint with finite weights is kept: "
                "to go back to it, remove the later ones.",
                name,
                path,
            )
        self._non_finite = _NonFiniteWeight(step, name)

    def close(self) -> None:
        """Free the memory that background saves copy into."""
        self._copy_buffer.free()


def _damage_found_by(check: Callable[[], None]) -> str | None:
    try:
        storage_errors.retry(check)
    except Damaged as damage:
        return str(damage)
    return None


def _first_damage(damage_by_rank: list[str | None]) -> str | None:
    for damage in damage_by_rank:
        if damage is not None:
            return damage
    return None


def _warn_of_mismatches(path: Path, keys_by_rank: list[list[str]]) -> None:
    """Warn of values that differ from the saved ones after a load.

    That is no error, since an object may well leave out what does not matter, such as a clock.
    """
    ranks = [rank for rank, keys in enumerate(keys_by_rank) if keys]
    if not ranks:
        return
    distinct_keys = dict.fromkeys(itertools.chain.from_iterable(keys_by_rank))
    where = ""
    if len(ranks) < len(keys_by_rank):
        where = f" on rank {listed(ranks)}"
    log.warning(
        "after loading %s, %s is not what was saved%s. If training depends on that, the run is no longer "
        "exact: see that the object's load_state_dict restores it.",
        path,
        listed(distinct_keys),
        where,
    )
