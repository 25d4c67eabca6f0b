"""Finds where an object's state, taken after a load, is not the state that it was given."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from preempt._checkpoint import tree
from preempt._checkpoint.codec import NEVER, TAG, Encoder, Sharded, decode, local_part
from preempt._checkpoint.digests import digest, is_dense, memory_layout
from preempt._checkpoint.packing import Packed
from preempt.errors import CheckpointError


@dataclass(frozen=True)
class _Digest:
    text: str
    packed: Packed | None = None
    """For a packed container: the one in the file, which can be read again to see what differs."""


def summarized(saved: Any, read: dict[tree.Keys, Any], keep: Collection[tree.Keys]) -> Any:
    """`saved` with what has been `read` of it. That is given as digests, so that no second copy is needed."""
    packed = tree.find(saved, lambda leaf: type(leaf) is Packed)

    def summary(keys: tree.Keys, value: Any) -> Any:
        if keys in packed:
            return _Digest(digest(value), packed[keys])
        return value if keys in keep else _Digest(digest(local_part(value)))

    return tree.replace(saved, {keys: summary(keys, value) for keys, value in read.items()})


def mismatches(name: str, saved: Any, live: Any, open_levels: int) -> Iterator[str]:
    """`saved` is `summarized`. Keys that only `live` has are defaults, and do not count."""
    encoder = Encoder()

    def walk_packed(old: Any, new: Any, keys: tree.Keys) -> Iterator[str]:
        """Equal values can have different pickles, if two of their texts are one object in only one."""
        if isinstance(old, _Digest) and old.packed is not None:
            if type(new) is Packed and old.text == digest(new):
                return
            old = old.packed
        are_both_packed = type(old) is Packed and type(new) is Packed
        sides = [decode(each) if type(each) is Packed else each for each in (old, new)]
        if are_both_packed and digest(sides[0]) == digest(sides[1]):
            return
        with contextlib.suppress(CheckpointError):  # Items that hold each other cannot be walked.
            old, new = (
                encoder.encode(name, value, NEVER) if type(node) is Packed else node
                for node, value in zip((old, new), sides, strict=True)
            )
            yield from walk(old, new, keys)

    def walk(old: Any, new: Any, keys: tree.Keys) -> Iterator[str]:
        if old is new:
            return
        if isinstance(new, Sharded):
            new = encoder.sharded[new.key]
        was_packed = isinstance(old, _Digest) and old.packed is not None
        if was_packed or type(new) is Packed:
            yield from walk_packed(old, new, keys)
        elif isinstance(old, dict) and isinstance(new, dict) and (TAG in old or TAG in new):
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

    return walk(saved, encoder.encode(name, live, open_levels), (name,))


def _untagged(node: dict[Any, Any]) -> Any:
    """A `defaultdict` or a `Counter` may come back as a plain dict, and the reverse."""
    if TAG not in node:
        return node
    return node["value"][1] if node[TAG] == "defaultdict" else node["value"]


def _equal(old: Any, new: Any) -> bool:
    old, new = local_part(old), local_part(new)
    if isinstance(old, _Digest):
        return old.text == digest(new)
    if old is new or (type(old) in tree.PRIMITIVES and type(new) in tree.PRIMITIVES and old == new):
        return True
    if is_dense(old) and is_dense(new) and memory_layout(old) == memory_layout(new):
        return True  # An optimizer keeps the tensors that it is given.
    return digest(old) == digest(new)
