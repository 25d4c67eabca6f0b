"""The checkpoints of one run: restores the newest good one, and saves new ones.

A restore first checks that a save would work, so that a bad state or folder fails now and not hours later.
Then it verifies the checksums of the checkpoints, newest first, and loads the first whole one (`loading`).
A save goes through `saving`, either on the training thread or, from a copy in memory, on a thread of its own.
Every stage ends with an exchange between the ranks (`collective`), so all of them see the same result.
"""

from __future__ import annotations

import functools
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._base.log import log
from preempt._base.peers import Peers
from preempt._checkpoint import folders, memory, preflight, room, trust
from preempt._checkpoint.arena import Arena
from preempt._checkpoint.collective import run_together
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.loading import Load, check_names
from preempt._checkpoint.manifest import MANIFEST, NON_FINITE, Damaged, Manifest
from preempt._checkpoint.mending import mend
from preempt._checkpoint.pickles import gc_paused
from preempt._checkpoint.saving import Hook, Save
from preempt._checkpoint.sharing import EarlierCheckpoint
from preempt._checkpoint.state import Tracked
from preempt.errors import CheckpointError

_TRIES_IN_ANY_CASE = 3
_MANY_KEPT = 5


@dataclass(frozen=True)
class Saved:
    path: Path
    step: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    world_size: int
    info: dict[str, Any]
    private: Any
    objects: tuple[str, ...]


