"""Finds out which tensors and containers of the tracked objects are aliases of each other.

A resume writes the saved values into the live tensors and containers where it can. That needs no extra
memory, and the script's references to them stay valid. But it is wrong for memory that the tracked objects
have twice. A script that starts with `best = {"weights": model.state_dict()}` has the model's own tensors in
`best`, so loading `best` in place would overwrite the model with its best weights.

So before a load we count how often each container and each piece of memory occurs, in `UseCounts`.
"""

from __future__ import annotations

import gc
import itertools
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import local_part
from preempt._checkpoint.encoding.digests import ATOMS, is_dense

_SEARCHED_LEVELS = 8  # We assume that a container which is nested deeper than this shares its items.
_OWNS_ITEMS = "owns its items"


def memory_identity(value: Any) -> Hashable:
    """Return a key that is equal for two values if writing into one of them could change the other."""
    value = local_part(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        return value.device, value.untyped_storage().data_ptr()
    if isinstance(value, np.ndarray) and value.base is not None:
        return id(value.base)
    return id(value)


def data_address(tensor: Any) -> int:
    """Return the address of the first element of a dense tensor or of its local shard, and otherwise 0."""
    local = local_part(tensor)
    return int(local.data_ptr()) if is_dense(local) else 0


class UseCounts(Counter[Hashable]):
    """How often the tracked states have each container and each piece of memory, by `memory_identity`."""

    def count_in(self, node: Any) -> None:
        """Count `node` and everything in it."""
        key = memory_identity(node)
        self[key] += 1
        # At the third visit, its contents have been counted twice already, which is all that we need to know.
        # Stopping here also ends the recursion in a container that contains itself.
        if self[key] > 2 or not isinstance(node, dict | list | tuple):
            return
        if len(node) > tree.LONG and _owns_its_items(node):
            self[_OWNS_ITEMS, id(node)] = 1
            return
        for child in items_of(node):
            if type(child) not in ATOMS:
                self.count_in(child)

    def owns_its_items(self, container: Any) -> bool:
        """Return whether this is a long container whose items nothing else refers to.

        The script then cannot tell whether a load fills the items or replaces them. Replacing is far quicker.
        """
        return (_OWNS_ITEMS, id(container)) in self


def items_of(container: Any) -> Iterable[Any]:
    """Return the values of a dict, or the items of another container."""
    return container.values() if isinstance(container, dict) else container


def can_overwrite(tensor: torch.Tensor, uses: UseCounts) -> bool:
    """Return whether a load can write into this tensor without changing any other part of the state."""
    return uses[memory_identity(tensor)] == 1 and _is_writable(tensor)


def _is_writable(tensor: torch.Tensor) -> bool:
    """Return False for a sparse tensor, one in an autograd graph, an inference tensor or an expanded one."""
    if tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_inference():
        return False
    return 0 not in tensor.stride()


def _owns_its_items(container: Any) -> bool:
    """Return whether the container has no tensor, and nothing else refers to any mutable object in it.

    The container may have millions of items. So we look at one level of its nesting at a time, with `map`
    and similar functions, whose loops run in C.

    This function compares reference counts. Do not keep a second list of a level's objects in a variable,
    since every object would then seem to be shared.
    """
    level = list(items_of(container))
    for _ in range(_SEARCHED_LEVELS):
        all_types = set(map(type, level))
        mutable_types = {cls for cls in all_types - ATOMS if not issubclass(cls, np.generic)}
        if not mutable_types:
            return True
        # The factory of a `defaultdict` may be missing from the checkpoint, so the live dict has to stay.
        if any(issubclass(cls, torch.Tensor | defaultdict) for cls in mutable_types):
            return False
        if mutable_types != all_types:
            level = _of_types(level, mutable_types)
        if _has_an_array_view(level, mutable_types):
            return False
        # The count of an unshared object depends on Python's version, so we measure it on an example.
        unshared_example: list[Any] = [[]]
        if _most_references(level) > _most_references(unshared_example.copy()):
            return False
        container_types = {cls for cls in mutable_types if issubclass(cls, dict | list | tuple)}
        if container_types != mutable_types:
            level = _of_types(level, container_types)
        level = gc.get_referents(*level)
        if not container_types <= tree.BRANCHES:
            # An instance of a class that is written in Python also refers to that class.
            level = [each for each in level if type(each) is not type]
    return False


def _of_types(objects: list[Any], types: set[type]) -> list[Any]:
    """Return `[each for each in objects if type(each) in types]`, with the loop in C."""
    return list(itertools.compress(objects, map(types.__contains__, map(type, objects))))


def _has_an_array_view(objects: list[Any], their_types: set[type]) -> bool:
    """Return whether a NumPy array among `objects` uses the memory of something else."""
    array_types = {cls for cls in their_types if issubclass(cls, np.ndarray)}
    if not array_types:
        return False
    bases = map(operator.attrgetter("base"), _of_types(objects, array_types))
    return not set(map(type, bases)) <= {type(None)}


def _most_references(objects: list[Any]) -> int:
    return max(map(sys.getrefcount, objects))
