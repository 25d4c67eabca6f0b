"""Counts the passes over `guard.batches`, outside `guard.epochs`, that a resumed script will meet again.

A pass is one run through a loader. A resumed script must find the finished passes empty, so the guard has to
know how many come before the interrupted one.

That is not simply all passes so far. A resumed script skips the earlier rounds of a `range` or a `while`
loop, and their passes with them. It runs the earlier rounds of any other loop again. So we count only the
passes since the loops that skip began their current rounds.
"""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

from preempt._script.introspection import objects, source
from preempt._script.loops import route
from preempt._script.loops.route import Role, Route, RunningLoop


class PassCount:
    """The number of such passes for each loader."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Any, ...], Counter[str]] = {}
        """By the current rounds of the skipping loops around a pass. Rounds that are over are dropped."""
        self._seen: set[tuple[Any, ...]] = set()
        """The places at which a pass has begun in the current round of a `while` loop."""
        self._uncounted: set[str] = set()
        """The loaders whose latest pass was not inside one of the script's own loops."""
        self._latest_is_alone = False
        self.ends_with_a_lone_pass = False
        """Whether the last steps were in a whole pass with no loop around it.

        A new job must not take that pass for the next round of a longer run.
        """

    def begin_pass(self, name: str, here: Route) -> None:
        """Count a pass over the loader with this name, which begins at the end of this route."""
        roles = [running.role for running in here.loops]
        self._latest_is_alone = roles == [Role.BATCHES]
        is_in_own_loop = roles[:1] == [Role.OWN] and roles[-1] is Role.BATCHES
        if Role.EPOCHS in roles or not is_in_own_loop:
            self._uncounted.add(name)
            return
        self._uncounted.discard(name)

        own = [running for running in here.loops if running.role is Role.OWN]
        replayed = [running for running in own if here.is_replayed(running, around_batches=True)]
        rounds = [(each.loop, route.numbers_of(each, None)) for each in own if each not in replayed]
        outermost = here.loops[0]
        key = (outermost.loop, outermost.callers, *((loop, *numbers.values()) for loop, numbers in rounds))
        # Keep only the counts of the rounds that are still running. Their keys are beginnings of this one.
        self._counts = {old: counts for old, counts in self._counts.items() if key[: len(old)] == old}

        if not all(numbers for _, numbers in rounds):
            # A `while` loop has no number. We know that it is in its next round when a pass comes again.
            site = (name, *here.lines, *map(_current_item, replayed))
            if site in self._seen:
                self._counts = {}
                self._seen = set()
            self._seen.add(site)
        self._counts.setdefault(key, Counter())[name] += 1

    def end_pass(self, *, is_whole: bool) -> None:
        """Call this at the end of a pass in which the run has taken steps."""
        self.ends_with_a_lone_pass = is_whole and self._latest_is_alone

    def of(self, name: str) -> int | None:
        """The number of passes over this loader that a resumed script will meet, including the latest.

        Returns None if there is none, or if the latest pass was not inside one of the script's own loops.
        """
        if name in self._uncounted:
            return None
        total = sum(counts[name] for counts in self._counts.values())
        return total or None


def _current_item(running: RunningLoop) -> tuple[Any, ...]:
    """A hashable stand-in for the values of the loop's variables, which keeps none of them alive."""
    target: ast.expr | None = getattr(running.loop.node, "target", None)
    variables = getattr(target, "elts", [target])
    values = [source.value_of(variable, running.frame) for variable in variables]
    return tuple(value if type(value) in objects.ATOMS else id(value) for value in values)
