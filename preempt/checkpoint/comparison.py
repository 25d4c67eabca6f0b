"""Finds where an object's state, taken after a load, is not the state that it was given."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from preempt.checkpoint import tree
from preempt.checkpoint.codec import TAG, Encoder, Sharded, decode, expose, is_dtensor
from preempt.checkpoint.digests import digest, is_dense


@dataclass(frozen=True)
class _Digest:
    text: str


def summarized(state: Any, keep: Collection[tree.Keys]) -> Any:
    """`state` with a digest for each large tensor, so that a comparison needs no second copy of them."""
    large = tree.find(state, lambda leaf: torch.is_tensor(leaf) and leaf.numel() > 64)
    return tree.replace(state, {k: _Digest(digest(_local(t))) for k, t in large.items() if k not in keep})


def _local(value: Any) -> Any:
    if not is_dtensor(value):
        return value
    with torch.no_grad():  # Far quicker than `detach`, which goes through DTensor's dispatch.
        return value.to_local()


def mismatches(name: str, saved: Any, live: Any) -> Iterator[str]:
    """`saved` is encoded, and has its DTensors. Keys that only `live` has are defaults, and do not count."""
    encoder = Encoder()

    def walk(old: Any, new: Any, keys: tree.Keys) -> Iterator[str]:
        if isinstance(new, Sharded):
            new = encoder.sharded[new.key]
        if tree.is_flat(old) and tree.is_flat(new) and old == new:
            return
        if isinstance(old, dict) and isinstance(new, dict) and (TAG in old or TAG in new):
            if old.get(TAG) in ("set", "frozenset"):  # Their order depends on the process.
                yield from () if decode(old) == decode(new) else [tree.spell(keys)]
            else:
                yield from walk(_untagged(old), _untagged(new), keys)
        elif isinstance(old, dict) and isinstance(new, dict):
            for key, value in old.items():
                yield from walk(value, new[key], (*keys, key)) if key in new else [tree.spell((*keys, key))]
        elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from walk(*pair, (*keys, index))
        elif not _equal(old, new):
            yield tree.spell(keys)

    return walk(saved, expose(encoder.encode(name, live)), (name,))


def _untagged(node: dict[Any, Any]) -> Any:
    """A `defaultdict` or a `Counter` may come back as a plain dict, and the reverse."""
    if TAG not in node:
        return node
    return node["value"][1] if node[TAG] == "defaultdict" else node["value"]


def _equal(old: Any, new: Any) -> bool:
    old, new = _local(old), _local(new)
    if isinstance(old, _Digest):
        return old.text == digest(new)
    if old is new or (type(old) in tree.PRIMITIVES and type(new) in tree.PRIMITIVES and old == new):
        return True
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and is_dense(old) and is_dense(new):
        first, second = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (old, new))
        if first == second:  # An optimizer keeps the tensors that it is given.
            return True
    return digest(old) == digest(new)
