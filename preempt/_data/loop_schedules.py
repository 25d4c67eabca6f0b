"""Tells `schedules` of the guard's loops: which schedulers the script has, and how its passes have changed.

Lightning and the Trainer have their own ways to do this.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from preempt._data.cursor import Cursor, SavedPass
from preempt._data.loops import BatchLoop
from preempt._data.rng import State
from preempt._data.schedules import PassSize, Schedules
from preempt._script import exits
from preempt._script.script import Script


class LoopSchedules(Schedules):
    """After a resume, the schedulers follow the checkpoint at the first batch.

    They do not follow it earlier, since a job that trains nothing must leave them alone.
    """

    def __init__(self, script: Script, *, may_refuse: bool) -> None:
        super().__init__(may_refuse=may_refuse)
        self._script = script
        self._tracked: list[Any] = []
        self._saved_passes: dict[str, SavedPass] = {}  # The checkpoint's, until the schedulers have followed.

    def track(self, objects: Iterable[Any]) -> None:
        """Called at `resume()`, while what it tracks is still as the script has built it."""
        self._tracked = list(objects)
        self.look_for_schedulers()

    def look_for_schedulers(self) -> None:
        """The script's variables may hold more of them, which are restored only when it is back."""
        search = self._script.search
        nodes = search.nodes_of(torch.optim.lr_scheduler.LRScheduler) if search else []
        self.note([*self._tracked, *(node.reference() for node in nodes)])

    def close(self) -> None:
        super().close()
        self._tracked = []

    def progress_state(self) -> State:
        """Its entries in the state of a `Progress`."""
        sizes = {name: list(each) for name, each in self._saved_passes.items()}
        return {"schedules": self.state_dict(), "pass_sizes": sizes}

    def load_progress_state(self, saved: State) -> None:
        self.load_state_dict(saved.get("schedules", {}))
        self._saved_passes = {name: SavedPass.of(each) for name, each in saved["loaders"].items()}
        self._saved_passes |= {name: SavedPass(*each) for name, each in saved.get("pass_sizes", {}).items()}

    def follow_if_without_loaders(self) -> None:
        """No first batch will come in a script that has no loader."""
        if self.has_to_follow and not self._saved_passes:
            self.follow()

    def follow_at_batch(self, loop: BatchLoop, cursor: Cursor) -> None:
        passes, self._saved_passes = self._saved_passes, {}
        saved, batches = passes.get(loop.name), cursor.length()
        if saved is None or not saved.batches or not batches or loop.until_step is not None:
            self.follow()
            return
        size = PassSize(
            old_batches=saved.batches if cursor.was_resized_since(saved) else batches,
            new_batches=batches,
            old_ranks=saved.ranks,
            passes=sum(each.passes for each in passes.values()),
            ends_by_steps=exits.ends_by_steps(self._script.position.route()),
            position=lambda: cursor.position,
        )
        self.follow_loop(size)
