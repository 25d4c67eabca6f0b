"""Finds what a script works out from its weights between `resume()` and its loops.

An example is `reference = copy.deepcopy(model)`. A resumed script passes that line with trained weights, and
would get another value. So such *derived* values are saved, although the loops never change them.

We recognize one in two ways. Its line in the source reads the weights, or it is a tensor that equals a
tracked weight.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.tree import Keys
from preempt._script.introspection import frames, objects, source, syntax
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import Scope
from preempt._script.state import checksums
from preempt._script.state.baseline import Baseline, ObjectNode

_METADATA = ("device", "dtype", "shape", "size", "numel", "config")
"""The attributes of a model or a tensor that do not depend on the values of the weights."""
_COMPARED_ELEMENTS = 32


def find(before: Baseline, now: Baseline, scopes: Mapping[str, Scope], lines: Mapping[str, int]) -> set[Keys]:
    """The paths of the derived values.

    Args:
        before: The baseline from `resume()`.
        now: The baseline at the start of the loops.
        scopes: The script's scopes now.
        lines: For each scope, the line that it was at during `resume()`.
    """
    arrays = [node for node in now.objects if node.category is Category.ARRAY]
    new_arrays = [node for node in arrays if not node.is_tracked and not _is_as_before(node, now, before)]
    found = _copies_of_weights(new_arrays, arrays, now)

    names: set[str] = set()
    for scope in scopes.values():
        if scope.frame is not None:
            assigned = _WeightReaders(scope.frame, now).names_assigned_since(lines.get(scope.name, 0))
            names |= assigned - scope.temporaries()
    if not names:
        return found

    found |= {node.path for node in new_arrays if not names.isdisjoint(node.path[1:])}
    for node in (*now.roots.values(), *now.objects):
        found.update(_new_floats(node, before.node_at(node.path), names))
    return found


def _is_as_before(node: ObjectNode, now: Baseline, before: Baseline) -> bool:
    """Whether the script had this same array, with the same values, at `resume()`."""
    old = before.by_address.get(node.address)
    if old is None:
        return False
    return old.stands_for(now.objects[node]) and old.checksum == node.checksum


def _copies_of_weights(new_arrays: list[ObjectNode], arrays: list[ObjectNode], now: Baseline) -> set[Keys]:
    """The paths of the new arrays that begin like one of the tracked tensors."""
    if not new_arrays:
        return set()  # Then we need not read any weight.
    weights = {_beginning(now.objects[node]) for node in arrays if node.is_tracked}
    weights.discard(None)
    return {node.path for node in new_arrays if _beginning(now.objects[node]) in weights}


def _beginning(array: Any) -> Any:
    """The shape and the first elements of a float tensor, or None. A copy on another device has the same."""
    if not is_a(array, torch.Tensor) or not is_dense(array):
        return None
    if not array.is_floating_point() or not checksums.has_data(array):
        return None
    return array.shape, tuple(array.detach().flatten()[:_COMPARED_ELEMENTS].tolist())


def _new_floats(node: ObjectNode, old: ObjectNode | None, names: set[str]) -> Iterator[Keys]:
    """The paths of the node's new floats that have one of the names, or are in a container that has one."""
    is_named_container = node.category in objects.CONTAINERS and node.path[-1] in names
    contents: Iterable[tuple[Any, Any]] = node.entries.items()
    if is_named_container and node.items:  # A long list of numbers has no entries.
        contents = enumerate(node.items)
    for key, value in contents:
        if not is_a(value, float):
            continue
        if old is not None and old.entries.get(key) is value:
            continue
        if not is_named_container and key not in names:
            continue
        if node.length is None:
            yield (*node.path, key)
        else:  # This container is saved as a whole.
            yield node.path


class _WeightReaders:
    """Finds the statements of one running function that read the tracked weights, directly or not."""

    def __init__(self, frame: FrameType, baseline: Baseline) -> None:
        self._frame = frame
        self._baseline = baseline
        self._function = syntax.function_of(frame)
        self._helpers = {each.name: each for each in self._function.file.functions}
        self._derived_names: set[str] = set()

    def names_assigned_since(self, first_line: int) -> set[str]:
        """The names that were assigned or filled from the weights, between that line and the current one."""
        statements = [node for node in self._function.nodes if isinstance(node, ast.stmt)]
        for statement in sorted(statements, key=lambda each: each.lineno):
            if not first_line < statement.lineno < frames.line_of(self._frame):
                continue
            if isinstance(statement, ast.For) and self._reads_weights(statement.iter):
                self._derived_names |= source.assigned_names(statement.target)
            # A statement with a body is skipped, since the statements of that body are in the list too.
            elif not hasattr(statement, "body") and self._reads_weights(statement):
                self._derived_names |= source.filled_names(statement)
        return self._derived_names

    def _reads_weights(self, node: ast.AST, *, in_helper: bool = False) -> bool:
        """Whether this code reads weights or a derived value.

        We look into the functions of the same file that it calls, but not into those that they call.
        """
        name = source.last_name(node)
        value = source.value_of(node, self._frame)
        if isinstance(node, ast.Attribute):
            is_setting = type(value) in (int, float) and name not in self._derived_names
            if is_setting or node.attr in _METADATA:  # As in `model.hidden_size` and `weight.device`.
                return False
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return False
        if _has_weights(value, self._baseline):
            return True
        if not in_helper:
            if name in self._derived_names:
                return True
            is_helper_call = isinstance(node, ast.Call) and name in self._helpers
            if is_helper_call and self._reads_weights(self._helpers[name], in_helper=True):
                return True
        return any(self._reads_weights(child, in_helper=in_helper) for child in ast.iter_child_nodes(node))


def _has_weights(value: Any, baseline: Baseline) -> bool:
    """Whether the value is a tracked tensor, or is a module or a container that has one."""
    nodes = baseline.by_address
    node = nodes.get(id(value))
    if node is not None and node.category in objects.CONTAINERS:
        parts = [entry for entry in node.entries.values() if type(entry) is ObjectNode]
    elif is_a(value, torch.nn.Module):
        parts = [nodes[id(weight)] for weight in value.parameters() if id(weight) in nodes]
    elif node is not None:
        parts = [node]
    else:
        return False
    return any(part.is_tracked and part.category is Category.ARRAY for part in parts)
