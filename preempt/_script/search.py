"""Decides where the search for the script's state begins, and when its baseline is taken.

The baseline should show the script at the moment when its loops start. The guard's own loops tell us of that
moment. For a `while` or a `range` loop we follow the script's lines from `resume()` to its head. Until then,
and if we never see such a head, the baseline is that of `resume()`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from preempt._checkpoint.tree import Keys
from preempt._script import derived, objects
from preempt._script.baseline import ObjectNode, spell
from preempt._script.encoding import Encoding, Snapshot
from preempt._script.position import Position
from preempt._script.rules import Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.variables import Variables


class Search:
    """Making one takes the first baseline: of what is `given`, and of the frames of a `position`."""

    def __init__(self, rules: Rules, given: Mapping[str, Any], position: Position | None) -> None:
        self.rules, self._given, self._position = rules, dict(given), position
        self.variables = Variables(rules, self.scopes())
        self._first_lines = {name: scope.lines[0] for name, scope in self.scopes().items() if scope.lines}

    def scopes(self) -> dict[str, Scope]:
        running = self._position.scopes() if self._position else {}
        return {GIVEN: Scope(GIVEN, dict(self._given)), **running}

    def start_anew(self) -> None:
        before, scopes = self.variables.baseline, self.scopes()
        self.variables = Variables(self.rules, scopes)
        if self._position is not None:
            now = self.variables.baseline
            now.derived = derived.find(before, now, scopes, self._first_lines)

    def start_from(self, roots: Mapping[str, Any], opened: Collection[Any]) -> None:
        """For an adapter. Of the framework's `opened` objects, only the user's part is searched."""
        self._given, self.rules.opened = dict(roots), set(map(id, opened))
        for root in roots.values():
            objects.adopt(objects.namespace_of(type(root)))
        self.start_anew()

    def nodes_of(self, cls: type) -> list[ObjectNode]:
        return [node for node in self.variables.baseline.by_address.values() if issubclass(node.cls, cls)]

    def lasting_objects(self) -> list[Any]:
        return self.variables.compare(self.scopes(), quick=True).outside_models

    def capture(self) -> Encoding:
        return self.variables.capture(self.scopes())

    def mark(self) -> bytes:
        return self.variables.mark(self.scopes())

    def lost_data(self, replaced: list[Keys]) -> str | None:
        """Why a resumed script must not go on: it trains on data that the loops had `replaced`."""
        baseline, loaders = self.variables.baseline, list(self.rules.loaders.values())
        for path in replaced:
            old, holder = baseline.node_at(path), baseline.node_at(path[:-1])
            in_use = [*loaders, *(objects.attributes(loader).get("dataset") for loader in loaders)]
            if old is None or holder is None or not any(map(old.is_sure_of, in_use)):
                continue
            change = self.variables.compare(self.scopes()).changed.get(holder)
            if change is None or path[-1] not in (change.entries or {}):
                return (
                    f"the loops had replaced {spell(path)}, and the resumed script would train on the first "
                    "one again, since earlier epochs do not run again. Make it at the top of each epoch that "
                    "needs it: write `if epoch >= 5:` and not `== 5`. The checkpoint is still good. To go on "
                    "with the first one, set on_change='continue'."
                )
        return None

    def restore(self, snapshot: Snapshot, mark: bytes | None, *, last: bool) -> None:
        self.variables.restore(snapshot, self.scopes(), mark=mark, last=last)
