"""Decides where the search for the script's state begins, and when its baseline is taken.

The baseline should show the script at the moment when its loops start. The guard's own loops tell us of that
moment. A `while` or a `range` loop does not, so there we keep the baseline of `resume()`, and at the first
step we add the variables that the script has made since then outside its loops.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from preempt._script import frames, objects
from preempt._script.baseline import ObjectNode
from preempt._script.encoding import Encoding, Snapshot
from preempt._script.position import Position
from preempt._script.route import Route
from preempt._script.rules import Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.variables import Variables

Names = dict[str, list[str]]
"""Variables, by the name of their scope."""


class Search:
    """Making one takes the first baseline: of what is `given`, and of the frames of a `position`."""

    def __init__(self, rules: Rules, given: Mapping[str, Any], position: Position | None) -> None:
        self.rules, self._given, self._position = rules, dict(given), position
        self.variables = Variables(rules, self.scopes())
        self.added: Names = {}
        """What has joined the baseline of `resume()`. A resumed script must add the same."""

    def scopes(self) -> dict[str, Scope]:
        running = self._position.scopes() if self._position else {}
        return {GIVEN: Scope(GIVEN, dict(self._given)), **running}

    def start_anew(self) -> None:
        self.variables = Variables(self.rules, self.scopes())

    def start_from(self, roots: Mapping[str, Any], opened: Collection[Any]) -> None:
        """For an adapter. Of the framework's `opened` objects, only the user's part is searched."""
        self._given, self.rules.opened = dict(roots), set(map(id, opened))
        for root in roots.values():
            if not objects.is_machinery(type(root)):
                frames.adopt(objects.namespace_of(type(root)))
        self.start_anew()

    def add_what_is_above(self, here: Route) -> None:
        """Adds the variables that no running loop assigns, down to the outermost loop's frame."""
        depth = here.stack.index(here.loops[0].frame) + 1 if here.loops else len(here.stack)
        names = {}
        for name, scope in self.scopes().items():
            if scope.frame in here.stack[:depth]:
                running = [each.loop for each in here.loops if each.frame is scope.frame]
                assigned = set().union(*(loop.variables for loop in running))
                names[name] = [each for each in scope.read() if each not in assigned]
        self.add(names, late=True)

    def add(self, names: Names, *, late: bool) -> None:
        """If it is `late`, the loops have run already, and may have changed these variables in place."""
        now, roots = self.scopes(), self.variables.baseline.roots
        for scope in (name for name in now if name in names):
            known = roots[scope].entries if scope in roots else {}
            present = now[scope].read()
            self.added[scope] = [name for name in names[scope] if name in present and name not in known]
        self.variables.extend(now, self.added, late=late)

    def nodes_of(self, cls: type) -> list[ObjectNode]:
        return [node for node in self.variables.baseline.by_address.values() if issubclass(node.cls, cls)]

    def lasting_objects(self) -> list[Any]:
        return self.variables.compare(self.scopes(), quick=True).outside_models

    def capture(self) -> Encoding:
        return self.variables.capture(self.scopes())

    def mark(self) -> bytes:
        return self.variables.mark(self.scopes())

    def restore(self, snapshot: Snapshot, mark: bytes | None, *, last: bool) -> None:
        self.variables.restore(snapshot, self.scopes(), mark=mark, last=last)
