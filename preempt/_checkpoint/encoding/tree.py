"""Helpers for nested dicts, lists and tuples, such as a `state_dict`.

We call such a value a tree. Its containers are branches, and everything else is a leaf. A leaf is addressed
by the tuple of keys and indexes that lead to it, such as `("state", 0, "exp_avg")`.

These functions run for every value of a state at each save and load, so they avoid calls in their loops.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from preempt._torch import private_api as private

Keys = tuple[Any, ...]
"""The path from the root of a tree to one of its nodes."""

BRANCHES = frozenset({dict, OrderedDict, list, tuple})
"""The exact types that we look into. An instance of a subclass is a leaf."""
PRIMITIVES = frozenset({type(None), bool, int, float, complex, str})
LONG = 256
"""A container with more items than this is long. We avoid walking a long container item by item."""
_SAMPLES = 32  # About how many items of a long list `find` looks at with `by_samples`.


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the pairs of key and child of a branch. The keys of a list or a tuple are its indexes."""
    return node.items() if isinstance(node, dict) else enumerate(node)


def rebuild(node: Any, values: Iterable[Any]) -> Any:
    """Return a new branch that has the type and the keys of `node`, and holds `values`."""
    if not isinstance(node, dict):
        return type(node)(values)
    new = type(node)(zip(node, values, strict=True))
    if type(node) is dict:
        return new
    # A module's `state_dict` has the versions of its layers in an attribute, which `load_state_dict` reads.
    versions = private.layer_versions(node)
    if versions is not None:
        private.set_layer_versions(new, versions)
    return new


def is_branch(node: Any) -> bool:
    """Return whether a walk should look into `node`.

    A list of primitives counts as one leaf, because a loss history can be too long to walk at every save.
    """
    if type(node) in (list, tuple):
        return not PRIMITIVES.issuperset(map(type, node))
    return type(node) in BRANCHES


def replace(node: Any, values: dict[Keys, Any], depth: int = 0) -> Any:
    """Return a tree like `node` that has each of `values` at its keys. `node` itself does not change.

    Only the branches on the way to a new value are copied. `depth` is for the recursion: it is the number of
    keys at the start of each path that lead to `node`.
    """
    if not values:
        return node
    new_children: dict[Any, Any] = {}
    deeper_values: dict[Any, dict[Keys, Any]] = {}
    for keys, value in values.items():
        if len(keys) == depth:  # The node itself is replaced.
            return value
        if len(keys) == depth + 1:
            new_children[keys[depth]] = value
        else:
            deeper_values.setdefault(keys[depth], {})[keys] = value
    if type(node) not in BRANCHES:
        return node
    for key, child in children(node):
        if key in deeper_values and key not in new_children:
            new_children[key] = replace(child, deeper_values[key], depth + 1)
    return rebuild(node, [new_children.get(key, child) for key, child in children(node)])


def find(node: Any, wanted: Callable[[Any], bool], *, by_samples: bool = False) -> dict[Keys, Any]:
    """Return the leaves for which `wanted` is true, by their keys. It must be false for all primitives.

    Pass `by_samples` for a user's live state, whose long containers have not been packed. The search then
    skips a long list if a sample of its items has no wanted leaf. If a container contains itself, the
    search returns what it has found so far.
    """
    if type(node) not in BRANCHES:
        return {(): node} if wanted(node) else {}
    found: dict[Keys, Any] = {}
    try:
        _search(node, (), wanted, by_samples, found)
    except RecursionError:
        if not by_samples:
            raise
    return found


# This is not nested in `find`. A closure that calls itself is a reference cycle, and the cycle would keep the
# tensors alive until the next garbage collection.
def _search(
    node: Any, keys: Keys, wanted: Callable[[Any], bool], by_samples: bool, found: dict[Keys, Any]
) -> None:
    """Add the wanted leaves below the branch `node` to `found`."""
    if len(node) > LONG:
        if by_samples and not isinstance(node, dict):
            sample = [*node[:: len(node) // _SAMPLES], node[-1]]
            in_sample: dict[Keys, Any] = {}
            _search(sample, (), wanted, by_samples, in_sample)
            if not in_sample:
                return
        elif _holds_only_primitives(node):
            return
    for key, child in children(node):
        cls = type(child)
        if cls in BRANCHES:
            _search(child, (*keys, key), wanted, by_samples, found)
        elif cls not in PRIMITIVES and wanted(child):
            found[(*keys, key)] = child


def _holds_only_primitives(branch: Any) -> bool:
    """This is quick even for a long branch, because the loop runs in C."""
    items = branch.values() if isinstance(branch, dict) else branch
    return PRIMITIVES.issuperset(map(type, items))


def spell(keys: Keys) -> str:
    """Return a path as a user would type it: `("model", "fc.bias")` becomes `model['fc.bias']`."""
    return f"{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])
