"""Writes the weights in a checkpoint to a safetensors file, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preempt._base.log import log
from preempt._checkpoint import reading, safetensors_files, tree
from preempt._checkpoint.codec import TAG, decode, is_any_tensor
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.files import write_parts
from preempt._checkpoint.frameworks import InPieces
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.packing import Packed
from preempt.errors import CheckpointError


def export(checkpoint: Path, out: Path, name: str | None, rank: int) -> int:
    """Returns the number of tensors. Tied weights are written under each of their names."""
    if os.path.lexists(out):  # Said first, since verifying a large checkpoint takes a while.
        raise _taken(out)
    with reading.opened(checkpoint, rank) as source:
        name = _only_model(source) if name is None else name
        tensors = _tensors(name, source.state(name))
        try:
            out.touch(exist_ok=False)  # Now the name is ours, and the finished file can replace this one.
        except FileExistsError:
            raise _taken(out) from None
        try:
            write_parts(safetensors_files.parts(tensors, {"format": "pt"}, source.read), out)
        except BaseException:
            out.unlink()
            raise
    return len(tensors)


def _taken(out: Path) -> CheckpointError:
    return CheckpointError(f"{out} exists already, and is left as it is. Choose another name, or remove it.")


def _only_model(source: reading.OpenCheckpoint) -> str:
    modules = source.names("module")
    if len(modules) > 1 and reading.MODEL not in modules:
        raise CheckpointError(
            f"{source.path} holds the modules {listed(modules, 20)}. Choose one with --name."
        )
    is_only_model = len(modules) == 1 and not source.names("accelerator")
    return modules[0] if is_only_model else reading.MODEL


def _leaves(node: Any, keys: tree.Keys) -> Iterator[tuple[str, Any]]:
    if type(node) is Packed:
        node = decode(node)
    if tree.is_branch(node) and not (isinstance(node, dict) and TAG in node):
        for key, child in tree.children(node):
            yield from _leaves(child, (*keys, key))
    else:
        yield ".".join(map(str, keys)), node


def _tensors(name: str, state: Any) -> dict[str, Any]:
    tensors, others = {}, []
    for key, leaf in _leaves(state, ()):
        if not (is_any_tensor(leaf) or isinstance(leaf, InPieces)):
            others.append(key)
        elif key in tensors:
            raise CheckpointError(f"two tensors of {name} would get the name {key!r}. Use preempt.load().")
        else:
            tensors[key] = leaf
    if not tensors:
        raise CheckpointError(f"{name} holds no tensor. Choose another object with --name.")
    usable = set(filter(safetensors_files.can_hold, {each.dtype for each in tensors.values()}))
    for key, leaf in tensors.items():
        is_special = hasattr(leaf, "layout") and not is_dense(leaf)
        if is_special or leaf.dtype not in usable:
            raise CheckpointError(
                f"safetensors cannot hold {tree.spell((name, key))}, which is sparse, quantized, of a "
                f"subclass or of a rare dtype ({leaf.dtype}). Read it with preempt.load()."
            )
    if others:
        log.warning(
            "the file leaves out what is no tensor, with all that it holds: %s. preempt.load() gives that "
            "too.",
            listed(others),
        )
    return tensors
