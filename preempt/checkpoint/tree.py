"""Nested dicts, lists and tuples, with each leaf addressed by its keys."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from preempt import _torch_private as private

Keys = tuple[Any, ...]

BRANCHES = (dict, OrderedDict, list, tuple)
PRIMITIVES = frozenset({type(None), bool, int, float, complex, str})


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def like(node: Any, values: Iterable[Any]) -> Any:
    """A branch of the same type and keys as `node`, with other values."""
    if not isinstance(node, dict):
        return type(node)(values)
    new = type(node)(zip(node, values, strict=True))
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


def replace(node: Any, values: dict[Keys, Any], keys: Keys = ()) -> Any:
    """A copy of the branches of `node`, with `values` at their keys."""
    if keys in values:
        return values[keys]
    if not values or not is_branch(node):
        return node
    below: dict[Any, dict[Keys, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[len(keys)], {})[path] = value
    return like(
        node,
        (
            replace(child, below[key], (*keys, key)) if key in below else child
            for key, child in children(node)
        ),
    )


def find(node: Any, wanted: Callable[[Any], bool]) -> dict[Keys, Any]:
    """The leaves that are `wanted`, which no plain value is."""
    found: dict[Keys, Any] = {}
    _search(node, (), wanted, found)
    return found


# A closure that calls itself is a reference cycle, and would keep the tensors until a garbage collection.
def _search(node: Any, keys: Keys, wanted: Callable[[Any], bool], found: dict[Keys, Any]) -> None:
    if type(node) not in BRANCHES:
        if wanted(node):
            found[keys] = node
    elif not is_flat(node):
        for key, child in children(node):
            if type(child) not in PRIMITIVES:
                _search(child, (*keys, key), wanted, found)


def spell(keys: Keys) -> str:
    """`("model", "fc.bias")` as `model['fc.bias']`."""
    return f"{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])