class CheckpointManager:
    """Saves to, and restores from, a folder that the caller has locked.

    All methods but `prune` and `close` are collectives, and fail with one `CheckpointError` on all ranks.
    Rank 0 calls `check_owner` before each change to the folder. It raises if another job has taken the lock.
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
        self._in_use = in_use
        self._newest: tuple[Path, int] | None = None
        self._folder, self._peers, self._keep, self._check_owner = folder, peers, keep, check_owner
        self._arena, self._earlier = Arena(), EarlierCheckpoint()
        self._logged_no_room = self._logged_many_kept = False
        self._non_finite: tuple[int, str] | None = None  # The newest checkpoint's step, and such a weight.

    def restore(
        self, tracked: Tracked, *, pickled: Collection[str] = (), may_start_over: bool = False
    ) -> Restored | None:
        """Check that saving will work, then load the newest good checkpoint. `None` if there is none.

        `pickled` names what the caller is going to unpickle. It is an error if all checkpoints are damaged,
        unless the run `may_start_over`.
        """
        folder, peers = self._folder, self._peers
        of_frameworks = [name for name, item in tracked.items.items() if item.loads_pickles]
        unrestricted = listed([*pickled, *of_frameworks])
        preflight.check_folder(folder, peers, unrestricted)

        def find() -> list[str]:
            self._check_owner()
            folders.sweep(folder)  # First, so that a job that has lost the folder can commit nothing more.
            return [entry.path.name for entry in folders.entries(folder)]

        names = run_together(
            peers, "list", f"could not read {folder}", on_rank_0=lambda _: storage_errors.retry(find)
        )
        preflight.check_state(folder, peers, tracked, will_load=bool(names))
        restored, damaged = None, {}
        for path in (folder / name for name in names):
            damage = self._verify(path)
            if damage is not None and self._mend(path, tracked):
                damage = self._verify(path)
            if damage is None:
                with gc_paused():
                    restored = self._load(path, tracked, unrestricted)
                break
            damaged[path] = damage
            if peers.rank == 0:
                log.warning("skipping the damaged checkpoint %s: %s", path, damage)
        if damaged and restored is None and not may_start_over:
            raise CheckpointError(
                f"no checkpoint in {folder} is readable: {'; '.join(damaged.values())}. "
                "To start again from step 0, remove them or choose another dir."
            )

        def tidy(_: object) -> None:
            for path in damaged:
                self._check_owner()
                storage_errors.retry(functools.partial(folders.mark_damaged, path))

        run_together(peers, "tidy", f"could not tidy {folder}", on_rank_0=tidy)
        return restored

    def _verify(self, path: Path) -> str | None:
        """What is damaged in a checkpoint, if anything. The ranks share the reading."""

        peers, context = self._peers, f"could not load {path}"

        def damage_in(check: Callable[[], None]) -> str | None:
            try:
                storage_errors.retry(check)
            except Damaged as damage:
                return str(damage)
            return None

        def check_share() -> None:
            storage_errors.require_name(path / MANIFEST)
            manifest = Manifest.read(path)
            for name in manifest.share(peers.rank, peers.size):
                manifest.verify(path, name)

        found: str | None = run_together(
            peers,
            "names",
            context,
            on_rank_0=lambda _: damage_in(lambda: Manifest.read(path).check_names(path)),
        ) or run_together(
            peers,
            "verify",
            context,
            lambda: damage_in(check_share),
            lambda all: next(filter(None, all), None),
        )
        return found

    def _mend(self, path: Path, tracked: Tracked) -> bool:
        """Whether any damaged file could be written again."""

        def work() -> bool:
            self._check_owner()
            return mend(path, tracked, self._peers.rank)

        is_mended: bool = run_together(self._peers, "mend", f"could not mend {path}", work, any)
        return is_mended

    def _load(self, path: Path, tracked: Tracked, unrestricted: str) -> Restored:
        peers, context = self._peers, f"could not resume from {path}, which is left as it is"
        read: list[tuple[Manifest, Load]] = []

        def work() -> memory.Room:
            if unrestricted and peers.rank == 0:
                trust.require(path, unrestricted)
            manifest = Manifest.read(path)
            check_names(manifest.objects, list(tracked.items))
            read.append((manifest, Load(path, manifest, tracked, peers.rank, peers.size)))
            return memory.room()

        spare = run_together(peers, "fit", context, lambda: storage_errors.retry(work), memory.slack)
        manifest, load = read[0]
        run_together(peers, "load", context, lambda: load.apply(spare))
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
        """Load some of the objects that `restore` has loaded. Collective only if their own loading is."""

        def read() -> Load:
            return Load(path, Manifest.read(path), tracked, self._peers.rank, self._peers.size)

        storage_errors.retry(read).apply(0)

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

        After a passing fault the save begins again, hooks included, as long as it may still end `within_s`.
        """
        deadline, pauses = time.monotonic() + within_s, enumerate(storage_errors.PAUSES_S, 1)
        while True:
            began = time.monotonic()
            save = Save(self._folder, self._peers, step, None, self._check_owner, self._earlier)
            try:
                save.take(tracked, private, hooks)
                return self._commit(save, step, info)
            except storage_errors.StorageError as error:
                tries, pause_s = next(pauses, (0, 0.0))
                in_time = tries < _TRIES_IN_ANY_CASE or 2 * time.monotonic() - began + pause_s < deadline
                if not (tries and self._peers.gather_and_broadcast("checkpoint/again", in_time, all)):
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
        """Copy the state, and write it on a thread; or write it now, where that cannot be.

        Until the future is done, the manager and its peers are the thread's.
        """
        future: Future[Saved] = Future()
        future.set_running_or_notify_cancel()
        arena = self._arena if self._peers.any_thread else None
        save = Save(self._folder, self._peers, step, arena, self._check_owner, self._earlier)
        info = json.loads(json.dumps(info))  # The caller's may change meanwhile.

        def commit() -> None:
            try:
                future.set_result(self._commit(save, step, info))
            except BaseException as error:
                if not future.done():  # Else a failure of the job has interrupted one of its callbacks.
                    future.set_exception(error)

        try:
            save.take(tracked, private, hooks)
            if save.in_background:
                threading.Thread(target=commit, name="preempt-save", daemon=True).start()
                return future
            self._arena.free()
            if self._peers.any_thread and self._peers.rank == 0 and not self._logged_no_room:
                self._logged_no_room = True
                log.info("a copy of the state does not fit in memory, so training waits for periodic saves")
            future.set_result(self._commit(save, step, info))
        except BaseException as error:
            future.set_exception(error)
        return future

    def _commit(self, save: Save, step: int, info: dict[str, Any]) -> Saved:
        # Weights that are not tracked by name are known only once they have changed.
        if self._non_finite and self._non_finite[0] == step and not save.knows_weights:
            save.non_finite = self._non_finite[1]
        path, size, seconds = save.commit(info, self._prune_up_to)
        self._note_non_finite(save.non_finite, step, path)
        return Saved(path, step, size, seconds)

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
            return next((path.name for path, each in kept.items() if each == label), None)

        name = run_together(self._peers, "kept", f"could not read {self._folder}", on_rank_0=on_rank_0)
        return self._folder / name if name else None

    def check_room(self, tracked: Tracked) -> None:
        """After a step: raise if no checkpoint would fit on the disk. Only rank 0 raises, and none waits."""
        sizes = room.sizes(tracked)
        if self._peers.rank == 0:
            present = len(storage_errors.retry(lambda: folders.entries(self._folder)))
            room.check(self._folder, sizes, present=present, keep=self._keep)

    def _prune_up_to(self, path: Path, step: int) -> None:
        self._newest = path, step
        folders.prune(path, step, self._keep, self._check_owner, self._in_use())

    def prune(self) -> None:
        """On rank 0: remove what was still in use at the last commit."""
        if self._newest is not None:
            self._prune_up_to(*self._newest)

    def _note_non_finite(self, name: str | None, step: int, path: Path) -> None:
        if name and not self._non_finite and self._peers.rank == 0:
            log.warning(
                "%s has NaN or infinite values in %s. The last checkpoint with finite weights is kept: "
                "to go back to it, remove the later ones.",
                name,
                path,
            )
        self._non_finite = (step, name) if name else None

    def close(self) -> None:
        """Free the memory that background saves copy into."""
        self._arena.free()


def _warn_of_mismatches(path: Path, ranks: list[list[str]]) -> None:
    """No error, since an object may well leave out what does not matter, such as a clock."""
    if keys := dict.fromkeys(key for found in ranks for key in found):
        wrong = [rank for rank, found in enumerate(ranks) if found]
        log.warning(
            "after loading %s, %s is not what was saved%s. If training depends on that, the run is no longer "
            "exact: see that the object's load_state_dict restores it.",
            path,
            listed(keys),
            f" on rank {listed(wrong)}" if len(wrong) < len(ranks) else "",
        )
