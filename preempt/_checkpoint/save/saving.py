"""One save, in four stages that all ranks go through together.

1. Open. The ranks report how much memory is free for copies, and rank 0 makes a staging folder.
2. Plan. Each rank runs the hooks and takes its state. Rank 0 checks that the ranks track the same objects,
   and decides whether the copies for a background save fit in memory.
3. Write. Rank 0 writes the state that the ranks share, and meanwhile sends its hashes to the other ranks.
   Those write only what differs from it. Files of frozen weights that have not changed are linked from the
   last checkpoint. In a background save the files go to memory, and training goes on after this stage.
4. Commit. Each rank syncs its files to disk. Rank 0 then writes the manifest, renames the staging folder to
   `step-N`, and prunes old checkpoints.

The checkpoint does not exist until that rename. So after a kill at any stage, the last checkpoint is intact.

What the ranks tell each other travels as JSON, so those messages are `TypedDict`s.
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
from typing import Any, NamedTuple, TypedDict

import torch

from preempt._base import threads
from preempt._base.peers import Peers
from preempt._checkpoint.collective import describe, run_together
from preempt._checkpoint.disk import folders, trust
from preempt._checkpoint.disk.copy_buffer import CopyBuffer
from preempt._checkpoint.disk.files import Writer, checksum, sync
from preempt._checkpoint.disk.hard_links import Checksum, EarlierCheckpoint
from preempt._checkpoint.disk.manifest import MANIFEST, NON_FINITE, OURS, Manifest
from preempt._checkpoint.encoding.safe_pickle import gc_paused
from preempt._checkpoint.formats import sharded
from preempt._checkpoint.save import memory
from preempt._checkpoint.save.capture import Capture, Differences
from preempt._checkpoint.save.differences import Digests
from preempt._checkpoint.save.non_finite import first_non_finite
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError

Hook = Callable[[Path], None]
"""A function that writes files of its own into the staging folder that it is given."""


class TrackedNames(TypedDict):
    """The sorted names of one rank's objects."""

    all: list[str]
    shared: list[str]
    """Those that the rank does not save as a state of its own."""


class _Opening(TypedDict):
    """Rank 0's answer in the first stage."""

    staging: str
    """The name of the staging folder."""
    share: int
    """The bytes of new memory that each rank may take for the files of its hooks."""


class _RankReport(TypedDict):
    """What each rank tells rank 0 in the second stage."""

    objects: TrackedNames
    written: list[str]
    """The files that the rank's hooks have written through our `Writer`, which knows their checksums."""
    has_dtensors: bool
    growth: int
    """The bytes of new memory that the rank needs for a background save."""


class _SavePlan(TypedDict):
    """Rank 0's answer in the second stage."""

    fits: bool
    """Whether the save goes on in the background."""
    slack: int
    """The bytes that each rank may take beyond its own estimate."""
    to_read: list[str]
    """The files that hooks have written in their own way. We must read those to get their checksums."""
    syncers: list[int]
    """One rank of each node, which syncs those files."""


class _RankResult(TypedDict):
    """What each rank tells rank 0 in the last stage."""

    checksums: dict[str, Checksum]
    non_finite: str | None


class _CommitResult(TypedDict):
    """Rank 0's answer in the last stage."""

    name: str
    bytes: int
    non_finite: str | None


class CommittedSave(NamedTuple):
    """The folder of a new checkpoint, its size, and the time since its save began."""

    path: Path
    bytes: int
    seconds: float


