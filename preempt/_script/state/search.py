"""Decides where the search for the script's state begins, and when its baseline is taken.

The baseline should show the script at the moment when its loops start. The guard's loops tell us of that
moment. For a `while` or a `range` loop, we trace the script's lines from `resume()` to the loop's head. Until
then, and if we never see such a head, the baseline is the one from `resume()`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from preempt._checkpoint.encoding.tree import Keys
from preempt._script.introspection import objects
from preempt._script.introspection.scopes import GIVEN, Scope
from preempt._script.loops.position import Position
from preempt._script.state import derived
from preempt._script.state.baseline import ObjectNode, spell
from preempt._script.state.encoding import Encoding
from preempt._script.state.rules import Rules
from preempt._script.state.snapshot import Snapshot
from preempt._script.state.variables import Variables


class Search:
    """Connects a `Variables` to the running script. Creating it takes the first baseline.

    Args:
        rules: What to leave out.
        given: The objects to begin from, beside the script's variables.
        position: Supplies the script's frames. It is None under a framework.
    """

    def __init__(self, rules: Rules, given: Mapping[str, Any], position: Position | None) -> None:
        self.rules = rules
        self._given = dict(given)
        self._position = position
        self.variables = Variables(rules, self.scopes())
        self._lines_at_resume = {name: scope.lines[0] for name, scope in self.scopes().items() if scope.lines}

    def scopes(self) -> dict[str, Scope]:
        """The scopes that the search begins from now, by name."""
        found = {GIVEN: Scope(GIVEN, dict(self._given))}
        if self._position is not None:
            found.update(self._position.scopes())
        return found

    def take_new_baseline(self) -> None:
        """Replace the baseline from `resume()`. Call this when the loops start."""
        before = self.variables.baseline
        scopes = self.scopes()
        self.variables = Variables(self.rules, scopes)
        if self._position is not None:
            now = self.variables.baseline
            now.derived = derived.find(before, now, scopes, self._lines_at_resume)

    def start_from(self, roots: Mapping[str, Any], opened: Collection[Any]) -> None:
        """Take a new baseline that begins from the `roots` which an adapter names.

        A framework's objects are not searched, except for those that are also in `opened`, such as a
        `Trainer`. Of those, only the attributes that the user has added count.
        """
        self._given = dict(roots)
        self.rules.opened = set(map(id, opened))
        for root in roots.values():
            objects.adopt(objects.namespace_of(type(root)))
        self.take_new_baseline()

    def nodes_of(self, cls: type) -> list[ObjectNode]:
        """The nodes of the baseline whose objects are instances of `cls`."""
        return [node for node in self.variables.baseline.by_address.values() if issubclass(node.cls, cls)]

    def lasting_objects(self) -> list[Any]:
        """The objects of the baseline that the script still has, except for its models."""
        return self.variables.compare(self.scopes(), quick=True).outside_models

    def capture(self) -> Encoding:
        """All that has changed since the baseline, for a checkpoint."""
        return self.variables.capture(self.scopes())

    def mark(self) -> bytes:
        """A copy of the small values that have changed since the baseline."""
        return self.variables.mark(self.scopes())

    def restore(self, snapshot: Snapshot, mark: bytes | None, *, last: bool) -> None:
        """Apply a snapshot to the script. See `Variables.restore`."""
        self.variables.restore(snapshot, self.scopes(), mark=mark, last=last)

    def refusal_of_replaced_data(self, replaced: list[Keys]) -> str | None:
        """The error for a resumed script that trains on data which the loops had replaced, or None.

        A checkpoint cannot hold a loader or a dataset. It only notes the paths at which one was `replaced`.
        """
        for path in replaced:
            if self._trains_on_first_data(path):
                return (
                    f"the loops had replaced {spell(path)}, and the resumed script would train on the first "
                    "one again, since earlier epochs do not run again. Make it at the top of each epoch that "
                    "needs it: write `if epoch >= 5:` and not `== 5`. The checkpoint is still good. To go on "
                    "with the first one, set on_change='continue'."
                )
        return None

    def _trains_on_first_data(self, path: Keys) -> bool:
        """Whether the baseline's loader or dataset at this path is still there, and is being trained on."""
        first = self.variables.baseline.node_at(path)
        holder = self.variables.baseline.node_at(path[:-1])
        if first is None or holder is None:
            return False
        loaders = list(self.rules.loaders.values())
        datasets = [objects.attributes(loader).get("dataset") for loader in loaders]
        if not any(first.is_sure_of(in_use) for in_use in loaders + datasets):
            return False
        change = self.variables.compare(self.scopes()).changed.get(holder)
        if change is None or change.entries is None:
            return True
        return path[-1] not in change.entries
