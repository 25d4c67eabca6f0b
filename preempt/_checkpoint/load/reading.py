"""Reads a checkpoint outside a training, for `preempt.load` and `preempt export`.

There are no live objects to load into here, and no process group. One process reads the files of all ranks,
and gathers sharded tensors into whole ones on the CPU.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from preempt._base import storage_errors
from preempt._base.log import listed
from preempt._checkpoint.disk import folders
from preempt._checkpoint.disk.manifest import MANIFEST, Manifest
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import ShardedRef, decode
from preempt._checkpoint.formats import framework_weights, sharded, stored
from preempt._checkpoint.formats.archive import NotAllowed
from preempt._checkpoint.formats.contents import Contents
from preempt._checkpoint.formats.sharded import Piece, TensorInPieces
from preempt.errors import CheckpointError

MODEL = "model"
"""The name under which we offer the weights that Lightning, the Trainer or Accelerate has saved."""


def load(checkpoint: str | os.PathLike[str], name: str, *, rank: int = 0) -> Any:
    """Read the saved state of one object from a checkpoint.

    Call this to use a checkpoint outside its training, for example to evaluate the model. It is not a
    collective, so any single process can call it, with no process group and no GPU. It verifies the checksums
    of the whole checkpoint first, and changes no file.

    Args:
        checkpoint: The folder of a checkpoint, such as `run/step-300`.
        name: The keyword under which `guard.resume()` was given a dict, or an object with a `state_dict`.
            Under Lightning, the Hugging Face `Trainer` and Accelerate, `"model"` gives the model's weights.
        rank: The rank whose state you get, if the state differed between the ranks.

    Returns:
        The dict, or the object's `state_dict`. All tensors are on the CPU, and sharded tensors are gathered
        into whole ones. A module has the keys that it would have without DDP and `torch.compile`.

    Raises:
        PreemptError: If the folder is not a checkpoint or is damaged, if it has no such name or rank, or if
            the state cannot be read without its framework, as with DeepSpeed.

    Example:
        ::

            model.load_state_dict(preempt.load("run/step-300", "model"))
    """
    with opened(checkpoint, rank) as source:
        state = source.state(name)
        in_pieces = tree.find(state, lambda leaf: isinstance(leaf, ShardedRef | TensorInPieces))
        gathered = {keys: source.read(leaf) for keys, leaf in in_pieces.items()}
        return decode(tree.replace(state, gathered))


@contextlib.contextmanager
def opened(checkpoint: str | os.PathLike[str], rank: int) -> Iterator[OpenCheckpoint]:
    """Verify a checkpoint, and keep it open for the time of the block."""
    path = Path(checkpoint).expanduser()
    _check_is_checkpoint(path)
    manifest = storage_errors.retry(lambda: _verify(path))
    if type(rank) is not int or not 0 <= rank < manifest.world_size:
        raise CheckpointError(
            f"{path} has no rank {rank!r}. Choose a rank from 0 to {manifest.world_size - 1}."
        )
    source = OpenCheckpoint(path, manifest, rank)
    with contextlib.closing(source.contents):
        yield source


def _check_is_checkpoint(path: Path) -> None:
    """Explain the usual mistakes, such as giving the run's folder instead of one of its checkpoints."""
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}. Give the folder of a checkpoint, such as run/step-300.")
    if storage_errors.exists(path / MANIFEST):
        return
    inside = folders.entries(path)
    if inside:
        raise CheckpointError(
            f"{path} is no checkpoint. Give one of its checkpoints, such as {inside[0].path}."
        )
    raise CheckpointError(f"{path} is no checkpoint. It has no {MANIFEST}.")


def _verify(path: Path) -> Manifest:
    """Check the checksums of all files, and return the manifest."""
    manifest = Manifest.read(path)
    manifest.check_names(path)
    for name in manifest.files:
        manifest.verify(path, name)
    return manifest


