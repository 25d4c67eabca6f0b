"""Finds a model's weights in the files that Lightning, the Trainer and Accelerate write into a checkpoint."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from preempt._base.log import log
from preempt._checkpoint import format1, lightning_file, trust
from preempt._checkpoint.sharded import Piece
from preempt._checkpoint.stored import Reader
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

# In the order in which we look for them. A large model has several files of one pattern.
_PATTERNS = (
    lightning_file.NAME,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model_fsdp.bin",
    "adapter_model.safetensors",
)
# The folders of torch.distributed.checkpoint, and what can come before the names of the weights in each.
_SHARDED = {lightning_file.NAME: ("state_dict.", "model."), "pytorch_model_fsdp_0": ("model.",)}


@dataclasses.dataclass(frozen=True)
class InPieces:
    """A tensor that has yet to be gathered."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[Piece]


def weights(checkpoint: Path, files: Collection[str], subfolder: str, reader: Reader) -> Any:
    """A `state_dict`, from the checkpoint's `files` in `subfolder`. None if those hold no weights."""
    folder, ours = checkpoint / subfolder, {checkpoint / name for name in files}
    for name, prefixes in _SHARDED.items():
        if folder / name / ".metadata" in ours:
            return _without_wrappers(_sharded(folder / name, prefixes, reader))
    for pattern in _PATTERNS:
        paths = sorted(path for path in ours if path.parent == folder and path.match(pattern))
        if not paths:
            continue
        if folder / "adapter_config.json" in ours:
            log.warning("%s has adapters, so it lacks the frozen weights of their base model", checkpoint)
        state, *others = (_read(path, checkpoint, reader) for path in paths)
        for part in others:
            state.update(part)
        return _without_wrappers(state)
    return None


def _sharded(folder: Path, prefixes: tuple[str, ...], reader: Reader) -> dict[str, InPieces]:
    tensors = format1.distributed_tensors(folder, reader)
    prefix = next((each for each in prefixes if any(key.startswith(each) for key in tensors)), "")
    return {
        key.removeprefix(prefix): InPieces(*each) for key, each in tensors.items() if key.startswith(prefix)
    }


def _read(path: Path, checkpoint: Path, reader: Reader) -> Any:
    if path.suffix == ".safetensors":
        return _read_safetensors(path)
    try:
        state = format1.open_file(path, reader)
    except pickle.UnpicklingError:
        trust.require(checkpoint, f"the Python objects in {path.name}")
        try:
            state = torch.load(path, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{path} holds Python objects whose classes cannot be found: {error}. Call preempt.load() "
                "in a program that defines or can import them."
            ) from error
    if path.name != lightning_file.NAME:
        return state
    lightning_file.complete(state, checkpoint, reader)
    return state["state_dict"]


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    import safetensors.torch

    return safetensors.torch.load_file(path)


def _without_wrappers(state: Any) -> Any:
    """The frameworks take DDP off a model themselves, but leave in what `torch.compile` adds to the keys."""

    def plain(key: str) -> str:
        return ".".join(part for part in key.split(".") if part != private.COMPILED_CHILD)

    renamed = type(state)((plain(key), value) for key, value in state.items())
    versions = private.layer_versions(state)
    if versions is not None:
        private.set_layer_versions(renamed, {plain(key): value for key, value in versions.items()})
    return renamed
