"""Checks at the start for what would otherwise fail the first save, hours later."""

from __future__ import annotations

import shutil
import socket
from pathlib import Path

from preempt._base import storage_errors
from preempt._base.peers import Peers
from preempt._checkpoint import folders, trust
from preempt._checkpoint.collective import run_together
from preempt._checkpoint.files import naming
from preempt._checkpoint.pickles import gc_paused
from preempt._checkpoint.saving import check_same_objects
from preempt._checkpoint.state import Capture, Tracked
from preempt.errors import CheckpointError


def check_state(folder: Path, peers: Peers, tracked: Tracked, *, will_load: bool) -> None:
    """Collective: the ranks track the same names, and their state could be saved.

    The state is not tried if a load is about to replace it. The load then looks at the new one.
    """

    def work() -> list[list[str]]:
        if not will_load:
            with gc_paused():
                Capture(tracked, None, trial=True)
        shared = [name for name, item in tracked.items.items() if not tracked.is_apart(name, item)]
        return [sorted(tracked.items), sorted(shared)]

    run_together(peers, "trial", f"no checkpoint could be saved in {folder}", work, check_same_objects)


def check_folder(folder: Path, peers: Peers, pickled: str) -> None:
    """Collective: every rank sees what rank 0 writes in `folder`, and can write there too.

    If anything is `pickled`, we must also be able to keep other users from writing to our files.
    """
    context = f"{folder} cannot hold checkpoints"

    def create(_: object) -> tuple[str, str]:
        probe = folders.scratch(folder, "probe")
        try:
            _write_in(probe, "first")
        except OSError:
            folders.sweep(folder)  # A save that was killed may be what fills the disk.
            _write_in(probe, "first")
        if pickled:
            trust.protect(probe)
            if trust.objection(probe) is not None:
                raise CheckpointError(
                    f"loading {pickled} can run code, and this file system cannot make a file writable for "
                    "you alone, so no checkpoint would be loaded. Set dir to a folder on another one."
                )
        return probe.name, socket.gethostname()

    name, host = run_together(peers, "probe", context, on_rank_0=create, undo=lambda: folders.sweep(folder))
    probe = folder / name

    def look() -> None:
        if not storage_errors.retry(lambda: storage_errors.wait_for_name(probe / "first")):
            raise CheckpointError(
                f"{socket.gethostname()} does not see what rank 0 wrote there on {host}. "
                "Set dir to a folder on a file system that all nodes share."
            )
        _write_in(probe, str(peers.rank))

    def remove(_: object = None) -> None:
        shutil.rmtree(probe, ignore_errors=True)

    run_together(peers, "shared", context, look, remove, remove)


def _write_in(folder: Path, name: str) -> None:
    def write() -> None:
        folder.mkdir(exist_ok=True)
        with naming(folder / name):
            (folder / name).write_bytes(b"preempt\n")

    storage_errors.retry(write)
