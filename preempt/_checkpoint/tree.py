"""Nested dicts, lists and tuples, with each leaf addressed by its keys."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from preempt._torch import private_api as private

Keys = tuple[Any, ...]

BRANCHES = frozenset({dict, OrderedDict, list, tuple})
PRIMITIVES = frozenset({type(None), bool, int, float, complex, str})
LONG = 256
"""A container with more items is not walked item by item, if that can be avoided."""
_SAMPLES = 32


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def like(node: Any, values: Iterable[Any]) -> Any:
    """A branch of the same type and keys as `node`, with other values."""
    if not isinstance(node, dict):
        return type(node)(values)
    new = type(node)(zip(node, values, strict=True))
    if type(node) is dict:
        return new
    if (versions := private.layer_versions(node)) is not None:
        private.set_layer_versions(new, versions)
    return new


def is_branch(node: Any) -> bool:
    """A list of plain values counts as a leaf: a loss history can be too long to walk at every save."""
    if type(node) in (list, tuple):
        return not PRIMITIVES.issuperset(map(type, node))
    return type(node) in BRANCHES


def is_flat(node: Any) -> bool:
    """Whether `node` is a dict, list or tuple of plain values, which is quick to tell."""
    if type(node) not in BRANCHES:
        return False
    return PRIMITIVES.issuperset(map(type, node.values() if isinstance(node, dict) else node))


def leaves(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if is_branch(node) and node:
        for key, child in children(node):
            yield from leaves(child, (*keys, key))
    else:
        yield keys, node


def replace(node: Any, values: dict[Keys, Any], depth: int = 0) -> Any:
    """A copy of the branches of `node`, with `values` at their keys. Of those, `depth` lead to `node`."""
    if not values:
        return node
    here: dict[Any, Any] = {}
    below: dict[Any, dict[Keys, Any]] = {}
    for keys, value in values.items():
        if len(keys) == depth:
            return value
        if len(keys) == depth + 1:
            here[keys[depth]] = value
        else:
            below.setdefault(keys[depth], {})[keys] = value
    if type(node) not in BRANCHES:
        return node
    for key, child in children(node):
        if key in below and key not in here:
            here[key] = replace(child, below[key], depth + 1)
    return like(node, [here.get(key, child) for key, child in children(node)])


def find(node: Any, wanted: Callable[[Any], bool], *, by_samples: bool = False) -> dict[Keys, Any]:
    """The leaves that are `wanted`, which no plain value is.

    `by_samples` is for state that is not encoded. It passes over a long list if a sample of its items has no
    such leaf, and gives up on a container that holds itself.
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


# A closure that calls itself is a reference cycle, and would keep the tensors until a garbage collection.
def _search(
    node: Any, keys: Keys, wanted: Callable[[Any], bool], by_samples: bool, found: dict[Keys, Any]
) -> None:
    if len(node) > LONG:
        if by_samples and not isinstance(node, dict):
            sample = [*node[:: len(node) // _SAMPLES], node[-1]]
            in_sample: dict[Keys, Any] = {}
            _search(sample, (), wanted, by_samples, in_sample)
            if not in_sample:
                return
        elif is_flat(node):
            return
    for key, child in children(node):
        cls = type(child)
        if cls in BRANCHES:
            _search(child, (*keys, key), wanted, by_samples, found)
        elif cls not in PRIMITIVES and wanted(child):
            found[(*keys, key)] = child


def spell(keys: Keys) -> str:
    """`("model", "fc.bias")` as `model['fc.bias']`."""
    return f"{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])
