"""The cursors of one guard, by the names that the script gives its loaders.

A checkpoint is loaded at `resume()`, but we see a loader only when the script passes it to `guard.batches()`.
So each loader's saved state waits here until a loop over that name starts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

from preempt._data import stored
from preempt._data.cursor import Cursor, LastingObjects
from preempt._data.loaders import set_epoch
from preempt._data.rng import State


class NamedCursors:
    """Holds a `Cursor` for each name, and watches the script's calls of `set_epoch` until `close()`."""

    def __init__(self, *, exact: bool, lasting: LastingObjects | None) -> None:
        self._exact = exact
        self._lasting = lasting
        self._cursors: dict[str, Cursor] = {}
        self._saved: dict[str, State] = {}  # The saved states that no cursor has been given yet.
        self._back_since = 0  # When the resumed script came back, on the clock of `set_epoch`.
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(set_epoch.watching())

    def __getitem__(self, name: str) -> Cursor:
        return self._cursors[name]

    def bind(self, name: str, loader: Any) -> Cursor:
        """Return the cursor of this name, over `loader`. The script may have built that loader anew."""
        cursor = self._cursors.get(name)
        if cursor is None:
            cursor = Cursor(loader, name=name, exact=self._exact, lasting=self._lasting)
            self._cursors[name] = cursor
            cursor.allow_refusals(name not in self._saved)
        elif cursor.loader is not loader:
            cursor.check_rebuilt(loader)
            cursor.rebind(loader)
        return cursor

    def restore(self, name: str, loader: Any, *, in_place: bool) -> Cursor:
        """Do what `bind` does, and give the cursor its saved state if it has not had that yet.

        `Cursor.load_state_dict` explains `in_place`.
        """
        cursor = self.bind(name, loader)
        if name in self._saved:
            cursor.load_state_dict(self._saved.pop(name), in_place=in_place, back_since=self._back_since)
        return cursor

    def begin_loops(self) -> None:
        """Note that the first loop starts. The script may have defined or imported samplers by now."""
        set_epoch.watch_from_now()

    def resume_between_epochs(self) -> None:
        """Note that the script is back between two epochs. Its later `set_epoch` calls are for the next."""
        self._back_since = set_epoch.watch_from_now()

    def keep_for_later(self, name: str) -> None:
        """Have the next `restore` bring the cursor back to where it is now."""
        self._saved[name] = self._cursors[name].state_dict()

    def saved_mid_pass(self, name: str) -> bool:
        """Return whether a state is waiting for this name that was saved in the middle of a pass."""
        if name not in self._saved:
            return False
        return stored.decode(stored.CURSOR, self._saved[name])["open_pass"] is not None

    def state_dict(self, between: Collection[str]) -> dict[str, State]:
        """Return each loader's state by name. The loaders in `between` are saved as between two passes."""
        states = {name: cursor.state_dict(between=name in between) for name, cursor in self._cursors.items()}
        return states | self._saved  # A state that is still waiting is passed on as it is.

    def load_state_dict(self, states: dict[str, State]) -> None:
        self._saved = dict(states)
        self._back_since = set_epoch.watch_from_now()

    @staticmethod
    def resized(states: dict[str, State]) -> dict[str, State]:
        """Return a copy of `states` that is marked as coming from a job with another number of ranks."""
        flag = stored.encode(stored.CURSOR, {"resized": True})
        return {name: state | flag for name, state in states.items()}

    def close(self) -> None:
        """Close every cursor, even if one of them raises, and stop watching `set_epoch`."""
        # We let go of the loaders too. If the garbage collector must end persistent workers, torch takes 5 s.
        with self._undo as undo:
            while self._cursors:
                _, cursor = self._cursors.popitem()
                undo.callback(cursor.close)
