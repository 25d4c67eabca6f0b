"""Connects `Schedules` to the guard's loops.

It finds the script's learning-rate schedulers, and tells `Schedules` how the length of a pass has changed
since the checkpoint. The adapters for Lightning and the `Trainer` do the same in their own ways.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from preempt._data.cursor import Cursor, SavedPass
from preempt._data.learning_rate.schedules import PassSize, Schedules
from preempt._data.loops.resume_point import BatchLoop
from preempt._data.rng import State
from preempt._script.loops import exits
from preempt._script.script import Script


class LoopSchedules(Schedules):
    """The schedulers of a plain script.

    After a resume, they are brought in line with the checkpoint ("follow" it) at the first batch. That must
    not happen earlier, since a job that trains nothing must leave them as they were saved.
    """

    def __init__(self, script: Script, *, may_refuse: bool) -> None:
        super().__init__(may_refuse=may_refuse)
        self._script = script
        self._tracked: list[Any] = []
        # The size of each loader's pass in the checkpoint, until the schedulers have followed.
        self._saved_passes: dict[str, SavedPass] = {}

    def track(self, objects: Iterable[Any]) -> None:
        """Look at what `resume()` tracks, while it is still as the script has built it."""
        self._tracked = list(objects)
        self.look_for_schedulers()

    def look_for_schedulers(self) -> None:
        """Note the tracked schedulers, and those in the script's variables.

        The latter are restored only when the script is back at its loop, so they are still as it built them.
        """
        candidates = list(self._tracked)
        search = self._script.search
        if search:
            nodes = search.nodes_of(torch.optim.lr_scheduler.LRScheduler)
            candidates += [node.reference() for node in nodes]
        self.note(candidates)

    def close(self) -> None:
        super().close()
        self._tracked = []

    def progress_state(self) -> State:
        """Return the entries that the schedulers add to the state of a `Progress`."""
        # If we save before the schedulers have followed, the next attempt needs the old sizes too.
        sizes = {name: list(saved_pass) for name, saved_pass in self._saved_passes.items()}
        return {"schedules": self.state_dict(), "pass_sizes": sizes}

    def load_progress_state(self, saved: State) -> None:
        """Take over those entries from the saved state of a `Progress`."""
        self.load_state_dict(saved.get("schedules", {}))
        self._saved_passes = {name: SavedPass.of(state) for name, state in saved["loaders"].items()}
        for name, fields in saved.get("pass_sizes", {}).items():
            self._saved_passes[name] = SavedPass(*fields)

    def follow_if_without_loaders(self) -> None:
        """Follow the checkpoint now if the script has no loader, since no first batch will come."""
        if self.has_to_follow and not self._saved_passes:
            self.follow()

    def follow_at_batch(self, loop: BatchLoop, cursor: Cursor) -> None:
        """Follow the checkpoint, at the first batch after a resume."""
        saved_passes = self._saved_passes
        self._saved_passes = {}
        saved = saved_passes.get(loop.name)
        batches = cursor.length()
        # If a length is unknown, or the run is measured in steps, each scheduler keeps its count.
        if saved is None or not saved.batches or not batches or loop.until_step is not None:
            self.follow()
            return
        size = PassSize(
            old_batches=saved.batches if cursor.was_resized_since(saved) else batches,
            new_batches=batches,
            old_ranks=saved.ranks,
            passes=sum(saved_pass.passes for saved_pass in saved_passes.values()),
            ends_by_steps=exits.ends_by_steps(self._script.position.route()),
            position=lambda: cursor.position,
        )
        self.follow_loop(size)
