"""Checks after a load that an object's state is really the state that it was given.

A `load_state_dict` that forgets a field makes a resume inexact, and nothing else would tell the user. So
after the load we take the object's state again, and compare it with the saved one.

Keeping the saved tensors until then would need memory for a second copy. So `summarize` replaces them by
their hashes as they are loaded, and `mismatches` compares the live state with that summary.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import ALL_LEVELS, TAG, Encoder, ShardedRef, decode, local_part
from preempt._checkpoint.encoding.digests import digest, is_dense, memory_layout
from preempt._checkpoint.encoding.packing import Packed
from preempt.errors import CheckpointError


@dataclass(frozen=True)
class _Digest:
    """Stands for a tensor or a packed container in a summary."""

    text: str
    packed: Packed | None = None
    """For a packed container, the one in the file. We can read it again to see which items differ."""


def summarize(saved: Any, read: dict[tree.Keys, Any], *, keep_tensors: bool) -> Any:
    """Return the encoded state `saved`, with a hash in the place of each leaf that has been `read`.

    Pass `keep_tensors` if the object keeps the tensors that it is given, as an optimizer does. The summary
    then has those tensors themselves, which costs no memory and spares us the hashing.
    """
    packed = tree.find(saved, lambda leaf: type(leaf) is Packed)
    summaries = {}
    for keys, value in read.items():
        if keys in packed:
            summaries[keys] = _Digest(digest(value), packed[keys])
        elif keep_tensors:
            summaries[keys] = value
        else:
            summaries[keys] = _Digest(digest(local_part(value)))
    return tree.replace(saved, summaries)


def mismatches(name: str, summary: Any, live: Any, open_levels: int) -> Iterator[str]:
    """Yield the paths at which the `live` state of the object `name` differs from its `summary`.

    Keys that only `live` has are defaults of the object, and do not count.
    """
    comparison = _StateComparison(name)
    return comparison.walk(summary, comparison.encoder.encode(name, live, open_levels), (name,))


class _StateComparison:
    """Walks a summary and an encoded live state side by side."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.encoder = Encoder()

    def walk(self, saved: Any, live: Any, keys: tree.Keys) -> Iterator[str]:
        """Yield the paths below `keys` that differ. This runs for each value, so its cases are inline."""
        if saved is live:
            return
        if isinstance(live, ShardedRef):
            live = self.encoder.dtensors[live.key]
        was_packed = isinstance(saved, _Digest) and saved.packed is not None
        if was_packed or type(live) is Packed:
            yield from self._walk_packed(saved, live, keys)
        elif isinstance(saved, dict) and isinstance(live, dict):
            if saved.get(TAG) in ("set", "frozenset"):  # The order of their items depends on the process.
                if decode(saved) != decode(live):
                    yield tree.spell(keys)
            elif TAG in saved or TAG in live:
                yield from self.walk(_without_tag(saved), _without_tag(live), keys)
            else:
                for key, value in saved.items():
                    if key in live:
                        yield from self.walk(value, live[key], (*keys, key))
                    else:
                        yield tree.spell((*keys, key))
        elif isinstance(saved, list | tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
            for index, (saved_item, live_item) in enumerate(zip(saved, live, strict=True)):
                yield from self.walk(saved_item, live_item, (*keys, index))
        elif not _are_equal(saved, live):
            yield tree.spell(keys)

    def _walk_packed(self, saved: Any, live: Any, keys: tree.Keys) -> Iterator[str]:
        """Compare two values of which at least one is packed. We try the quickest ways first."""
        if isinstance(saved, _Digest) and saved.packed is not None:
            if type(live) is Packed and saved.text == digest(live):
                return
            saved = saved.packed
        saved_is_packed = type(saved) is Packed
        live_is_packed = type(live) is Packed
        if saved_is_packed:
            saved = decode(saved)
        if live_is_packed:
            live = decode(live)
        # Equal containers can have different pickles, if two equal texts are one object in only one of them.
        if saved_is_packed and live_is_packed and digest(saved) == digest(live):
            return
        # We encode them without packing, to find the items that differ. That fails if items contain each
        # other.
        with contextlib.suppress(CheckpointError):
            if saved_is_packed:
                saved = self.encoder.encode(self._name, saved, ALL_LEVELS)
            if live_is_packed:
                live = self.encoder.encode(self._name, live, ALL_LEVELS)
            yield from self.walk(saved, live, keys)


def _without_tag(node: dict[Any, Any]) -> Any:
    """Return the parts of an encoded value. A `defaultdict` or a `Counter` then equals a plain dict."""
    if TAG not in node:
        return node
    if node[TAG] == "defaultdict":
        _factory, items = node["value"]
        return items
    return node["value"]


def _are_equal(saved: Any, live: Any) -> bool:
    """Return whether two leaves are equal. We hash them only if nothing quicker decides."""
    saved = local_part(saved)
    live = local_part(live)
    if isinstance(saved, _Digest):
        return saved.text == digest(live)
    if saved is live:
        return True
    are_primitives = type(saved) in tree.PRIMITIVES and type(live) in tree.PRIMITIVES
    if are_primitives and saved == live:
        return True
    are_tensors = is_dense(saved) and is_dense(live)
    if are_tensors and memory_layout(saved) == memory_layout(live):
        return True  # An optimizer keeps the tensors that it is given.
    return digest(saved) == digest(live)  # This also finds two NaNs equal.
