"""The checks that `resume()` makes for problems which would otherwise fail the first save, hours later."""

from __future__ import annotations

import shutil
import socket
from pathlib import Path

from preempt._base import storage_errors
from preempt._base.peers import Peers
from preempt._checkpoint.collective import run_together
from preempt._checkpoint.disk import folders, trust
from preempt._checkpoint.disk.files import naming
from preempt._checkpoint.encoding.safe_pickle import gc_paused
from preempt._checkpoint.save.capture import Capture
from preempt._checkpoint.save.saving import TrackedNames, check_same_objects
from preempt._checkpoint.tracking.tracked import Tracked
from preempt.errors import CheckpointError

_FILE_OF_RANK_0 = "first"


def check_state(folder: Path, peers: Peers, tracked: Tracked, *, will_load: bool) -> None:
    """Raise `CheckpointError` unless all ranks track the same names, and their state could be saved.

    This is a collective. We do not try to encode the state if a load is about to replace it, because the load
    checks the new state by itself.
    """

    def try_on_this_rank() -> TrackedNames:
        if not will_load:
            with gc_paused():
                Capture(tracked, None, trial=True)
        shared = [name for name, handler in tracked.items.items() if not tracked.is_saved_per_rank(handler)]
        return {"all": sorted(tracked.items), "shared": sorted(shared)}

    context = f"no checkpoint could be saved in {folder}"
    run_together(peers, "trial", context, try_on_this_rank, check_same_objects)


def check_folder(folder: Path, peers: Peers, pickled: str) -> None:
    """Raise `CheckpointError` unless every rank sees what rank 0 writes in `folder`, and can write there too.

    This is a collective. `pickled` names the objects that a resume will unpickle without restrictions, or is
    empty. If there are any, we must also be able to keep other users from writing to our files.
    """
    context = f"{folder} cannot hold checkpoints"

    def create_on_rank_0(_: object) -> tuple[str, str]:
        return _create_probe(folder, pickled).name, socket.gethostname()

    probe_name, host_of_rank_0 = run_together(
        peers, "probe", context, on_rank_0=create_on_rank_0, undo=lambda: folders.sweep(folder)
    )
    probe = folder / probe_name

    def read_and_write() -> None:
        is_visible = storage_errors.retry(lambda: storage_errors.wait_until_visible(probe / _FILE_OF_RANK_0))
        if not is_visible:
            raise CheckpointError(
                f"{socket.gethostname()} does not see what rank 0 wrote there on {host_of_rank_0}. "
                "Set dir to a folder on a file system that all nodes share."
            )
        _write_small_file(probe, str(peers.rank))

    def remove_probe(_: object = None) -> None:
        shutil.rmtree(probe, ignore_errors=True)

    run_together(peers, "shared", context, read_and_write, on_rank_0=remove_probe, undo=remove_probe)


def _create_probe(folder: Path, pickled: str) -> Path:
    """Make a scratch folder with one file in it, for the other ranks to look for. Return its path."""
    probe = folders.scratch(folder, "probe")
    try:
        _write_small_file(probe, _FILE_OF_RANK_0)
    except OSError:
        folders.sweep(folder)  # The disk may be full of the files of a save that was killed.
        _write_small_file(probe, _FILE_OF_RANK_0)
    if pickled:
        trust.protect(probe)
        if trust.objection(probe) is not None:
            raise CheckpointError(
                f"loading {pickled} can run code, and this file system cannot make a file writable for "
                "you alone, so no checkpoint would be loaded. Set dir to a folder on another one."
            )
    return probe


def _write_small_file(folder: Path, name: str) -> None:
    def write() -> None:
        folder.mkdir(exist_ok=True)
        with naming(folder / name):
            (folder / name).write_bytes(b"preempt\n")

    storage_errors.retry(write)
