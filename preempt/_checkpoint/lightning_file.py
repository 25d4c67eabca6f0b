"""Lightning's file in a checkpoint, and the frozen weights that `split_frozen` keeps beside it.

Two files can share their bytes only if all of them are equal. So frozen weights can be written once only if
they are not in Lightning's file, which then is of no use by itself. Such a file has no `state_dict` key, so
that Lightning cannot load a part of the weights without a word. Nothing here imports Lightning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from preempt._checkpoint import tree
from preempt._checkpoint.archive import Archive, address_of, open_archive
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.files import write_file, write_with
from preempt._checkpoint.stored import Reader, read_all

NAME = "lightning.ckpt"
_FROZEN = "lightning-frozen.bin"
_REST = "state_dict without its frozen weights"


def write(checkpoint: dict[str, Any], folder: Path, set_apart: Iterable[torch.Tensor]) -> None:
    """In a hook of a save. The weights that are `set_apart` go to files that the next save can share."""
    groups = dict.fromkeys(map(address_of, filter(is_dense, set_apart)), "frozen")
    weights = checkpoint.get("state_dict", {})
    frozen = {
        key: each.detach() for key, each in weights.items() if is_dense(each) and address_of(each) in groups
    }
    if frozen:
        write_with(folder / _FROZEN, lambda writer, name: Archive(name, frozen, groups).write(writer))
        checkpoint = dict(checkpoint)
        checkpoint[_REST] = tree.replace(checkpoint.pop("state_dict"), {(key,): None for key in frozen})
    write_file(checkpoint, folder / NAME)


def complete(checkpoint: dict[str, Any], folder: Path, reader: Reader) -> None:
    """Give what was loaded from Lightning's file a `Stored` for each weight that was set apart."""
    if _REST in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop(_REST)
        checkpoint["state_dict"].update(open_archive(folder / _FROZEN, reader))


def complete_now(checkpoint: dict[str, Any], folder: Path) -> None:
    """`complete`, with those weights read."""
    if _REST in checkpoint:
        with contextlib.closing(Reader()) as reader:
            complete(checkpoint, folder, reader)
            checkpoint["state_dict"] = read_all(checkpoint["state_dict"])
