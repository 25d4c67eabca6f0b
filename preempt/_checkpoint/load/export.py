"""Writes the weights in a checkpoint to a safetensors file, for the command `preempt export`.

It reads and writes one tensor at a time, so the model does not have to fit in memory.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preempt._base.log import listed, log
from preempt._checkpoint.disk.files import write_parts
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import TAG, decode, is_any_tensor
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.packing import Packed
from preempt._checkpoint.formats import safetensors_files
from preempt._checkpoint.formats.sharded import TensorInPieces
from preempt._checkpoint.load import reading
from preempt.errors import CheckpointError


def export(checkpoint: Path, out: Path, name: str | None, rank: int) -> int:
    """Write the tensors of the object `name` to the new file `out`, and return their number.

    Without a `name` we take the model. Tied weights are written under each of their keys.
    """
    if os.path.lexists(out):  # We say this first, since verifying a large checkpoint takes a while.
        raise _exists_error(out)
    with reading.opened(checkpoint, rank) as source:
        if name is None:
            name = _name_of_model(source)
        tensors = _tensors_to_export(name, source.state(name))
        try:
            out.touch(exist_ok=False)  # This claims the name. The finished file then replaces the empty one.
        except FileExistsError:
            raise _exists_error(out) from None
        try:
            write_parts(safetensors_files.parts(tensors, {"format": "pt"}, source.read), out)
        except BaseException:
            out.unlink()
            raise
    return len(tensors)


def _exists_error(out: Path) -> CheckpointError:
    return CheckpointError(f"{out} exists already, and is left as it is. Choose another name, or remove it.")


def _name_of_model(source: reading.OpenCheckpoint) -> str:
    """Return the name of the only module in the checkpoint, or else "model"."""
    modules = source.names("module")
    if len(modules) > 1 and reading.MODEL not in modules:
        raise CheckpointError(
            f"{source.path} holds the modules {listed(modules, 20)}. Choose one with --name."
        )
    if len(modules) == 1 and not source.names("accelerator"):
        return modules[0]
    return reading.MODEL


def _tensors_to_export(name: str, state: Any) -> dict[str, Any]:
    """Return the tensors of an encoded state by their dotted keys, and warn of the other values."""
    tensors = {}
    left_out = []
    for key, leaf in _leaves(state, ()):
        if not (is_any_tensor(leaf) or isinstance(leaf, TensorInPieces)):
            left_out.append(key)
        elif key in tensors:
            raise CheckpointError(f"two tensors of {name} would get the name {key!r}. Use preempt.load().")
        else:
            tensors[key] = leaf
    if not tensors:
        raise CheckpointError(f"{name} holds no tensor. Choose another object with --name.")
    _check_that_safetensors_can_hold(name, tensors)
    if left_out:
        log.warning(
            "the file leaves out what is no tensor, with all that it holds: %s. preempt.load() gives that "
            "too.",
            listed(left_out),
        )
    return tensors


def _leaves(node: Any, keys: tree.Keys) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf. An encoded value, such as an array, is one leaf."""
    if type(node) is Packed:
        node = decode(node)
    is_encoded_value = isinstance(node, dict) and TAG in node
    if tree.is_branch(node) and not is_encoded_value:
        for key, child in tree.children(node):
            yield from _leaves(child, (*keys, key))
    else:
        yield ".".join(map(str, keys)), node


def _check_that_safetensors_can_hold(name: str, tensors: dict[str, Any]) -> None:
    """Raise before anything is written, and name the first tensor that the format cannot hold."""
    dtypes = {leaf.dtype for leaf in tensors.values()}
    usable_dtypes = set(filter(safetensors_files.can_hold, dtypes))
    for key, leaf in tensors.items():
        # Only a real tensor has a `layout`. The leaves that stand for tensors in files are always dense.
        is_special = hasattr(leaf, "layout") and not is_dense(leaf)
        if is_special or leaf.dtype not in usable_dtypes:
            raise CheckpointError(
                f"safetensors cannot hold {tree.spell((name, key))}, which is sparse, quantized, of a "
                f"subclass or of a rare dtype ({leaf.dtype}). Read it with preempt.load()."
            )