class OpenCheckpoint:
    """A verified checkpoint. Where the ranks had different states, it gives those of `rank`."""

    def __init__(self, path: Path, manifest: Manifest, rank: int) -> None:
        self.path = path
        self._manifest = manifest
        self._rank = rank
        self.contents = Contents(path, manifest, in_part=True)
        all_notes = self.contents.of_rank(rank)["notes"]
        self._notes = {name: all_notes[name] for name in manifest.objects}  # Without the script's variables.

    def names(self, kind: str) -> list[str]:
        """Return the names of the objects of one kind, such as "module"."""
        return [name for name, notes in self._notes.items() if notes["kind"] == kind]

    def state(self, name: str) -> Any:
        """Return an object's state, still encoded. Use `read` to get the data of each tensor in it."""
        state = self._find(name)
        refused = tree.find(state, lambda leaf: isinstance(leaf, NotAllowed))
        if refused:
            keys, value = next(iter(refused.items()))
            raise CheckpointError(
                f"torch does not load {tree.spell((name, *keys))}, since the checkpoint has a class that is "
                "not allowed here. Call torch.serialization.add_safe_globals as the training did, and then "
                f"preempt.load(). torch says: {value.error}"
            )
        return state

    def read(self, leaf: Any) -> torch.Tensor:
        """Return the whole tensor that a leaf of a state stands for, on the CPU."""
        if not isinstance(leaf, ShardedRef | TensorInPieces):
            return stored.read(leaf)
        whole = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        if isinstance(leaf, ShardedRef):
            self.contents.fill(whole, leaf, self._rank)
            return whole
        origin = (0,) * whole.dim()
        if sharded.fill((origin, whole), leaf.pieces) < whole.numel():
            raise CheckpointError(f"{self.path} lacks a part of a sharded tensor")
        return whole

    def _find(self, name: str) -> Any:
        """Return the state of that name, from our own files or from a framework's."""
        accelerators = self.names("accelerator")
        if name in accelerators:
            return self._weights_of_framework(name, subfolders=[name])
        if name in self._notes:
            return self._state_of_tracked_object(name)
        if name == MODEL:  # A trainer writes into the checkpoint's own folder.
            return self._weights_of_framework(name, subfolders=["", *accelerators])
        raise self._unknown_name_error(name)

    def _state_of_tracked_object(self, name: str) -> Any:
        notes = self._notes[name]
        if notes["partitioned"]:
            return self.contents.merged_state(name)
        if notes.get("ranks_with_shards"):
            return self._state_of_fsdp1(name, notes.get("split_shapes", {}))
        self._refuse_deepspeed_files(f"deepspeed-{name}/")
        return self.contents.state(name, self._rank)

    def _weights_of_framework(self, name: str, subfolders: list[str]) -> Any:
        """Return the weights from the first of the subfolders that has any."""
        for subfolder in subfolders:
            state = framework_weights.find(self.path, self._manifest.files, subfolder, self.contents.reader)
            if state is not None:
                return state
        self._refuse_deepspeed_files("")
        if name in self._notes:
            raise CheckpointError(
                f"{self.path / name} has no weights that we can gather. Use accelerator.load_state()."
            )
        raise self._unknown_name_error(name)

    def _state_of_fsdp1(self, name: str, whole_shapes: dict[str, tuple[int, ...]]) -> Any:
        """Return the state of a module of which each rank has saved some rows of each weight."""
        if not whole_shapes:
            raise CheckpointError(
                f"{name} in {self.path} is in shards of FSDP1 whose places it does not record. Resume the "
                "run with the same number of ranks, and take a full state_dict there."
            )
        states = [self.contents.state(name, rank) for rank in range(self._manifest.world_size)]
        joined: dict[tree.Keys, Any] = {
            (key,): _join_rows([state[key] for state in states], shape) for key, shape in whole_shapes.items()
        }
        return tree.replace(states[self._rank], joined)

    def _refuse_deepspeed_files(self, prefix: str) -> None:
        """Raise if DeepSpeed has saved a model in the files whose names begin with `prefix`."""
        for name in self._manifest.files:
            if name.startswith(prefix) and name.endswith("model_states.pt"):
                raise CheckpointError(
                    f"the weights in {self.path} are in DeepSpeed's own format. Gather them with the "
                    "zero_to_fp32.py in that folder."
                )

    def _unknown_name_error(self, name: str) -> CheckpointError:
        known_names = listed([repr(each) for each in self._notes], 20) or "no object"
        return CheckpointError(
            f"{self.path} has nothing under the name {name!r}. It holds {known_names}. "
            "A name leads to a dict or to an object with a state_dict that was given to guard.resume(), so "
            f"put any other value into such a dict. Under a trainer the weights have the name {MODEL!r}."
        )


def _join_rows(shards: list[Any], shape: tuple[int, ...]) -> TensorInPieces:
    """Return the tensor of this `shape` whose rows FSDP1 has given to the ranks, in their order."""
    pieces = []
    rows_so_far = 0
    for shard in shards:
        # The last ranks may have no rows. With hybrid sharding, they have copies of the earlier ranks' rows.
        if rows_so_far < shape[0] and shard.shape[0] > 0:
            offsets = (rows_so_far,) + (0,) * (len(shape) - 1)
            pieces.append(Piece.of(offsets, shard))
            rows_so_far += shard.shape[0]
    return TensorInPieces(shape, shards[0].dtype, pieces)
