"""Finds a model's weights in a checkpoint's files from Lightning, the Trainer or Accelerate.

This serves `preempt.load` and `preempt export`. It does not import the frameworks, so it only goes by the
names of their files.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from preempt._base.log import log
from preempt._checkpoint.disk import trust
from preempt._checkpoint.formats import format1, lightning_file
from preempt._checkpoint.formats.sharded import TensorInPieces
from preempt._checkpoint.formats.stored import Reader
from preempt._torch import private_api as private
from preempt.errors import CheckpointError

# The files that may have the weights, in the order in which we look for them. A large model has several files
# of one pattern.
_FILE_PATTERNS = (
    lightning_file.NAME,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model_fsdp.bin",
    "adapter_model.safetensors",
)
# The folders of `torch.distributed.checkpoint`, with the prefixes that the keys of the weights can have in
# each.
_SHARDED_FOLDERS = {lightning_file.NAME: ("state_dict.", "model."), "pytorch_model_fsdp_0": ("model.",)}


def find(checkpoint: Path, files: Collection[str], subfolder: str, reader: Reader) -> Any:
    """Return the model's `state_dict` from a subfolder of the checkpoint, or None if it has no weights.

    `files` are the names in the manifest. We read no other files, because only those have been verified. The
    tensors of the result may still be in the files, as `StoredTensor` or `TensorInPieces`.
    """
    folder = checkpoint / subfolder
    verified = {checkpoint / name for name in files}
    for name, prefixes in _SHARDED_FOLDERS.items():
        if folder / name / ".metadata" in verified:
            return _without_compile_prefix(_read_sharded_folder(folder / name, prefixes, reader))
    for pattern in _FILE_PATTERNS:
        paths = sorted(path for path in verified if path.parent == folder and path.match(pattern))
        if not paths:
            continue
        if folder / "adapter_config.json" in verified:
            log.warning("%s has adapters, so it lacks the frozen weights of their base model", checkpoint)
        state = _read_file(paths[0], checkpoint, reader)
        for path in paths[1:]:
            state.update(_read_file(path, checkpoint, reader))
        return _without_compile_prefix(state)
    return None


def _read_sharded_folder(
    folder: Path, prefixes: tuple[str, ...], reader: Reader
) -> dict[str, TensorInPieces]:
    """Return the tensors under the first of the prefixes that occurs, or all tensors if none does."""
    tensors = format1.distributed_tensors(folder, reader)
    for prefix in prefixes:
        weights = {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}
        if weights:
            return weights
    return tensors


def _read_file(path: Path, checkpoint: Path, reader: Reader) -> Any:
    """Return the weights in one file."""
    if path.suffix == ".safetensors":
        import safetensors.torch

        return safetensors.torch.load_file(path)
    try:
        contents = format1.open_file(path, reader)
    except pickle.UnpicklingError:  # The file holds Python objects that torch's safe loader refuses.
        contents = _load_without_restrictions(path, checkpoint)
    if path.name != lightning_file.NAME:
        return contents
    lightning_file.complete(contents, checkpoint, reader)
    return contents["state_dict"]


def _load_without_restrictions(path: Path, checkpoint: Path) -> Any:
    """Unpickle a whole file, which can run code. This raises unless the checkpoint passes `trust`."""
    trust.require(checkpoint, f"the Python objects in {path.name}")
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"{path} holds Python objects whose classes cannot be found: {error}. Call preempt.load() "
            "in a program that defines or can import them."
        ) from error


def _without_compile_prefix(state: Any) -> Any:
    """Remove what `torch.compile` adds to the keys. The frameworks remove only DDP's prefix by themselves."""

    def plain(key: str) -> str:
        return ".".join(part for part in key.split(".") if part != private.COMPILED_CHILD)

    renamed = type(state)((plain(key), value) for key, value in state.items())
    versions = private.layer_versions(state)
    if versions is not None:
        private.set_layer_versions(renamed, {plain(key): value for key, value in versions.items()})
    return renamed
