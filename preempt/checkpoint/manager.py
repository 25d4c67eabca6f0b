"""The checkpoints of one run: restores the newest good one, and saves new ones.

A restore first checks that a save would work, so that a bad state or folder fails now and not hours later.
Then it verifies the checksums of the checkpoints, newest first, and loads the first whole one (`loading`).
A save goes through `saving`, either on the training thread or, from a copy in memory, on a thread of its own.
Every stage ends with an exchange between the ranks (`collective`), so all of them see the same result.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preempt._log import log
from preempt._peers import Peers
from preempt.checkpoint import folders, preflight
from preempt.checkpoint.collective import run_together
from preempt.checkpoint.loading import Load
from preempt.checkpoint.manifest import Damaged, Manifest
from preempt.checkpoint.memory import Arena
from preempt.checkpoint.saving import Hook, Save
from preempt.checkpoint.state import Tracked
from preempt.errors import CheckpointError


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

    All methods but `close` are collectives, and fail with the same `CheckpointError` on every rank.
    """

    def __init__(self, folder: Path, peers: Peers, *, keep: int) -> None:
        self._folder, self._peers, self._keep = folder, peers, keep
        self._arena = Arena()
        self._logged_no_room = False

    def restore(self, tracked: Tracked) -> Restored | None:
        """Check that saving will work, then load the newest good checkpoint. `None` if there is none."""
        folder, peers = self._folder, self._peers
        preflight.check_state(folder, peers, tracked)
        preflight.check_folder(folder, peers)
        names = run_together(
            peers,
            "list",
            f"could not read {folder}",
            on_rank_0=lambda _: [entry.path.name for entry in folders.entries(folder)],
        )
        restored, damaged = None, {}
        for path in (folder / name for name in names):
            if (damage := self._verify(path)) is None:
                restored = self._load(path, tracked)
                break
            damaged[path] = damage
            if peers.rank == 0:
                log.warning("skipping the damaged checkpoint %s: %s", path, damage)
        if damaged and restored is None:
            raise CheckpointError(
                f"no checkpoint in {folder} is readable: {'; '.join(damaged.values())}. "
                "To start again from step 0, remove them or choose another dir."
            )

        def tidy(_: object) -> None:
            folders.sweep(folder)
            for path in damaged:
                folders.mark_damaged(path)

        run_together(peers, "tidy", f"could not tidy {folder}", on_rank_0=tidy)
        return restored

    def _verify(self, path: Path) -> str | None:
        """What is damaged in a checkpoint, if anything. The ranks share the reading."""

        def work() -> str | None:
            try:
                manifest = Manifest.read(path)
                for name in manifest.share(self._peers.rank, self._peers.size):
                    manifest.verify(path, name)
            except Damaged as damage:
                return str(damage)
            return None

        found: str | None = run_together(
            self._peers, "verify", f"could not load {path}", work, lambda all: next(filter(None, all), None)
        )
        return found

    def _load(self, path: Path, tracked: Tracked) -> Restored:
        peers, context = self._peers, f"could not resume from {path}, which is left as it is"
        read: list[tuple[Manifest, Load]] = []

        def work() -> None:
            manifest = Manifest.read(path)
            read.append((manifest, Load(path, manifest, tracked, peers.rank, peers.size)))

        run_together(peers, "fit", context, work)
        manifest, load = read[0]
        run_together(peers, "load", context, load.apply)
        if manifest.world_size != peers.size and peers.rank == 0:
            log.warning(
                "the world size was %d and is now %d, so the run is no longer bit-exact",
                manifest.world_size,
                peers.size,
            )
        return Restored(
            path, manifest.step, manifest.world_size, manifest.info, load.private, tuple(manifest.objects)
        )

    def save(
        self, tracked: Tracked, *, step: int, info: dict[str, Any], private: Any, hooks: Sequence[Hook]
    ) -> Saved:
        """Write a checkpoint straight from the objects, and return once it is committed."""
        save = Save(self._folder, self._peers, step, None)
        save.take(tracked, private, hooks)
        return self._commit(save, step, info)

    def save_in_background(
        self, tracked: Tracked, *, step: int, info: dict[str, Any], private: Any, hooks: Sequence[Hook]
    ) -> Future[Saved]:
        """Copy the state, and write it on a thread; or write it now, where that cannot be.

        Until the future is done, the manager and its peers are the thread's.
        """
        future: Future[Saved] = Future()
        future.set_running_or_notify_cancel()
        save = Save(self._folder, self._peers, step, self._arena if self._peers.any_thread else None)
        info = json.loads(json.dumps(info))  # The caller's may change meanwhile.

        def commit() -> None:
            try:
                future.set_result(self._commit(save, step, info))
            except BaseException as error:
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
        path, size, seconds = save.commit(info, self._keep)
        return Saved(path, step, size, seconds)

    def close(self) -> None:
        """Free the memory that background saves copy into."""
        self._arena.free()
