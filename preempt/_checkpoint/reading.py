"""Reads a checkpoint outside a training: in one process, with no process group, and on the host."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from preempt._base import storage_errors
from preempt._checkpoint import folders, frameworks, sharded, stored, tree
from preempt._checkpoint.archive import NotAllowed
from preempt._checkpoint.codec import Sharded, decode
from preempt._checkpoint.contents import Contents
from preempt._checkpoint.frameworks import InPieces
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.manifest import MANIFEST, Manifest
from preempt._checkpoint.sharded import Piece
from preempt.errors import CheckpointError

MODEL = "model"
"""The name of the weights that Lightning, the Trainer or Accelerate has saved."""


def load(checkpoint: str | os.PathLike[str], name: str, *, rank: int = 0) -> Any:
    """Return the saved state of the object that was given to `guard.resume()` as `name`.

    Call this to use a checkpoint outside its training, as in
    `model.load_state_dict(preempt.load("run/step-300", "model"))`. It needs no process group. All tensors
    are on the CPU, sharded ones are gathered, and a module's keys are those without DDP and `torch.compile`.
    Under Lightning, the Trainer and Accelerate, the name "model" gives the model's weights. Where the ranks
    had different states, you get that of `rank`.

    Raises:
        PreemptError: If the folder is no checkpoint or is damaged, or if it has no such name or rank.
    """
    with opened(checkpoint, rank) as source:
        state = source.state(name)
        scattered = tree.find(state, lambda leaf: isinstance(leaf, Sharded | InPieces))
        state = tree.replace(state, {keys: source.read(leaf) for keys, leaf in scattered.items()})
        return decode(state)


class OpenCheckpoint:
    """A verified checkpoint, as one rank has saved it."""

    def __init__(self, path: Path, manifest: Manifest, rank: int) -> None:
        self.path, self._manifest, self._rank = path, manifest, rank
        self.contents = Contents(path, manifest, in_part=True)
        notes = self.contents.of_rank(rank)["notes"]
        self._notes = {name: notes[name] for name in manifest.objects}

    def names(self, kind: str) -> list[str]:
        """Those of the objects of one kind, such as "module"."""
        return [name for name, notes in self._notes.items() if notes["kind"] == kind]

    def state(self, name: str) -> Any:
        """Still encoded, and with its tensors still in the files."""
        state = self._find(name)
        for keys, value in tree.find(state, lambda leaf: isinstance(leaf, NotAllowed)).items():
            raise CheckpointError(
                f"torch does not load {tree.spell((name, *keys))}, since the checkpoint has a class that is "
                "not allowed here. Call torch.serialization.add_safe_globals as the training did, and then "
                f"preempt.load(). torch says: {value.error}"
            )
        return state

    def _find(self, name: str) -> Any:
        if name in self.names("accelerator"):
            return self._of_framework([name], name)
        if name not in self._notes:
            return self._of_framework(["", *self.names("accelerator")] if name == MODEL else [], name)
        notes = self._notes[name]
        if notes["partitioned"]:
            return self.contents.merged_state(name)
        if notes.get("ranks_with_shards"):
            return self._joined_rows(name, notes.get("split_shapes", {}))
        if self._has_deepspeed_files(f"deepspeed-{name}/"):
            raise self._deepspeed_error()
        return self.contents.state(name, self._rank)

    def read(self, leaf: Any) -> torch.Tensor:
        """The whole tensor that a leaf of a `state` stands for."""
        if not isinstance(leaf, Sharded | InPieces):
            return stored.read(leaf)
        whole = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        if isinstance(leaf, Sharded):
            self.contents.fill(whole, leaf, self._rank)
        elif sharded.fill(((0,) * whole.dim(), whole), leaf.pieces) < whole.numel():
            raise CheckpointError(f"{self.path} lacks a part of a sharded tensor")
        return whole

    def _of_framework(self, subfolders: list[str], name: str) -> Any:
        for subfolder in subfolders:
            state = frameworks.weights(self.path, self._manifest.files, subfolder, self.contents.reader)
            if state is not None:
                return state
        if subfolders and self._has_deepspeed_files(""):
            raise self._deepspeed_error()
        if name in self._notes:
            raise CheckpointError(
                f"{self.path / name} has no weights that we can gather. Use accelerator.load_state()."
            )
        raise CheckpointError(
            f"{self.path} has nothing under the name {name!r}. It holds "
            f"{listed([*map(repr, self._notes)], 20) or 'no object'}. A name leads to a dict or to an object "
            "with a state_dict that was given to guard.resume(), so put any other value into such a dict. "
            f"Under a trainer the weights have the name {MODEL!r}."
        )

    def _has_deepspeed_files(self, folder: str) -> bool:
        return any(
            each.startswith(folder) and each.endswith("model_states.pt") for each in self._manifest.files
        )

    def _deepspeed_error(self) -> CheckpointError:
        return CheckpointError(
            f"the weights in {self.path} are in DeepSpeed's own format. Gather them with the "
            "zero_to_fp32.py in that folder."
        )

    def _joined_rows(self, name: str, shapes: dict[str, tuple[int, ...]]) -> Any:
        """FSDP1 gives each rank some rows of each weight, in the order of the ranks."""
        if not shapes:
            raise CheckpointError(
                f"{name} in {self.path} is in shards of FSDP1 whose places it does not record. Resume the "
                "run with the same number of ranks, and take a full state_dict there."
            )
        ranks = [self.contents.state(name, rank) for rank in range(self._manifest.world_size)]
        joined: dict[tree.Keys, Any] = {}
        for key, shape in shapes.items():
            pieces, rows = [], 0
            for part in (state[key] for state in ranks):
                if rows < shape[0] and part.shape[0]:  # The later ranks may hold copies, or nothing.
                    pieces.append(Piece.of((rows, *[0] * len(shape[1:])), part))
                    rows += part.shape[0]
            joined[(key,)] = InPieces(shape, ranks[0][key].dtype, pieces)
        return tree.replace(ranks[self._rank], joined)


@contextlib.contextmanager
def opened(checkpoint: str | os.PathLike[str], rank: int) -> Iterator[OpenCheckpoint]:
    path = Path(checkpoint).expanduser()
    manifest = _verified(path)
    if type(rank) is not int or not 0 <= rank < manifest.world_size:
        raise CheckpointError(
            f"{path} has no rank {rank!r}. Choose a rank from 0 to {manifest.world_size - 1}."
        )
    source = OpenCheckpoint(path, manifest, rank)
    with contextlib.closing(source.contents):
        yield source


def _verified(path: Path) -> Manifest:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}. Give the folder of a checkpoint, such as run/step-300.")
    if not storage_errors.exists(path / MANIFEST):
        inside = folders.entries(path)
        advice = (
            f"Give one of its checkpoints, such as {inside[0].path}" if inside else f"It has no {MANIFEST}"
        )
        raise CheckpointError(f"{path} is no checkpoint. {advice}.")

    def verify() -> Manifest:
        manifest = Manifest.read(path)
        manifest.check_names(path)
        for name in manifest.files:
            manifest.verify(path, name)
        return manifest

    return storage_errors.retry(verify)
