"""Counts the passes over `guard.batches` that a resumed script will meet again, outside `guard.epochs`.

A resumed script skips the earlier rounds of a `range` or a `while` loop, and with them their passes. It runs
those of any other loop again. So only the passes since the skipping loops began their current rounds count.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from preempt._script import objects, route, source
from preempt._script.route import Role, Route, RunningLoop


class PassCount:
    def __init__(self) -> None:
        self._counts: dict[tuple[Any, ...], Counter[str]] = {}
        """By the rounds of the skipping loops around a pass. Rounds that are over are dropped."""
        self._seen: set[tuple[Any, ...]] = set()
        self._uncounted: set[str] = set()
        self._latest_is_alone = False
        self.ends_with_a_lone_pass = False
        """Whether the last steps were in a whole pass with no loop around it.

        A new job must not take that pass for the next round of a longer run.
        """

    def begin_pass(self, name: str, here: Route) -> None:
        roles = [each.role for each in here.loops]
        self._latest_is_alone = roles == [Role.BATCHES]
        if Role.EPOCHS in roles or roles[-1:] != [Role.BATCHES] or roles[0] is not Role.OWN:
            self._uncounted.add(name)
            return
        self._uncounted.discard(name)
        own = [each for each in here.loops if each.role is Role.OWN]
        replayed = [each for each in own if here.is_replayed(each, around_batches=True)]
        rounds = [(each.loop, route.numbers_of(each, None)) for each in own if each not in replayed]
        key = (here.loops[0].loop, here.loops[0].callers, *((loop, *at.values()) for loop, at in rounds))
        self._counts = {old: counts for old, counts in self._counts.items() if key[: len(old)] == old}
        if not all(numbers for _, numbers in rounds):
            # A `while` loop has no number. It is in its next round when the same pass comes again.
            site = (name, *here.lines, *map(_item_of, replayed))
            if site in self._seen:
                self._counts, self._seen = {}, set()
            self._seen.add(site)
        self._counts.setdefault(key, Counter())[name] += 1

    def end_pass(self, *, is_whole: bool) -> None:
        """For a pass in which the run has taken steps."""
        self.ends_with_a_lone_pass = is_whole and self._latest_is_alone

    def of(self, name: str) -> int | None:
        """The latest pass is among them. None if that one was in no loop of the script's own."""
        return None if name in self._uncounted else sum(each[name] for each in self._counts.values()) or None


def _item_of(running: RunningLoop) -> tuple[Any, ...]:
    target = getattr(running.loop.node, "target", None)
    values = (source.value_of(each, running.frame) for each in getattr(target, "elts", [target]))
    return tuple(value if type(value) in objects.ATOMS else id(value) for value in values)
