"""One save, in stages that all ranks go through together.

1. Open: rank 0 makes a staging folder, and the ranks say how much memory is free for copies.
2. Plan: each rank runs the hooks and takes its state. Rank 0 checks that the ranks agree on what they track,
   and decides whether the copies fit in memory.
3. Write: rank 0 writes the state that the ranks share, and meanwhile sends its digests. The others write
   only what differs from it. In a background save the files go to memory first, and training goes on after
   this stage. Files of frozen weights are linked from the last checkpoint, if they are the same (`sharing`).
4. Commit: each rank makes its files durable. Rank 0 then writes the manifest and renames the folder.

Until that rename the checkpoint does not exist, so a kill at any stage leaves the last one in force.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from preempt._base import threads
from preempt._base.peers import Peers
from preempt._checkpoint import folders, memory, sharded, tree, trust
from preempt._checkpoint.arena import Arena
from preempt._checkpoint.collective import describe, run_together
from preempt._checkpoint.differences import Digests
from preempt._checkpoint.files import Writer, checksum, sync
from preempt._checkpoint.manifest import MANIFEST, NON_FINITE, OURS, Manifest
from preempt._checkpoint.pickles import gc_paused
from preempt._checkpoint.sharing import EarlierCheckpoint
from preempt._checkpoint.state import Capture, Tracked
from preempt._checkpoint.weights import first_non_finite
from preempt.errors import CheckpointError

Hook = Callable[[Path], None]
Differences = dict[str, dict[tree.Keys, Any]]


class Save:
    """`take` runs on the training thread. Once it returns, `commit` needs none of the tracked objects."""

    def __init__(
        self,
        folder: Path,
        peers: Peers,
        step: int,
        arena: Arena | None,
        check_owner: Callable[[], None],
        earlier: EarlierCheckpoint,
    ) -> None:
        self._check_owner, self._earlier = check_owner, earlier
        self._folder, self._peers, self._step, self._arena = folder, peers, step, arena
        self._started = time.monotonic()
        self._staging: Path | None = None
        self._failure: Exception | None = None
        self.in_background = arena is not None
        self.knows_weights = False
        self.non_finite: str | None = None
        """A weight that is NaN or infinite: on this rank, and after the commit on any."""

    def _run_together(
        self, topic: str, work: Callable[[], Any], on_rank_0: Callable[[list[Any]], Any]
    ) -> Any:
        context = f"could not save {self._folder / f'step-{self._step}'}"
        return run_together(self._peers, topic, context, work, on_rank_0, self._discard)

    def _discard(self) -> None:
        if self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)

    def take(self, tracked: Tracked, private: Any, hooks: Sequence[Hook]) -> None:
        """Collective: run the hooks, then write the state, or copy it if this is a background save."""
        opened = self._run_together("open", lambda: memory.room(measure=self.in_background), self._open)
        self._staging = self._folder / opened["staging"]
        self._writer = writer = Writer(self._staging, self._earlier)
        if self._arena is not None:
            # Nobody knows yet how much the hooks will write, so each rank gets an even share of its node.
            self._arena.reset()
            writer.hold_in(self._arena, self._arena.touched + opened["share"])
        captured: list[Capture] = []  # Not an attribute: it must not keep tensors alive in the background.

        def prepare() -> dict[str, Any]:
            errors = self._run([*(item.write_files for item in tracked.items.values()), *hooks])
            try:
                with gc_paused():
                    captured.append(Capture(tracked, private))  # This may be a collective too.
            except CheckpointError as error:
                errors.append(error)
            if errors:
                raise errors[0]
            return self._report(captured[0], sorted(tracked.items))

        self._plan = self._run_together("plan", prepare, self._make_plan)
        self._objects = list(tracked.items)
        self.in_background = self._plan["fits"]
        # The estimate leaves out what turns out to differ from rank 0. A file that exceeds it goes to disk.
        if self._arena is not None and self.in_background:
            writer.hold_in(self._arena, max(self._arena.touched, self._need) + self._plan["slack"])
        else:
            writer.hold_in(None)
        with gc_paused():
            self._write(captured[0], tracked.weights())

    def _open(self, rooms: list[memory.Room]) -> dict[str, Any]:
        self._rooms, self._hosts = rooms, [room["host"] for room in rooms]
        self._check_owner()
        self._staging = folders.scratch(self._folder, "staging")
        self._staging.mkdir(0o755)
        # Hooks and frameworks write with the user's umask, so no other user may get in before the commit.
        self._mode = stat.S_IMODE(self._staging.stat().st_mode)
        self._set_mode(self._mode & ~(stat.S_IRWXG | stat.S_IRWXO))
        return {"staging": self._staging.name, "share": memory.slack(rooms)}

    def _set_mode(self, mode: int) -> None:
        assert self._staging is not None
        with contextlib.suppress(OSError):  # Some file systems have no permissions.
            self._staging.chmod(mode)

    def _run(self, hooks: Sequence[Hook]) -> list[CheckpointError]:
        """Run every hook, and return the errors. The other ranks may wait for this one in a later hook."""
        assert self._staging is not None
        errors = []
        self._touched = self._arena.touched if self._arena is not None else 0
        with self._writer.current():
            for hook in hooks:
                try:
                    hook(self._staging)
                except Exception as error:
                    name = getattr(hook, "__qualname__", hook)
                    errors.append(CheckpointError(f"the hook {name} raised {describe(error)}"))
                    errors[-1].__cause__ = error
        return errors

    def _report(self, capture: Capture, names: list[str]) -> dict[str, Any]:
        self._need = 0
        if self._arena is not None:
            size = capture.size(with_shared=self._peers.rank == 0)
            self._need = self._arena.used + max(size - self._earlier.shared_bytes, 0)
        return {
            "objects": [names, sorted(capture.shared)],
            "written": self._writer.names(),
            "sharded": capture.has_shards,
            "growth": max(0, self._need - self._touched),
        }

    def _make_plan(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        assert self._staging is not None
        check_same_objects([report["objects"] for report in reports])
        written = Counter(name for report in reports for name in report["written"])
        present = folders.contents(self._staging)
        for name in (*written, *os.listdir(self._staging)):
            if name.split("/")[0] in (MANIFEST, OURS):
                raise CheckpointError(
                    f"a hook wrote {name}, a name that the checkpoint needs. Choose another."
                )
            if written[name] > 1:
                raise CheckpointError(
                    f"{written[name]} ranks wrote {name}. Write it on one, or add the rank."
                )
        others = [name for name in present if name not in written]
        plain = [name for name in others if (p := self._staging / name).is_file() and not p.is_symlink()]
        self._links = sorted(set(others).difference(plain))
        self._sharding = [rank for rank, report in enumerate(reports) if report["sharded"]]
        slack = memory.slack(self._rooms, [report["growth"] for report in reports])
        return {
            "fits": self._arena is not None and slack >= 0,
            "slack": slack,
            "to_read": plain,
            # Only the node that wrote a file can sync it, and we do not know which one that was.
            "syncers": list({host: rank for rank, host in enumerate(self._hosts)}.values()),
        }

    def _write(self, capture: Capture, weights: dict[str, torch.Tensor]) -> None:
        """Collective. The other ranks learn of a failure in `commit`."""
        first, inspected = self._peers.rank == 0, Future[Differences]()

        def inspect() -> None:
            try:
                inspected.set_result(self._inspect(capture, weights))
            except BaseException as error:
                inspected.set_exception(error)

        # Another thread would read a device's memory without waiting for this thread's stream.
        on_cpu = capture.on_cpu and all(weight.is_cpu for weight in weights.values())
        if first and on_cpu and self._peers.any_thread:
            threads.start("inspect", inspect)
        else:
            inspect()
        try:
            if capture.has_shards:
                capture.shards.report(self._writer, self._peers.rank)
            if first:
                capture.shared_archive().write(self._writer)
            differences = {} if first else inspected.result()
            capture.own_archive(self._peers.rank, differences).write(self._writer)
        except Exception as error:
            self._failure = error
        inspected.result()

    def _inspect(self, capture: Capture, weights: dict[str, torch.Tensor]) -> Differences:
        """Collective: read all of the state, and return where it differs from rank 0's."""
        differences = {}
        if self._peers.size > 1:
            digests = {name: Digests(state) for name, state in capture.shared.items()}
            mine = {name: each.text for name, each in digests.items()} if self._peers.rank == 0 else None
            theirs = self._peers.gather_and_broadcast("checkpoint/digests", mine, lambda all: all[0])
            differences = {name: each.differences(theirs[name]) for name, each in digests.items()}
        self.knows_weights, self.non_finite = bool(weights), first_non_finite(weights)
        return {name: values for name, values in differences.items() if values}

    def commit(self, info: dict[str, Any], prune: Callable[[Path, int], None]) -> tuple[Path, int, float]:
        """Collective: make all files durable, commit and prune. Returns the folder, its size and the time."""

        def on_rank_0(reports: list[list[Any]]) -> tuple[str, int, str | None]:
            assert self._staging is not None
            parts = [sums for sums, _ in reports]
            non_finite = next((name for _, name in reports if name), None)
            if self._sharding:
                writer = Writer(self._staging)
                sharded.index(writer, self._sharding)
                parts.append(writer.finish())
            files = dict(sorted(item for part in parts for item in part.items()))
            facts = {**info, NON_FINITE: non_finite} if non_finite else info
            manifest = Manifest(self._step, self._peers.size, self._objects, facts, files, self._links)
            manifest.write(self._staging)
            trust.protect(self._staging)
            self._set_mode(self._mode)
            # If this job is paused right here, the one that takes the folder removes our staging folder.
            self._check_owner()
            path = folders.commit(self._staging, self._step, info)
            prune(path, self._step)
            return path.name, sum(file["bytes"] for file in files.values()), non_finite

        name, size, self.non_finite = self._run_together(
            "commit", lambda: (self._finish(), self.non_finite), on_rank_0
        )
        self._earlier.replace_by(self._folder / name, self._own_sums, self._writer.shared_bytes)
        return self._folder / name, size, time.monotonic() - self._started

    def _finish(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        folder, rank, to_read = self._writer.folder, self._peers.rank, self._plan["to_read"]
        self._writer.hold_in(None)
        sums = self._own_sums = self._writer.finish()
        if rank in self._plan["syncers"]:
            for name in to_read:
                sync(folder / name)
        return sums | {name: checksum(folder / name) for name in to_read[rank :: self._peers.size]}


def check_same_objects(ranks: list[list[list[str]]]) -> None:
    """Given each rank's tracked names, and those of them that are not per rank."""
    for rank, (names, shared) in enumerate(ranks):
        if names != ranks[0][0]:
            raise CheckpointError(
                f"rank 0 tracks {ranks[0][0]} and rank {rank} tracks {names}. Pass the same names to "
                "resume() on every rank, with per_rank({}) where a rank has nothing."
            )
        if odd := sorted(set(shared).symmetric_difference(ranks[0][1])):
            raise CheckpointError(
                f"only one of ranks 0 and {rank} marks {odd} with per_rank. Mark it on all."
            )
