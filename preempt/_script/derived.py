"""Finds what a script works out from its weights between `resume()` and its loops, such as a frozen copy.

A resumed script passes those lines with trained weights, and gets other values there. So these values are
saved although the loops never change them. We know one by the line that assigns it, or because it is equal
to a tracked tensor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.tree import Keys
from preempt._script import fingerprints, loops, source
from preempt._script.baseline import Baseline, ObjectNode
from preempt._script.objects import Category, is_a
from preempt._script.scopes import Scope

_NO_VALUES = ("device", "dtype", "shape", "size", "numel", "config")
_CONTAINERS = (Category.MAPPING, Category.SEQUENCE, Category.TUPLE)
_COMPARED_ELEMENTS = 32


def find(before: Baseline, now: Baseline, scopes: Mapping[str, Scope], lines: Mapping[str, int]) -> set[Keys]:
    """The paths of such values. `before` and `lines` are the baseline and the lines of `resume()`."""
    arrays = [node for node in now.objects if node.category is Category.ARRAY]
    new = {node for node in arrays if not (node.is_held or _is_as_before(node, now, before))}
    weights = {_beginning(now.objects[node]) for node in arrays if node.is_held} if new else set()
    weights.discard(None)
    found = {node.path for node in new if _beginning(now.objects[node]) in weights}
    names: set[str] = set()
    for scope in scopes.values():
        if scope.frame is not None:
            names |= _assigned_from_weights(scope.frame, lines.get(scope.name, 0), now) - scope.temporaries()
    found |= {node.path for node in new if not names.isdisjoint(node.path[1:])}
    for node in (*now.roots.values(), *now.objects) if names else ():
        found.update(_new_floats(node, before.node_at(node.path), names))
    return found


def _is_as_before(node: ObjectNode, now: Baseline, before: Baseline) -> bool:
    old = before.by_address.get(node.address)
    return old is not None and old.stands_for(now.objects[node]) and old.fingerprint == node.fingerprint


def _beginning(array: Any) -> Any:
    """Equal for a tensor and its copy, also on another device."""
    if not is_a(array, torch.Tensor) or not (is_dense(array) and array.is_floating_point()):
        return None
    if not fingerprints.has_data(array):
        return None
    return array.shape, tuple(array.detach().flatten()[:_COMPARED_ELEMENTS].tolist())


def _new_floats(node: ObjectNode, old: ObjectNode | None, names: set[str]) -> Iterator[Keys]:
    """Those that have one of the names, or are in a container that has."""
    is_named = node.category in _CONTAINERS and node.path[-1] in names
    for key, value in enumerate(node.items) if node.items and is_named else node.entries.items():
        is_new = is_a(value, float) and (old is None or old.entries.get(key) is not value)
        if is_new and (is_named or key in names):
            yield (*node.path, key) if node.length is None else node.path


def _assigned_from_weights(frame: FrameType, first_line: int, now: Baseline) -> set[str]:
    """The names that the frame has assigned or filled from the weights since it was at `first_line`."""
    function, found = loops.function_of(frame), set[str]()
    helpers = {each.name: each for each in function.file.functions}

    def reads_weights(node: ast.AST, *, into_helpers: bool = True) -> bool:
        value = source.value_of(node, frame)
        is_number = type(value) in (int, float) and source.last_name(node) not in found
        is_setting = isinstance(node, ast.Attribute) and (is_number or node.attr in _NO_VALUES)
        if is_setting or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        if (into_helpers and source.last_name(node) in found) or _has_weights(value, now):
            return True
        helper = helpers.get(source.last_name(node)) if into_helpers and isinstance(node, ast.Call) else None
        if helper is not None and reads_weights(helper, into_helpers=False):
            return True
        return any(reads_weights(each, into_helpers=into_helpers) for each in ast.iter_child_nodes(node))

    statements = (each for each in function.nodes if isinstance(each, ast.stmt))
    for statement in sorted(statements, key=lambda each: each.lineno):
        if not first_line < statement.lineno < (frame.f_lineno or 0):
            continue
        if isinstance(statement, ast.For) and reads_weights(statement.iter):
            found |= source.assigned_names(statement.target)
        elif not hasattr(statement, "body") and reads_weights(statement):
            found |= source.filled_names(statement)
    return found


def _has_weights(value: Any, now: Baseline) -> bool:
    node = now.by_address.get(id(value))
    if node is not None and node.category in _CONTAINERS:
        parts = [each for each in node.entries.values() if type(each) is ObjectNode]
    elif is_a(value, torch.nn.Module):
        parts = [now.by_address[id(each)] for each in value.parameters() if id(each) in now.by_address]
    else:
        parts = [node] if node else []
    return any(each.is_held and each.category is Category.ARRAY for each in parts)
