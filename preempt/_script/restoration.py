"""Gives a resumed script its variables back, on its way to the place where it had stopped.

The script runs from its top again, and passes lines that use what the loops have changed: the top of the
interrupted epoch, and the lines below loops that are over. So the snapshot is applied several times. At such
a line the small values come from a mark, which the earlier attempt has made at the same line. The last time
is at the place of the save, and there the tracked objects are put back too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from preempt._script import frames, variables
from preempt._script.earlier_files import EarlierFiles
from preempt._script.encoding import Snapshot
from preempt._script.given import Given
from preempt._script.loaded import LoadedObjects
from preempt._script.notes import Notes, Place
from preempt._script.position import Position
from preempt._script.route import Round, Route
from preempt._script.search import Search
from preempt._script.way_back import WayBack
from preempt.errors import PreemptError


class Restoration:
    """A `finished` script has only empty loops, and is back once it has come to the guard's end."""

    def __init__(self, snapshot: Snapshot, notes: Notes, search: Search, *, finished: bool) -> None:
        self._snapshot, self.notes, self._search, self.is_finished = snapshot, notes, search, finished
        self.has_arrived = False
        self.loaded: LoadedObjects | None = None
        self._given = Given()
        self._way_back: WayBack | None = None
        self._position: Position | None = None
        self._files = contextlib.ExitStack()
        ignored = search.rules.ignored.names
        lost = {name: why for name, why in notes.unsavable.items() if name.rpartition(".")[2] not in ignored}
        refusal = variables.refusal(lost) or notes.refusal
        if refusal:
            raise PreemptError(f"the checkpoint cannot be resumed: {refusal}")

    def follow_script(
        self, position: Position, loaded: LoadedObjects, given: Given, at_head: Callable[[Place | None], None]
    ) -> None:
        """For a script that has loops of its own, and no framework's. `at_head` is for `WayBack`."""
        self.loaded, self._given, self._position, notes = loaded, given, position, self.notes
        places, passed = notes.places, notes.passed
        if self.is_finished:
            places, passed = [], [*passed, *places]
        if passed or notes.counts_batches or any(place["is_own"] for place in places):
            if not (self.is_finished or position.has_source()):
                raise PreemptError(
                    "the checkpoint is from inside the script's own loops, and we can no longer read their "
                    "source. If submitit has sent this job, undo your edits to the main script."
                )
            self._way_back = WayBack(position, at_head, places, passed, notes.wrappers)

    @property
    def follows_lines(self) -> bool:
        return self._way_back is not None

    @property
    def goal(self) -> Place | None:
        """The loop of its own that the script has yet to come to."""
        return None if self.has_arrived or self.is_finished else self.notes.goal

    def protect_files(self) -> None:
        """Call this when the loops start."""
        self._files.callback(EarlierFiles(self.notes.saved_at).close)

    def pass_by(self, mark: str = "") -> None:
        # A `while` loop that runs its earlier rounds again must count them by itself.
        here = self._route() if self._has_replayed_loops else Route([], [])
        replayed = (each for each in here.loops if here.is_replayed(each, around_batches=False))
        with _keeping((each.frame, each.loop.counters) for each in replayed if each.loop.is_while):
            self._search.restore(self._snapshot, self.notes.marks.get(mark), last=False)

    def _route(self) -> Route:
        return self._position.route() if self._position else Route([], [])

    @property
    def _has_replayed_loops(self) -> bool:
        return any(place["round"] == Round.REPLAYED for place in self.notes.places)

    def arrive(self, mark: str) -> None:
        self._files.close()
        if self.loaded is not None:
            self.loaded.put_back()
            self._given.put_back()
        # A longer run goes on in the loops that a flag such as `done` has ended.
        extended = self._route().loops if self.notes.final and not self.is_finished else []
        with _keeping((each.frame, each.loop.flags) for each in extended):
            self._search.restore(self._snapshot, self.notes.marks.get(mark), last=True)
        self.has_arrived = True
        if self._way_back is not None:
            self._way_back.stop()

    def close(self) -> None:
        self._files.close()
        if self._way_back is not None and not self.has_arrived:
            self._way_back.abandon()

    def refuse_if_lost(self, what: str) -> None:
        """The script has gone on with `what`, so it must be back by now."""
        goal = self.goal
        if goal is None and self._has_replayed_loops and not (self.has_arrived or self.is_finished):
            goal = self.notes.places[-1] if what == "ended" else None
        if goal is not None:
            raise PreemptError(
                f"the resumed script has {what} before it came back to the loop in which it had stopped, "
                f"`{goal['text']}` in {goal['function']}. It would repeat or miss steps. If you "
                "have edited the script, undo that. Otherwise take all steps in loops over guard.epochs() "
                "and guard.batches(), and start a new run."
            )


@contextlib.contextmanager
def _keeping(chosen: Iterable[tuple[FrameType, set[str]]]) -> Iterator[None]:
    """After the block, these variables have the values that they have now."""
    before = [(frame, names, frames.variables(frame)) for frame, names in chosen]
    yield
    for frame, names, values in before:
        frames.assign(frame, {name: values[name] for name in names & values.keys()})
