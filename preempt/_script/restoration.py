"""Gives a resumed script its variables back, on its way to the place where it had stopped.

The script runs from its top again. Before it reaches the place of the save, it passes lines that use what
the loops have changed: the top of the interrupted epoch, and the lines below loops that are over. So the
snapshot is applied several times.

At such an earlier line, `pass_by` takes the small values from a *mark*, which is a copy that the earlier
attempt has made at the same line. So the line sees what it saw the first time. At the place of the save,
`arrive` applies the snapshot for the last time, and also puts back the tracked objects.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from preempt._script.introspection import frames
from preempt._script.loops.earlier_files import EarlierFiles
from preempt._script.loops.notes import Notes, Place
from preempt._script.loops.position import Position
from preempt._script.loops.route import Round, Route
from preempt._script.loops.way_back import WayBack
from preempt._script.state import variables
from preempt._script.state.given import Given
from preempt._script.state.loaded import LoadedObjects, Settings
from preempt._script.state.search import Search
from preempt._script.state.snapshot import Snapshot
from preempt.errors import PreemptError


class Restoration:
    """The state of a resume, from `resume()` until the script is back at the place of the save.

    A `finished` script has only empty loops, and is back once it has reached the end of the guard's block.

    Raises:
        PreemptError: If the checkpoint says that it cannot be resumed.
    """

    def __init__(self, snapshot: Snapshot, notes: Notes, search: Search, *, finished: bool) -> None:
        self.notes = notes
        self.is_finished = finished
        self.has_arrived = False
        self._snapshot = snapshot
        self._search = search
        self._file_protection = contextlib.ExitStack()
        # `follow_script` sets these. Under a framework they stay as they are.
        self._loaded: LoadedObjects | None = None
        self._given = Given()
        self._position: Position | None = None
        self._way_back: WayBack | None = None

        # The user may have followed the advice of an earlier error, and ignore such an object by now.
        ignored = search.rules.ignored.names
        lost = {name: why for name, why in notes.unsavable.items() if name.rpartition(".")[2] not in ignored}
        refusal = variables.refusal(lost) or notes.refusal
        if refusal:
            raise PreemptError(f"the checkpoint cannot be resumed: {refusal}")

    def follow_script(
        self, position: Position, loaded: LoadedObjects, given: Given, at_head: Callable[[Place | None], None]
    ) -> None:
        """Begin to lead the script back into its loops. This is not called under a framework.

        `at_head` is passed on to `WayBack`.
        """
        self._loaded = loaded
        self._given = given
        self._position = position

        places = self.notes.places
        passed = self.notes.passed
        if self.is_finished:  # All loops are over.
            passed = [*passed, *places]
            places = []
        was_in_own_loop = any(place["is_own"] for place in places)
        if not (passed or was_in_own_loop or self.notes.counts_batches):
            return  # The guard's loops find their place by themselves.
        if not self.is_finished and not position.has_source():
            raise PreemptError(
                "the checkpoint is from inside the script's own loops, and we can no longer read their "
                "source. If submitit has sent this job, undo your edits to the main script."
            )
        self._way_back = WayBack(position, at_head, places, passed, self.notes.wrappers)

    @property
    def follows_lines(self) -> bool:
        """Whether we trace the script's lines in order to lead it back."""
        return self._way_back is not None

    @property
    def goal(self) -> Place | None:
        """The script's own loop that it has not reached yet, if the save was in one."""
        if self.has_arrived or self.is_finished:
            return None
        return self.notes.goal

    def protect_files(self) -> None:
        """Keep the script from writing its earlier files again. Call this when the loops start."""
        self._file_protection.callback(EarlierFiles(self.notes.saved_at).close)

    def accept_overrides(self, first_settings: Settings) -> None:
        """Keep the settings that the script has changed on purpose. Call this when the loops start."""
        if self._loaded is None or self.is_finished:
            return
        # After a final checkpoint, every changed setting counts as meant for the longer run.
        if self.notes.final:
            first_settings = {}
        self._loaded.accept_overrides(first_settings)

    def pass_by(self, mark: str = "") -> None:
        """Restore the variables at a line before the place of the save."""
        # A `while` loop that runs its earlier rounds again must count them by itself.
        counters = []
        if self._has_replayed_loops:
            here = self._route()
            for running in here.loops:
                if running.loop.is_while and here.is_replayed(running, around_batches=False):
                    counters.append((running.frame, running.loop.counters))
        with _keeping(counters):
            self._search.restore(self._snapshot, self.notes.marks.get(mark), last=False)

    def _route(self) -> Route:
        if self._position is None:
            return Route([], [])
        return self._position.route()

    @property
    def _has_replayed_loops(self) -> bool:
        return any(place["round"] == Round.REPLAYED for place in self.notes.places)

    def arrive(self, mark: str) -> None:
        """Restore the variables and the tracked objects at the place of the save."""
        self._file_protection.close()
        if self._loaded is not None:
            self._loaded.put_back()
            self._given.put_back()
        # A longer run goes on in loops that a flag such as `done` has ended, so those flags stay unset.
        flags = []
        if self.notes.final and not self.is_finished:
            flags = [(running.frame, running.loop.flags) for running in self._route().loops]
        with _keeping(flags):
            self._search.restore(self._snapshot, self.notes.marks.get(mark), last=True)
        self.has_arrived = True
        if self._way_back is not None:
            self._way_back.stop()

    def close(self) -> None:
        """Undo all patches and tracing, also if the script has never arrived."""
        self._file_protection.close()
        if self._way_back is not None and not self.has_arrived:
            self._way_back.abandon()

    def refuse_if_not_back(self, *, has_ended: bool) -> None:
        """Raise if the script has missed its loop. Call this when it has taken a step, or `has_ended`."""
        if self.has_arrived or self.is_finished:
            return
        goal = self.goal
        if goal is None and has_ended and self._has_replayed_loops:
            goal = self.notes.places[-1]
        if goal is None:
            return
        what = "ended" if has_ended else "taken a step"
        raise PreemptError(
            f"the resumed script has {what} before it came back to the loop in which it had stopped, "
            f"`{goal['text']}` in {goal['function']}. It would repeat or miss steps. If you "
            "have edited the script, undo that. Otherwise take all steps in loops over guard.epochs() "
            "and guard.batches(), and start a new run."
        )


@contextlib.contextmanager
def _keeping(chosen: Iterable[tuple[FrameType, set[str]]]) -> Iterator[None]:
    """After the block, give the named variables of each frame the values that they had before it."""
    before = [(frame, names, frames.variables(frame)) for frame, names in chosen]
    yield
    for frame, names, values in before:
        frames.assign(frame, {name: values[name] for name in names & values.keys()})
