"""Tells `Schedules` where a fit stands in its epochs, so that they can follow another number of steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from preempt._data.schedules import EpochPlace, Schedules
from preempt.integrations._lightning import private


class FitSchedules:
    def __init__(self, trainer: Any, *, may_refuse: bool) -> None:
        self._trainer, self._schedules = trainer, Schedules(may_refuse=may_refuse)
        # A callback may change it from epoch to epoch, and `estimated_stepping_batches` goes by this value.
        self._accumulation = trainer.accumulate_grad_batches
        self._saved: dict[str, Any] | None = None
        """From the checkpoint, until the schedulers have followed it."""

    def note_and_restore(self, restore: Callable[[], None]) -> None:
        """Around the call in which Lightning loads the optimizers and schedulers, if it has a checkpoint."""
        configs = self._trainer.lr_scheduler_configs
        self._schedules.note([*self._trainer.optimizers, *(config.scheduler for config in configs)])
        restore()

    def on_batch(self) -> None:
        self._schedules.on_batch(self._trainer.global_step)

    def close(self) -> None:
        self._schedules.close()

    def state_dict(self, *, inside: bool) -> dict[str, Any]:
        """`inside` an epoch, or between two. The keys are stored."""
        if self._saved is not None:
            return self._saved
        place = self._place(inside)
        return {"place": place and dataclasses.astuple(place), "schedules": self._schedules.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self._schedules.load_state_dict(saved.get("schedules", {}))

    def follow(self, *, inside: bool, resized: bool) -> None:
        """Call this once Lightning's counters stand where the fit goes on."""
        trainer, saved, self._saved = self._trainer, self._saved or {}, None
        new = self._place(inside)
        old = EpochPlace(*saved["place"]) if saved.get("place") else None
        if new is not None and new.steps and resized and not saved:  # An earlier release has noted no place.
            steps = trainer.global_step
            old = EpochPlace(steps, round(steps * new.steps_per_epoch / new.steps))
        if (
            old is None
            or new is None
            or old.steps_per_epoch == new.steps_per_epoch
            or not self._ends_by_epochs()
        ):
            self._schedules.follow()
        else:
            self._schedules.follow_trainer(old, new, trainer.max_epochs, self._is_per_step)

    def _place(self, inside: bool) -> EpochPlace | None:
        """None if the loader has no length."""
        trainer, batches = self._trainer, self._trainer.num_training_batches
        if batches in (0, math.inf):
            return None
        per_epoch = math.ceil(batches / self._accumulation)
        done = private.get(trainer, "batches of the epoch") if inside else 0
        steps_done = per_epoch if done >= batches else done // self._accumulation
        return EpochPlace(private.get(trainer, "epoch") * per_epoch + steps_done, per_epoch)

    def _ends_by_epochs(self) -> bool:
        trainer = self._trainer
        has_epochs = trainer.max_epochs not in (None, -1)
        return has_epochs and trainer.estimated_stepping_batches != trainer.max_steps

    def _is_per_step(self, scheduler: Any, count: int) -> bool:
        """Under manual optimization the `interval` means nothing, and only the count tells."""
        trainer = self._trainer
        intervals = [each.interval for each in trainer.lr_scheduler_configs if each.scheduler is scheduler]
        return "step" in intervals or count > trainer.current_epoch + 1 or count == trainer.global_step == 1
