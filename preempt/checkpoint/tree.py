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
    return like(node, (replace(child, values, (*keys, key)) for key, child in children(node)))


def find(node: Any, wanted: Callable[[Any], bool]) -> dict[Keys, Any]:
    return {keys: leaf for keys, leaf in leaves(node) if wanted(leaf)}


def spell(keys: Keys) -> str:
    """`("model", "fc.bias")` as `model['fc.bias']`."""
    return f"{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])
