"""Undoes what a resumed script does to its tracked objects on its way back to the place where it stopped.

`resume()` loads them, and then the top of the interrupted epoch runs again. It may lower the learning rate a
second time, or set a sum to zero. So we watch the objects from the load on. Numbers are simply put back, and
an object whose tensors have changed is read from the checkpoint once more.

One kind of change stays. A script may give a setting a new value between `resume()` and its loops, in order
to override the checkpoint. We tell that from its usual set-up, such as making a scheduler, by what the first
attempt did there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from preempt._checkpoint.state import Tracked
from preempt._checkpoint.tree import Keys
from preempt._script import objects
from preempt._script.objects import is_a
from preempt._script.rules import Choice, Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.variables import Variables

Settings = dict[Keys, list[Any]]
"""By path: the values that a setting had in the first attempt, at `resume()` and when the loops started."""

_MOST_SETTINGS = 1000
_SAMPLED_TENSORS = 256


def note_settings(tracked: Tracked, settings: Settings) -> None:
    for path, value in itertools.islice(_settings(tracked), _MOST_SETTINGS):
        if value not in settings.setdefault(path, []):
            settings[path].append(value)


def _settings(tracked: Tracked) -> Iterator[tuple[Keys, Any]]:
    for name, obj in tracked.objects().items():
        holders: dict[Keys, Any] = {} if is_a(obj, torch.nn.Module) else {(GIVEN, name): obj}
        if is_a(obj, torch.optim.Optimizer):
            holders = {(GIVEN, name, "param_groups", n): group for n, group in enumerate(obj.param_groups)}
        for path, holder in holders.items():
            values = holder if is_a(holder, dict) else objects.attributes(holder)
            for key, value in itertools.islice(values.items(), _MOST_SETTINGS):
                is_number = type(value) in (bool, int, float)
                # Adam's betas are such a pair.
                is_pair = type(value) is tuple and len(value) == 2 and objects.all_atoms(value)
                if (is_number or is_pair) and type(key) in (int, str):
                    yield (*path, key), value


def _is_repeated(value: Any, loaded: Any, first: list[Any]) -> bool:
    """Whether the first attempt had this value too, or had changed its own by the same factor."""
    if value in first:
        return True
    is_comparable = len(first) == 2 and all(type(each) is float for each in (value, loaded, *first))
    return is_comparable and math.isclose(value * first[0], loaded * first[1])


class LoadedObjects:
    """`reload` reads the tracked objects with these names from the checkpoint again."""

    def __init__(self, tracked: Tracked, reload: Callable[[Collection[str]], None]) -> None:
        self._reload = reload
        self._overrides: dict[Keys, Any] = {}
        # A loader or a stream uses up the state that it has loaded as soon as the script iterates it.
        self._parts = {
            name: (owner, part)
            for owner, item in tracked.items.items()
            for name, part in item.parts().items()
            if not (is_a(part, objects.DATA) or hasattr(type(part), "__next__"))
        }
        self._watches = {name: self._watch(name) for name in self._parts}

    def _scopes(self, name: str) -> dict[str, Scope]:
        part = self._parts[name][1]
        if is_a(part, torch.nn.Module):
            return {GIVEN: Scope(GIVEN, {**dict(part.named_parameters()), **dict(part.named_buffers())})}
        return {GIVEN: Scope(GIVEN, {name: part})}

    def _watch(self, name: str) -> Variables:
        others = {f"part {other}": part for other, (_, part) in self._parts.items() if other != name}
        rules = Rules(ignored=Choice(others))
        return Variables(rules, self._scopes(name), follow_modules=False, sampled_arrays=_SAMPLED_TENSORS)

    def accept_overrides(self, first: Settings) -> None:
        """Call this when the loops start."""
        for name, watch in self._watches.items():
            if is_a(self._parts[name][1], torch.nn.Module):
                continue
            for node, change in watch.compare(self._scopes(name)).changed.items():
                for key, value in (change.entries or {}).items():
                    path = (*node.path, key)
                    is_setting = objects.category_of(value) is objects.Category.VALUE
                    if is_setting and not _is_repeated(value, node.entries.get(key), first.get(path, [])):
                        self._overrides[path] = node.entries[key] = value

    def put_back(self) -> None:
        stale = {owner for name, (owner, _) in self._parts.items() if not self._undo(name)}
        if not stale:
            return
        self._reload(stale)
        for name in (name for name, (owner, _) in self._parts.items() if owner in stale):
            baseline = self._watches[name] = self._watch(name)
            for path, value in self._overrides.items():
                holder = baseline.baseline.node_at(path[:-1])
                if holder is not None and path[1] == name:
                    objects.put(baseline.baseline.objects[holder], path[-1], value)
                    holder.entries[path[-1]] = value

    def _undo(self, name: str) -> bool:
        """Returns whether the object is as it was loaded."""
        watch, part = self._watches[name], self._parts[name][1]
        changed = watch.compare(self._scopes(name)).changed.items()
        changes = [(node, change) for node, change in changed if change.has_new_data]
        if is_a(part, torch.nn.Module):
            return not changes
        if is_a(
            part, torch.optim.Optimizer
        ):  # Its weights are a module's, and its other attributes no state.
            is_state = (("state",), ("param_groups",))
            changes = [(node, each) for node, each in changes if node.path[2:3] in is_state]
            changes = [(node, each) for node, each in changes if not is_a(each.obj, torch.nn.Parameter)]
        undone = [watch.undo(node, change) for node, change in changes]
        return all(undone)