class Save:
    """One save on one rank. Every rank calls `take` and then `commit`.

    `take` must run on the training thread. Once it has returned, the save no longer needs the tracked
    objects, so `commit` may run on another thread while training goes on.

    Given a buffer, the files are copied into its memory if they fit, and `commit` writes them. Without one,
    `take` writes them to disk. Rank 0 calls `check_owner`, which raises if another job has taken the folder.
    """

    # Each of these is set by the stage that finds it out.
    _staging: Path
    _writer: Writer
    _plan: _SavePlan
    _object_names: list[str]
    _own_checksums: dict[str, Checksum]
    # These are set on rank 0 only.
    _rooms: list[memory.Room]
    _usual_mode: int  # The permissions that the staging folder gets back at the commit.
    _special_files: list[str]
    _ranks_with_dtensors: list[int]

    def __init__(
        self,
        folder: Path,
        peers: Peers,
        step: int,
        copy_buffer: CopyBuffer | None,
        check_owner: Callable[[], None],
        earlier: EarlierCheckpoint,
    ) -> None:
        self._folder = folder
        self._peers = peers
        self._step = step
        self._copy_buffer = copy_buffer
        self._check_owner = check_owner
        self._earlier = earlier
        self._started = time.monotonic()
        self._to_discard: Path | None = None  # On rank 0, the staging folder.
        self._write_error: Exception | None = None
        self._touched_before = 0  # The size of the copy buffer before this save.
        self._needed_bytes = 0  # An estimate of what this save needs of the copy buffer.
        self.in_background = copy_buffer is not None
        """After `take`: whether the files are in memory, so that `commit` should run on another thread."""
        self.knows_weights = False
        """After `take`: whether this rank had any weights to look at for NaN and infinity."""
        self.non_finite: str | None = None
        """The name of a weight that is NaN or infinite: after `take` on this rank, after `commit` on any."""

    def take(self, tracked: Tracked, private: Any, hooks: Sequence[Hook]) -> None:
        """Run the hooks, and write the state or copy it. This is a collective, for the training thread.

        `private` is the guard's own state on this rank, such as its random generators.
        """
        self._open()
        capture = self._capture_and_plan(tracked, private, hooks)
        with gc_paused():
            self._write(capture, tracked.weights())

    def commit(self, info: dict[str, Any], prune: Callable[[Path, int], None]) -> CommittedSave:
        """Sync all files, and make the staging folder a checkpoint. This is a collective.

        `info` goes into the manifest. After the commit, rank 0 calls `prune` with the new folder and its
        step.
        """
        result: _CommitResult = self._run_together(
            "commit", self._finish_own_files, lambda results: self._commit_on_rank_0(results, info, prune)
        )
        path = self._folder / result["name"]
        self.non_finite = result["non_finite"]
        self._earlier.replace_by(path, self._own_checksums, self._writer.shared_bytes)
        return CommittedSave(path, result["bytes"], time.monotonic() - self._started)

    def _run_together(
        self, topic: str, work: Callable[[], Any], on_rank_0: Callable[[list[Any]], Any]
    ) -> Any:
        """Run one stage. If it fails on any rank, rank 0 removes the staging folder, and all ranks raise."""
        context = f"could not save {self._folder / f'step-{self._step}'}"
        return run_together(self._peers, topic, context, work, on_rank_0, undo=self._discard)

    def _discard(self) -> None:
        if self._to_discard is not None:
            shutil.rmtree(self._to_discard, ignore_errors=True)

    # Stage 1: open.

    def _open(self) -> None:
        """Agree on the staging folder, and make this rank's `Writer` for it. This is a collective."""
        opening: _Opening = self._run_together(
            "open", lambda: memory.room(measure=self.in_background), self._open_on_rank_0
        )
        self._staging = self._folder / opening["staging"]
        self._writer = Writer(self._staging, self._earlier)
        if self._copy_buffer is not None:
            self._copy_buffer.reset()
            self._touched_before = self._copy_buffer.touched
            # Nobody knows yet how much the hooks will write, so each rank gets an even share of its node.
            self._writer.hold_in(self._copy_buffer, self._touched_before + opening["share"])

    def _open_on_rank_0(self, rooms: list[memory.Room]) -> _Opening:
        """Make the staging folder, and share out the free memory."""
        self._rooms = rooms
        self._check_owner()
        staging = folders.scratch(self._folder, "staging")
        self._to_discard = staging
        staging.mkdir(0o755)
        # Hooks and frameworks write with the user's umask. So no other user may enter the folder until the
        # commit has made their files private.
        self._usual_mode = stat.S_IMODE(staging.stat().st_mode)
        _try_chmod(staging, self._usual_mode & ~(stat.S_IRWXG | stat.S_IRWXO))
        return {"staging": staging.name, "share": memory.slack(rooms)}

    # Stage 2: plan.

    def _capture_and_plan(self, tracked: Tracked, private: Any, hooks: Sequence[Hook]) -> Capture:
        """Run the hooks, take the state, and agree on whether to copy it. Return this rank's state."""
        # The capture is not an attribute, because a background save must not keep the live tensors alive.
        capture: Capture | None = None

        def prepare() -> _RankReport:
            nonlocal capture
            hooks_of_handlers = [handler.write_files for handler in tracked.items.values()]
            errors = self._run_hooks([*hooks_of_handlers, *hooks])
            # We take the state even after an error, because a `state_dict` may be a collective too.
            try:
                with gc_paused():
                    capture = Capture(tracked, private)
            except CheckpointError as error:
                errors.append(error)
            if errors:
                raise errors[0]
            assert capture is not None
            return self._report(capture, sorted(tracked.items))

        self._plan = self._run_together("plan", prepare, self._plan_on_rank_0)
        assert capture is not None
        self._object_names = list(tracked.items)
        self.in_background = self._plan["fits"]
        if self._copy_buffer is not None and self.in_background:
            # Our estimate leaves out the values that differ from rank 0's. A file that would go over this
            # limit is written straight to disk.
            limit = max(self._copy_buffer.touched, self._needed_bytes) + self._plan["slack"]
            self._writer.hold_in(self._copy_buffer, limit)
        else:
            self._writer.hold_in(None)
        return capture

    def _run_hooks(self, hooks: Sequence[Hook]) -> list[CheckpointError]:
        """Run all hooks, and return their errors.

        We go on after an error, because the other ranks may wait for this one in a later hook.
        """
        errors = []
        with self._writer.current():
            for hook in hooks:
                try:
                    hook(self._staging)
                except Exception as cause:
                    name = getattr(hook, "__qualname__", hook)
                    error = CheckpointError(f"the hook {name} raised {describe(cause)}")
                    error.__cause__ = cause
                    errors.append(error)
        return errors

    def _report(self, capture: Capture, names: list[str]) -> _RankReport:
        """Return this rank's report, with an estimate of the memory that a copy of its state needs."""
        if self._copy_buffer is not None:
            state_bytes = capture.size(with_shared=self._peers.rank == 0)
            # The files that the last save has linked will probably be linked again, and need no copy.
            copied_bytes = max(state_bytes - self._earlier.shared_bytes, 0)
            self._needed_bytes = self._copy_buffer.used + copied_bytes
        return {
            "objects": {"all": names, "shared": sorted(capture.shared)},
            "written": self._writer.names(),
            "has_dtensors": capture.has_dtensors,
            "growth": max(0, self._needed_bytes - self._touched_before),
        }

    def _plan_on_rank_0(self, reports: list[_RankReport]) -> _SavePlan:
        """Check the ranks' objects and the hooks' files, and decide whether the copies fit in memory."""
        check_same_objects([report["objects"] for report in reports])
        written = Counter(name for report in reports for name in report["written"])
        present = folders.files_below(self._staging)
        _check_names_of_hook_files(written, os.listdir(self._staging))

        without_checksum = [name for name in present if name not in written]
        to_read = [name for name in without_checksum if _is_regular_file(self._staging / name)]
        self._special_files = sorted(set(without_checksum).difference(to_read))
        self._ranks_with_dtensors = [rank for rank, report in enumerate(reports) if report["has_dtensors"]]
        # Only the node that wrote a file can sync it, and we do not know which node that was.
        one_rank_of_host = {room["host"]: rank for rank, room in enumerate(self._rooms)}
        slack = memory.slack(self._rooms, [report["growth"] for report in reports])
        return {
            "fits": self._copy_buffer is not None and slack >= 0,
            "slack": slack,
            "to_read": to_read,
            "syncers": list(one_rank_of_host.values()),
        }

    # Stage 3: write.

    def _write(self, capture: Capture, weights: dict[str, torch.Tensor]) -> None:
        """Write this rank's state, or copy it into memory. This is a collective.

        An error in writing is not raised here. All ranks learn of it in `commit`.
        """
        rank = self._peers.rank
        inspection = self._start_inspection(capture, weights)
        try:
            if capture.has_dtensors:
                capture.pieces.write_report(self._writer, rank)
            if rank == 0:
                capture.shared_archive().write(self._writer)
                differences = {}
            else:
                differences = inspection.result()
            capture.own_archive(rank, differences).write(self._writer)
        except Exception as error:
            self._write_error = error
        inspection.result()  # Training must not go on while another thread reads the weights.

    def _start_inspection(self, capture: Capture, weights: dict[str, torch.Tensor]) -> Future[Differences]:
        """Run `_inspect`. Rank 0 does not need the result for its writing, so it uses a thread if it can."""
        inspection = Future[Differences]()

        def inspect() -> None:
            try:
                inspection.set_result(self._inspect(capture, weights))
            except BaseException as error:
                inspection.set_exception(error)

        # Another thread would read a device's memory without waiting for this thread's stream.
        is_on_cpu = capture.is_on_cpu and all(weight.is_cpu for weight in weights.values())
        can_use_a_thread = is_on_cpu and self._peers.any_thread
        if self._peers.rank == 0 and can_use_a_thread:
            threads.start("inspect", inspect)
        else:
            inspect()
        return inspection

    def _inspect(self, capture: Capture, weights: dict[str, torch.Tensor]) -> Differences:
        """Look for non-finite weights, and return the differences from rank 0. This is a collective."""
        differences = {}
        if self._peers.size > 1:
            differences = self._differences_from_rank_0(capture)
        self.non_finite = first_non_finite(weights)
        self.knows_weights = bool(weights)
        return differences

    def _differences_from_rank_0(self, capture: Capture) -> Differences:
        """Get rank 0's hashes, and return this rank's values that have other ones. This is a collective."""
        digests = {name: Digests(state) for name, state in capture.shared.items()}
        message = None
        if self._peers.rank == 0:
            message = {name: each.text for name, each in digests.items()}
        of_rank_0 = self._peers.gather_and_broadcast("checkpoint/digests", message, lambda sent: sent[0])
        differences = {name: each.differences(of_rank_0[name]) for name, each in digests.items()}
        return {name: values for name, values in differences.items() if values}

    # Stage 4: commit.

    def _finish_own_files(self) -> _RankResult:
        """Write the files that are still in memory, sync them, and return this rank's checksums."""
        if self._write_error is not None:
            raise self._write_error
        self._writer.hold_in(None)
        self._own_checksums = self._writer.finish()

        folder = self._writer.folder
        to_read = self._plan["to_read"]
        if self._peers.rank in self._plan["syncers"]:
            for name in to_read:
                sync(folder / name)
        own_share = to_read[self._peers.rank :: self._peers.size]
        checksums = self._own_checksums | {name: checksum(folder / name) for name in own_share}
        return {"checksums": checksums, "non_finite": self.non_finite}

    def _commit_on_rank_0(
        self, results: list[_RankResult], info: dict[str, Any], prune: Callable[[Path, int], None]
    ) -> _CommitResult:
        """Write the index of the shards and the manifest, rename the staging folder, and prune."""
        non_finite = next((result["non_finite"] for result in results if result["non_finite"]), None)
        if non_finite:
            info = {**info, NON_FINITE: non_finite}
        checksums: dict[str, Checksum] = {}
        for result in results:
            checksums.update(result["checksums"])
        if self._ranks_with_dtensors:
            index_writer = Writer(self._staging)
            sharded.write_index(index_writer, self._ranks_with_dtensors)
            checksums.update(index_writer.finish())

        manifest = Manifest(
            step=self._step,
            world_size=self._peers.size,
            objects=self._object_names,
            info=info,
            files=dict(sorted(checksums.items())),
            links=self._special_files,
        )
        manifest.write(self._staging)
        trust.protect(self._staging)
        _try_chmod(self._staging, self._usual_mode)
        # This job may be paused right after this check, while another job takes over the run's folder. That
        # job first removes our staging folder, so our commit then fails.
        self._check_owner()
        path = folders.commit(self._staging, self._step, info)
        prune(path, self._step)
        size = sum(file["bytes"] for file in checksums.values())
        return {"name": path.name, "bytes": size, "non_finite": non_finite}


