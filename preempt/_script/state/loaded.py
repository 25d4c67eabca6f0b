"""Undoes what a resumed script does to its tracked objects on its way back to the place where it stopped.

`resume()` loads these objects, and then the top of the interrupted epoch runs again. It may lower the
learning rate a second time, or set a sum to zero. So we take a baseline of each object right after the load.
When the script is back, changed numbers are simply put back. An object whose tensors have changed is read
from the checkpoint once more, so we need no second copy in memory.

One kind of change stays. A script may give a setting a new value between `resume()` and its loops, in order
to override the checkpoint. But its usual set-up, such as making a scheduler, changes settings there too. To
tell the two apart, the checkpoint notes what the first attempt did at the same lines.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from preempt._checkpoint.encoding.tree import Keys
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import GIVEN, Scope
from preempt._script.state.baseline import ObjectNode
from preempt._script.state.changes import ObjectChange
from preempt._script.state.rules import Choice, Rules
from preempt._script.state.variables import Variables

Settings = dict[Keys, list[Any]]
"""By path: the values that a setting had in the first attempt, at `resume()` and when the loops started.

The list has one value if the two were equal.
"""

_MOST_SETTINGS = 1000
_SAMPLED_TENSORS = 256


def note_settings(tracked: Tracked, settings: Settings) -> None:
    """Add the current values of the tracked objects' settings to `settings`."""
    for path, value in itertools.islice(_current_settings(tracked), _MOST_SETTINGS):
        values = settings.setdefault(path, [])
        if value not in values:
            values.append(value)


def _current_settings(tracked: Tracked) -> Iterator[tuple[Keys, Any]]:
    """The path and the value of each number that lies directly in a tracked object or a parameter group."""
    for name, obj in tracked.objects().items():
        for path, holder in _holders_of_settings(name, obj).items():
            values = holder if is_a(holder, dict) else objects.attributes(holder)
            for key, value in itertools.islice(values.items(), _MOST_SETTINGS):
                if type(key) in (int, str) and _may_be_setting(value):
                    yield (*path, key), value


def _holders_of_settings(name: str, obj: Any) -> dict[Keys, Any]:
    if is_a(obj, torch.optim.Optimizer):
        return {(GIVEN, name, "param_groups", index): group for index, group in enumerate(obj.param_groups)}
    if is_a(obj, torch.nn.Module):
        return {}
    return {(GIVEN, name): obj}


def _may_be_setting(value: Any) -> bool:
    """Whether it is a number, or a pair such as Adam's betas."""
    if type(value) is tuple:
        return len(value) == 2 and objects.all_atoms(value)
    return type(value) in (bool, int, float)


def _is_usual_setup(value: Any, loaded: Any, first: list[Any]) -> bool:
    """Whether the first attempt made the same change to a setting, so that this one is no override.

    That is so if it had this value too, or had changed its own value by the same factor. `first` is the
    setting's list in the `Settings`.
    """
    if value in first:
        return True
    if len(first) != 2 or not all(type(each) is float for each in (value, loaded, *first)):
        return False
    at_resume, at_loops = first
    return math.isclose(value * at_resume, loaded * at_loops)


@dataclasses.dataclass(frozen=True)
class _TrackedPart:
    """A model, an optimizer or the like. Most tracked objects have one, and an `Accelerator` has several."""

    obj: Any
    owner: str
    """The name of the tracked object that it is loaded with."""


class LoadedObjects:
    """Watches the tracked objects from their load on.

    `reload` reads the tracked objects with the given names from the checkpoint again.
    """

    def __init__(self, tracked: Tracked, reload: Callable[[Collection[str]], None]) -> None:
        self._reload = reload
        self._overrides: dict[Keys, Any] = {}
        """The settings that the script has changed on purpose, by path."""
        self._parts: dict[str, _TrackedPart] = {}
        for owner, item in tracked.items.items():
            for name, obj in item.parts().items():
                # A loader or a stream uses up its loaded state as soon as the script iterates it.
                is_data = is_a(obj, objects.DATA) or hasattr(type(obj), "__next__")
                if not is_data:
                    self._parts[name] = _TrackedPart(obj, owner)
        self._watches = {name: self._take_baseline(name) for name in self._parts}

    def _scopes(self, name: str) -> dict[str, Scope]:
        obj = self._parts[name].obj
        if is_a(obj, torch.nn.Module):  # Its other attributes are saved with the script's variables.
            return {GIVEN: Scope(GIVEN, dict(obj.named_parameters()) | dict(obj.named_buffers()))}
        return {GIVEN: Scope(GIVEN, {name: obj})}

    def _take_baseline(self, name: str) -> Variables:
        # Each part is watched alone, although a scheduler leads to its optimizer. The space in the key keeps
        # it from matching the name of an attribute.
        others = {f"part {other}": part.obj for other, part in self._parts.items() if other != name}
        rules = Rules(ignored=Choice(others))
        return Variables(rules, self._scopes(name), follow_modules=False, sampled_arrays=_SAMPLED_TENSORS)

    def _changes(self, name: str) -> dict[ObjectNode, ObjectChange]:
        return self._watches[name].compare(self._scopes(name)).changed

    def accept_overrides(self, first: Settings) -> None:
        """Keep the settings that the script has changed on purpose. Call this when the loops start."""
        for name, part in self._parts.items():
            if is_a(part.obj, torch.nn.Module):
                continue
            for node, change in self._changes(name).items():
                for key, value in (change.entries or {}).items():
                    path = (*node.path, key)
                    if objects.category_of(value) is not Category.VALUE:
                        continue
                    if not _is_usual_setup(value, node.entries.get(key), first.get(path, [])):
                        self._overrides[path] = value
                        node.entries[key] = value  # From now on, it does not count as a change.

    def put_back(self) -> None:
        """Make the tracked objects equal to the checkpoint again, except for the overrides."""
        stale = set()
        for name, part in self._parts.items():
            if not self._undo(name):
                stale.add(part.owner)
        if not stale:
            return
        self._reload(stale)
        for name, part in self._parts.items():
            if part.owner in stale:
                self._watches[name] = self._take_baseline(name)
                self._apply_overrides(name)

    def _apply_overrides(self, name: str) -> None:
        """Set the overrides of a part again, after it was read from the checkpoint once more."""
        baseline = self._watches[name].baseline
        for path, value in self._overrides.items():
            holder = baseline.node_at(path[:-1])
            if holder is not None and path[1] == name:
                objects.put(baseline.objects[holder], path[-1], value)
                holder.entries[path[-1]] = value

    def _undo(self, name: str) -> bool:
        """Undo what can be undone without the checkpoint. Returns whether the part is as it was loaded."""
        obj = self._parts[name].obj
        changes = {node: change for node, change in self._changes(name).items() if change.has_new_data}
        if is_a(obj, torch.nn.Module):
            return not changes
        is_undone = True
        for node, change in changes.items():
            if is_a(obj, torch.optim.Optimizer) and not _is_optimizer_state(node, change):
                continue
            if not self._watches[name].undo(node, change):
                is_undone = False
        return is_undone


def _is_optimizer_state(node: ObjectNode, change: ObjectChange) -> bool:
    """False for the weights, which belong to a module, and for attributes that `state_dict` leaves out."""
    attribute = node.path[2:3]
    return attribute in (("state",), ("param_groups",)) and not is_a(change.obj, torch.nn.Parameter)
