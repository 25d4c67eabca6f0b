"""Finds the values in which this rank's state differs from rank 0's, without sending the state itself.

Each rank cuts an object's state into parts and hashes every byte of them. Each tensor is a part, and so is
each largest branch that has no tensor in it. Rank 0 sends its hashes to the other ranks, and those save the
parts whose hashes differ.

If there are very many parts, neighbours share one hash, so that the message stays short.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.digests import digest

_MOST_DIGESTS = 8192  # For one object.
_DIGEST_LENGTH = 16  # In hex digits.


class Digests:
    """The hashes of one object's encoded state."""

    def __init__(self, state: Any) -> None:
        self._state = state
        tensors = tree.find(state, torch.is_tensor)
        branches_with_tensors = {keys[:depth] for keys in tensors for depth in range(len(keys))}
        parts = list(_parts(state, (), branches_with_tensors))
        group_size = math.ceil(len(parts) / _MOST_DIGESTS)
        self._groups = [dict(parts[start : start + group_size]) for start in range(0, len(parts), group_size)]
        digest_of_keys = digest([keys for keys, _ in parts])
        digests_of_groups = [digest(list(group.values())) for group in self._groups]
        self.text = digest_of_keys + "".join(digests_of_groups)
        """The message for the other ranks: the hash of the parts' keys, and then that of each group."""

    def differences(self, other: str) -> dict[tree.Keys, Any]:
        """Return the values that `tree.replace` must put into another state to turn it into this one.

        `other` is the `text` of that state.
        """
        has_other_keys = other[:_DIGEST_LENGTH] != self.text[:_DIGEST_LENGTH]
        if has_other_keys:
            return {(): self._state}
        found: dict[tree.Keys, Any] = {}
        for number, group in enumerate(self._groups, 1):
            place = slice(number * _DIGEST_LENGTH, (number + 1) * _DIGEST_LENGTH)
            if other[place] != self.text[place]:
                found |= group
        return found


def _parts(node: Any, keys: tree.Keys, to_open: set[tree.Keys]) -> Iterator[tuple[tree.Keys, Any]]:
    """Yield the keys and the value of each part. Only the branches whose keys are in `to_open` are cut up."""
    if keys in to_open:
        for key, child in tree.children(node):
            yield from _parts(child, (*keys, key), to_open)
    else:
        yield keys, node