def check_same_objects(ranks: list[TrackedNames]) -> None:
    """Raise unless all ranks track the same names, and mark the same ones with `per_rank`."""
    of_rank_0 = ranks[0]
    for rank, names in enumerate(ranks):
        if names["all"] != of_rank_0["all"]:
            raise CheckpointError(
                f"rank 0 tracks {of_rank_0['all']} and rank {rank} tracks {names['all']}. Pass the same "
                "names to resume() on every rank, with per_rank({}) where a rank has nothing."
            )
        marked_by_one = sorted(set(names["shared"]).symmetric_difference(of_rank_0["shared"]))
        if marked_by_one:
            raise CheckpointError(
                f"only one of ranks 0 and {rank} marks {marked_by_one} with per_rank. Mark it on all."
            )


def _check_names_of_hook_files(written: Counter[str], on_disk: list[str]) -> None:
    """Raise if a hook has used one of our names, or if several ranks have written the same file.

    `written` counts the ranks that have written each file through a `Writer`, which may still hold it in
    memory. `on_disk` has the entries of the staging folder.
    """
    for name in (*written, *on_disk):
        if name.split("/")[0] in (MANIFEST, OURS):
            raise CheckpointError(f"a hook wrote {name}, a name that the checkpoint needs. Choose another.")
        if written[name] > 1:
            raise CheckpointError(f"{written[name]} ranks wrote {name}. Write it on one, or add the rank.")


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _try_chmod(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        path.chmod(mode)
