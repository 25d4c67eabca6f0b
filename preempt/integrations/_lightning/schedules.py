"""Keeps a fit's learning-rate schedules right when an epoch gets another number of steps.

That happens if a job comes back with another number of ranks, batch size or accumulation. `Schedules` moves
the schedulers to the same fraction of the training. This module tells it where the fit stood in its epochs,
and where it stands now.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from preempt._data.learning_rate.schedules import EpochPlace, Schedules
from preempt.integrations._lightning import private


class FitSchedules:
    """The schedulers of one fit, on one rank."""

    def __init__(self, trainer: Any, *, may_refuse: bool) -> None:
        """With `may_refuse`, a schedule that cannot follow a change is an error."""
        self._trainer = trainer
        self._schedules = Schedules(may_refuse=may_refuse)
        # A callback may change this from epoch to epoch, but `estimated_stepping_batches` uses the first
        # value.
        self._accumulation = trainer.accumulate_grad_batches
        self._saved: dict[str, Any] | None = None
        """The state from the checkpoint, until `follow` has used it."""

    def note_and_restore(self, original: Callable[[], None]) -> None:
        """Note the schedulers as the script has built them, before Lightning loads their saved states."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        self._schedules.note([*self._trainer.optimizers, *schedulers])
        original()

    def on_batch(self) -> None:
        self._schedules.on_batch(self._trainer.global_step)

    def close(self) -> None:
        self._schedules.close()

    def state_dict(self, *, mid_epoch: bool) -> dict[str, Any]:
        """Return the state for a checkpoint. The keys are stored."""
        if self._saved is not None:  # This job has trained nothing, so the schedulers are where they were.
            return self._saved
        place = self._current_place(mid_epoch)
        stored_place = dataclasses.astuple(place) if place else None
        return {"place": stored_place, "schedules": self._schedules.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._schedules.load_state_dict(saved.get("schedules", {}))

    def follow(self, *, mid_epoch: bool, resized: bool) -> None:
        """Move the schedulers if need be. Call this once Lightning's counters stand where the fit goes on."""
        saved = self._saved or {}
        self._saved = None
        new = self._current_place(mid_epoch)
        old = self._saved_place(saved, new, resized=resized)
        if old is None or new is None:
            self._schedules.follow()
        elif old.steps_per_epoch != new.steps_per_epoch and self._is_limited_by_epochs():
            self._schedules.follow_trainer(old, new, self._trainer.max_epochs, self._is_stepped_per_batch)
        else:
            self._schedules.follow()

    def _saved_place(
        self, saved: dict[str, Any], new: EpochPlace | None, *, resized: bool
    ) -> EpochPlace | None:
        """Return where the fit stood at the save, in steps of its size then, or None if that is unknown."""
        if saved.get("place"):
            return EpochPlace(*saved["place"])
        if saved or not resized:
            return None
        # An earlier release wrote this checkpoint, and stored no place. We work it out from the step count.
        if new is None or not new.steps:
            return None
        steps = self._trainer.global_step
        return EpochPlace(steps, round(steps * new.steps_per_epoch / new.steps))

    def _current_place(self, mid_epoch: bool) -> EpochPlace | None:
        """Return where the fit stands, in steps of the present size, or None if the loader has no length."""
        trainer = self._trainer
        batches = trainer.num_training_batches
        if batches in (0, math.inf):
            return None
        steps_per_epoch = math.ceil(batches / self._accumulation)
        batches_done = private.get(trainer, "batches of the epoch") if mid_epoch else 0
        # An epoch's last step may have fewer batches than the others.
        steps_done = steps_per_epoch if batches_done >= batches else batches_done // self._accumulation
        return EpochPlace(private.get(trainer, "epoch") * steps_per_epoch + steps_done, steps_per_epoch)

    def _is_limited_by_epochs(self) -> bool:
        """Return whether `max_epochs` ends the fit, and not `max_steps`."""
        trainer = self._trainer
        has_max_epochs = trainer.max_epochs not in (None, -1)
        return has_max_epochs and trainer.estimated_stepping_batches != trainer.max_steps

    def _is_stepped_per_batch(self, scheduler: Any, count: int) -> bool:
        """Return whether a scheduler that has stepped `count` times counts steps, and not epochs."""
        trainer = self._trainer
        intervals = [each.interval for each in trainer.lr_scheduler_configs if each.scheduler is scheduler]
        if "step" in intervals:
            return True
        # Under manual optimization the `interval` means nothing, and only the count tells.
        return bool(count > trainer.current_epoch + 1 or count == trainer.global_step == 1)
