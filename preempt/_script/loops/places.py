"""Describes where in its loops the script is at a save, so that `way_back` can lead it there again.

Most saves happen at the end of a loop's body, and a resumed script goes on with the next round. A
`guard.save()` can stand anywhere, and the final save comes after all loops. These two need more care.
"""

from __future__ import annotations

import ast
import dataclasses
from typing import Any

from preempt._script.loops import route
from preempt._script.loops.notes import Notes, Place
from preempt._script.loops.position import Position
from preempt._script.loops.route import Role, Round, RunningLoop


@dataclasses.dataclass(frozen=True)
class GuardsLoops:
    """What `guard.epochs` and `guard.batches` know of the place of a save."""

    final: bool = False
    """Whether this is the last save of the training."""
    after_loop: bool = False
    """Whether one of the guard's loops has ended, and no step has come since."""
    cut_short: bool = False
    """Whether the script has left that loop with `break`."""
    batches_done: int | None = None
    """The number of finished batches in the running pass. None if the loop goes on over several passes."""
    running: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The loaders whose loops are running, by name."""


def describe(position: Position, guards: GuardsLoops, notes: Notes, *, is_asked: bool) -> Role | None:
    """Write the script's place into the `notes`. `is_asked` says that the script has called `guard.save()`.

    Returns the role of the loop at whose head a resumed script goes on, if there is one.
    """
    here = position.route()
    notes.passed = position.passed
    notes.passed_batches = position.passed_batches
    notes.wrappers = []
    if guards.final or not here.loops:
        notes.places = _after_all_loops(position, guards)
        if notes.goal is None:
            return None
        return Role.OWN

    # A `guard.save()` may stand below an inner loop that has ended. A resumed script then goes on below
    # that loop, and not at the head of the target.
    target = here.target
    is_below_guards_loop = False
    ended_loop = None
    if not is_asked:
        position.on_step(here)
    elif guards.after_loop:
        is_below_guards_loop = True
    else:
        ended_loop = position.loop_just_left(here)
    if is_below_guards_loop or ended_loop is not None:
        target = None
    is_round_done = not is_asked or position.has_stepped_in_round(here)

    notes.places = []
    for running in here.resumable:
        if here.is_replayed(running, around_batches=is_below_guards_loop):
            where = Round.REPLAYED
        elif running is target and is_round_done:
            where = Round.NEXT
        else:
            where = Round.SAME
        notes.places.append(_place(running, where, guards, is_goal=running is target))
    notes.places += [_place(feeder, Round.NEXT, guards, is_goal=False) for feeder in position.feeders()]
    notes.wrappers = _wrappers(position, guards)

    if ended_loop is not None:
        notes.places.append({**ended_loop, **route.OVER, "is_goal": True})
        return Role.OWN
    if target is None:
        return None
    return target.role


def _wrappers(position: Position, guards: GuardsLoops) -> list[Place]:
    """How far each count around the running batches has come."""
    if guards.batches_done is None:
        return []
    return [
        {"function": function, "numbers": {ast.unparse(call): ("done", guards.batches_done)}}
        for function, call in position.wrappers()
    ]


def _after_all_loops(position: Position, guards: GuardsLoops) -> list[Place]:
    """The places for a save below the loops.

    After a final save, a job with more steps goes on in the last outermost loop. After any other save, that
    loop is over.
    """
    last = position.last_own_loop()
    if last is None:
        return []
    if not guards.final:
        return [_place(last, Round.OVER, guards, is_goal=not guards.after_loop)]
    if guards.cut_short and not last.loop.is_while:  # The script has left the loop in the middle of a round.
        return [_place(last, Round.SAME, guards, is_goal=True)]
    return [_place(last, Round.NEXT, guards, is_goal=True)]


def _place(running: RunningLoop, where: str, guards: GuardsLoops, *, is_goal: bool) -> Place:
    """The stored description of one loop. `where` is the `Round` in which a resumed script goes on."""
    numbers = {}
    if where != Round.OVER:
        done = guards.batches_done if running.role is Role.BATCHES else None
        numbers = route.numbers_of(running, done)
    return {
        **running.identity(),
        "round": where,
        "numbers": numbers,
        "is_own": running.role is Role.OWN,
        "is_epochs": running.role is Role.EPOCHS,
        "is_goal": is_goal and running.role is Role.OWN,
    }
