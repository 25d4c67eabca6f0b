"""What all kinds of pass have in common. A pass is one iteration over a loader.

A pass saves the random state in which it began. To resume it, we go back to that state, start the pass again,
and move to the saved position. Then we put the generators back, so that the script does not notice that
anything was drawn. The subclasses of `Pass` differ in how they move to the position.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from preempt._data import plain
from preempt._data.loaders.loader_adapter import LoaderAdapter
from preempt._data.loaders.loader_checks import LoaderLog
from preempt._data.loaders.owned import OwnedState
from preempt._data.passes.source import Source, read_past
from preempt._data.rng import State


@dataclass(frozen=True)
class PassContext:
    """What all passes over one loader share.

    Attributes:
        name: The loader's name in messages.
        adapter: Our access to the loader.
        owned: The generators and counters of the loader's parts.
        rank: This process's rank.
        prefetched: Whether the caller may fetch a batch before it has trained on the previous one.
        log: Takes messages about this loader.
        is_lasting: Tells whether the script keeps an object from one epoch to the next.
    """

    name: str
    adapter: LoaderAdapter
    owned: OwnedState
    rank: int
    prefetched: bool
    log: LoaderLog
    is_lasting: Callable[[object], bool]


class PassStart(NamedTuple):
    """Where a pass begins in this attempt."""

    number: int
    """Which of the loader's passes it is, counted from 1."""
    position: int
    """How many of its batches were done before the stop."""
    saved: State | None
    """None for a new pass. Otherwise its `state_dict()` at `position`, or `{}` if there is none that fits."""


class Pass:
    """Hands out a loader's batches, from the start position on.

    A subclass makes the `Source` inside `_opening`, and decides whether its items are indices or batches.
    """

    def __init__(self, context: PassContext, start: PassStart) -> None:
        self._context = context
        self._adapter = context.adapter
        self._owned = context.owned
        self._start = start.position
        self._saved = start.saved
        # This number goes into the seeds of the batches, so that each pass and each rank has its own.
        self._salt = hash((start.number, context.rank))
        self._source: Source

    def draw(self) -> Any:
        """Return the next batch, or `END`."""
        return self._source.draw()

    def state_dict(self, position: int) -> State:
        """Return the state from which this pass can go on after `position` batches."""
        return self._source.state_dict()

    def next_stream_state(self) -> Any:
        """Return the state in which a stream will begin its next pass, or None if there is no such state."""
        return None

    def state_for_replay(self) -> Any:
        """Return `next_stream_state()` if a resume may have to replay the next pass from it, or else None."""
        return None

    def note_changed_counters(self) -> None:
        """Have checkpoints hold those counters of the loader's parts that this pass has changed."""
        self._owned.save_counters_changed_since(self._source.at_iter)

    def end(self) -> None:
        """Give up the rest of the pass, and end the workers unless they are persistent."""
        self._source.close()
        if self._adapter.workers and not self._adapter.has_persistent_workers:
            self._adapter.close()

    @contextlib.contextmanager
    def _opening(self, *, isolate: bool) -> Iterator[None]:
        """Make the source. The block then starts the loader, and moves it to the start position.

        For a resumed pass, the block runs in the random state in which the pass first began, and whatever it
        draws is undone afterwards. `Source` explains `isolate`.
        """
        undoing_draws = contextlib.nullcontext() if self._saved is None else self._owned.fork_rng()
        with undoing_draws:
            if self._saved:
                self._owned.rewind(self._saved["at_iter"])
            self._source = Source(self._owned, isolate=isolate)
            yield

    @contextlib.contextmanager
    def _opening_and_keeping_counters(self, *, isolate: bool) -> Iterator[None]:
        """Do what `_opening` does, but do not undo the changes of counters that the checkpoint lacks.

        A replay is the only way to bring such a counter to the value that it had before the stop.
        """
        with self._opening(isolate=isolate):
            yield
            counters = {} if self._saved is None else self._owned.unsaved_counters()
        if counters:
            self._owned.restore(counters)

    def _saved_stream_state(self) -> Any:
        """Return the stream's own state from the middle of this pass, or None if the checkpoint has none."""
        return self._saved.get("stream_state") if self._saved else None

    def _has_saved_stream_state_for(self, position: int) -> bool:
        """Return whether the checkpoint has the stream's state, and nothing was trained since the resume."""
        return position == self._start and self._saved_stream_state() is not None

    def _replay(self, saved: State, reason: str) -> bool:
        """Load and drop the batches before the start. Return whether they came as before the stop."""
        context = self._context
        if self._start:
            context.log.info(f"replaying {self._start} batches, as {reason}")
        skip = functools.partial(read_past, context.name, show=context.rank == 0)
        return self._source.replay(saved, self._start, skip)

    def _warn_of_state(self, error: plain.NotPlain) -> None:
        """Warn that the stream's `state_dict()` cannot be saved."""
        self._context.log.warning(
            f"its state holds {error}, which a checkpoint cannot store, so a resumed run will replay the "
            "epoch. Keep to dicts, lists, arrays, tensors, numbers and strings."
        )

    def _warn_of_difference(self, what: str) -> None:
        """Warn that the pass did not come back as it was."""
        self._context.log.warning(
            f"{what} than before the stop, so samples may repeat or be missed in this epoch, and the run is "
            "not bit-exact. Draw from the global generators, or from one that it keeps as an attribute."
        )
