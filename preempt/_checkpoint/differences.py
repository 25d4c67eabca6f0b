"""Tells in which values two ranks' states differ, from a short message that stands for all of one state.

A state is cut into parts: each tensor is one, and so is each largest branch that has no tensor in it. Every
byte of every part is hashed. Where there are very many parts, neighbours share a digest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from preempt._checkpoint import tree
from preempt._checkpoint.digests import digest

_MOST_DIGESTS = 8192  # For one object.
_WIDTH = 16  # Of a digest, in hex digits.


class Digests:
    """Of one object's encoded state."""

    def __init__(self, state: Any) -> None:
        self._state = state
        above_tensors = {keys[:n] for keys in tree.find(state, torch.is_tensor) for n in range(len(keys))}
        parts = list(_parts(state, (), above_tensors))
        size = -(-len(parts) // _MOST_DIGESTS)
        self._groups = [dict(parts[start : start + size]) for start in range(0, len(parts), size)]
        self.text = digest([keys for keys, _ in parts]) + "".join(
            digest(list(g.values())) for g in self._groups
        )

    def differences(self, other: str) -> dict[tree.Keys, Any]:
        """The values that turn the state whose digests are `other` into this one."""
        if other[:_WIDTH] != self.text[:_WIDTH]:
            return {(): self._state}
        found: dict[tree.Keys, Any] = {}
        for number, group in enumerate(self._groups, 1):
            place = slice(number * _WIDTH, (number + 1) * _WIDTH)
            if other[place] != self.text[place]:
                found |= group
        return found


def _parts(node: Any, keys: tree.Keys, to_open: set[tree.Keys]) -> Iterator[tuple[tree.Keys, Any]]:
    if keys in to_open:
        for key, child in tree.children(node):
            yield from _parts(child, (*keys, key), to_open)
    else:
        yield keys, node
