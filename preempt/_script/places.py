"""Describes where in its loops the script stands at a save, so that `way_back` can lead it there again."""

from __future__ import annotations

import ast
import dataclasses

from preempt._script import route
from preempt._script.notes import Notes, Place
from preempt._script.position import Position
from preempt._script.route import Role, Round, RunningLoop


@dataclasses.dataclass(frozen=True)
class GuardsLoops:
    """What the guard's own loops know of the place of a save."""

    final: bool = False
    after_loop: bool = False
    """One of them has ended, and no step has come since."""
    cut_short: bool = False
    """The script has left that one with `break`."""
    batches_done: int | None = None
    """In the running pass. None if the loop goes on over several passes."""


def describe(position: Position, guards: GuardsLoops, notes: Notes, *, is_asked: bool) -> Role | None:
    """Fills in the `notes`, and returns the role of the loop at whose head a resumed script goes on.

    A save that the script `is_asked` for may be anywhere. All others are at the end of a loop's body.
    """
    here = position.route()
    notes.passed, notes.passed_batches, notes.wrappers = position.passed, position.passed_batches, []
    if guards.final or not here.loops:
        notes.places = _after_all_loops(position, guards)
        return Role.OWN if notes.goal else None
    if not is_asked:
        position.on_step(here)
    is_below_guards_loop = is_asked and guards.after_loop
    left = position.loop_just_left(here) if is_asked and not is_below_guards_loop else None
    target = None if is_below_guards_loop or left else here.target
    notes.places = []
    for running in here.resumable:
        if here.is_replayed(running, around_batches=is_below_guards_loop):
            where = Round.REPLAYED
        elif running is target and (not is_asked or position.has_stepped_in_round(here)):
            where = Round.NEXT
        else:
            where = Round.SAME
        notes.places.append(_place(running, where, guards, is_goal=running is target))
    notes.places += [_place(each, Round.NEXT, guards, is_goal=False) for each in position.feeders()]
    if guards.batches_done is not None:
        notes.wrappers = [
            {"function": function, "numbers": {ast.unparse(call): ("done", guards.batches_done)}}
            for function, call in position.wrappers()
        ]
    if left is not None:
        notes.places.append({**left, **route.OVER, "is_goal": True})
        return Role.OWN
    return target.role if target else None


def _after_all_loops(position: Position, guards: GuardsLoops) -> list[Place]:
    """A longer run goes on in the last of the outermost loops. After any other save, that loop is over."""
    last = position.last_own_loop()
    if last is None:
        return []
    if not guards.final:
        return [_place(last, Round.OVER, guards, is_goal=not guards.after_loop)]
    is_in_mid_round = guards.cut_short and not last.loop.is_while
    return [_place(last, Round.SAME if is_in_mid_round else Round.NEXT, guards, is_goal=True)]


def _place(running: RunningLoop, where: str, guards: GuardsLoops, *, is_goal: bool) -> Place:
    done = guards.batches_done if running.role is Role.BATCHES else None
    return {
        **running.identity(),
        "round": where,
        "numbers": {} if where == Round.OVER else route.numbers_of(running, done),
        "is_own": running.role is Role.OWN,
        "is_epochs": running.role is Role.EPOCHS,
        "is_goal": is_goal and running.role is Role.OWN,
    }
