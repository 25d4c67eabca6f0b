"""Writes Lightning's file into a checkpoint. With `split_frozen`, the frozen weights get separate files.

A checkpoint can link to a file of the checkpoint before it only if all of that file's bytes are the same. So
frozen weights can be written once only if they are not in Lightning's file.

That file is then incomplete. We rename its key `state_dict`, so that Lightning fails on it, and does not
silently load a part of the weights. This module does not import Lightning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from preempt._checkpoint.disk.files import write_file, write_with
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.formats.archive import Archive, open_archive, storage_id
from preempt._checkpoint.formats.stored import Reader, read_all

NAME = "lightning.ckpt"
_FROZEN_FILE = "lightning-frozen.bin"
_INCOMPLETE_STATE_DICT = "state_dict without its frozen weights"  # A stored key.


def write(checkpoint: dict[str, Any], folder: Path, set_apart: Iterable[torch.Tensor]) -> None:
    """Write Lightning's `checkpoint` dict into the staging folder. Call this in a hook of a save.

    The weights in `set_apart` go to files that the next save can link to.
    """
    link_groups = {storage_id(weight): "frozen" for weight in set_apart if is_dense(weight)}
    frozen = {
        key: weight.detach()
        for key, weight in checkpoint.get("state_dict", {}).items()
        if is_dense(weight) and storage_id(weight) in link_groups
    }
    if frozen:
        write_with(
            folder / _FROZEN_FILE, lambda writer, name: Archive(name, frozen, link_groups).write(writer)
        )
        checkpoint = dict(checkpoint)
        # Each frozen weight leaves a None behind, so that the keys keep their order.
        gaps = {(key,): None for key in frozen}
        checkpoint[_INCOMPLETE_STATE_DICT] = tree.replace(checkpoint.pop("state_dict"), gaps)
    write_file(checkpoint, folder / NAME)


def complete(checkpoint: dict[str, Any], folder: Path, reader: Reader) -> None:
    """Put the frozen weights back into a dict that was loaded from Lightning's file, as `StoredTensor`s."""
    if _INCOMPLETE_STATE_DICT in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop(_INCOMPLETE_STATE_DICT)
        checkpoint["state_dict"].update(open_archive(folder / _FROZEN_FILE, reader))


def complete_now(checkpoint: dict[str, Any], folder: Path) -> None:
    """Do what `complete` does, and also read the frozen weights to the CPU."""
    if _INCOMPLETE_STATE_DICT in checkpoint:
        with contextlib.closing(Reader()) as reader:
            complete(checkpoint, folder, reader)
            checkpoint["state_dict"] = read_all(checkpoint["state_dict"])
