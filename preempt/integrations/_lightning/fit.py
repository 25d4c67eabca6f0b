"""The safe points in Lightning's loops, and how a resumed run gets back to each of them.

Lightning's own restart guesses from its counters where a run stood, and then skips hooks, validations and
schedulers. So a resumed run begins here as any other does, with the hooks that start training and the
epoch, while its loaders are empty. Just before the saved safe point the restore is finished: everything is
set to what was saved once more, and the loop goes on from there.
"""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._base.patches import nothing
from preempt._data import rng
from preempt._data.early_end import Patience, stays_ended_early
from preempt.errors import PreemptError
from preempt.guard import Guard
from preempt.integrations._lightning import file, loggers, private, pruning, state, trackers
from preempt.integrations._lightning.adapter import LightningAdapter
from preempt.integrations._lightning.loaders import Loaders
from preempt.integrations._lightning.schedules import FitSchedules


class Before(enum.Enum):
    """What comes next at a safe point. The values are stored."""

    BATCH = "batch"
    VALIDATION = "validation"
    EPOCH = "epoch"
    END = "end"


_INSIDE_AN_EPOCH = (Before.BATCH, Before.VALIDATION)


class Fit(LightningAdapter):
    def __init__(self, trainer: Any, guard: Guard, on_joined: Callable[[], None]) -> None:
        super().__init__(trainer, guard)
        self._on_joined = on_joined
        self._managed = self.attempt.config.mode == "managed"
        self._loaders = Loaders(trainer, self.attempt.cursor)
        self._schedules = FitSchedules(trainer, may_refuse=self.attempt.config.on_change == "refuse")
        self._stays_ended = False
        """The run is over for good, since a callback has ended it in an earlier job."""
        self._began_at = time.time()
        self._path: Path | None = None
        self._resized = False
        self._checkpoint: dict[str, Any] | None = None
        """Lightning's part of what was saved, until the restore is finished."""
        self._while_restoring = contextlib.ExitStack()
        self._resume_before = Before.EPOCH
        self._before: Before | None = None
        """Set while the run stands at a safe point."""
        self._stepped = False
        """The latest batch ended in an optimizer step, so no gradients are being accumulated."""
        self._safe_point_is_due = self._validate_now = False

    def __enter__(self) -> Fit:
        if self._managed:
            self.enter_context(private.without_own_preemption(self.trainer))
        self._wrap("connect", self._connect)
        self._wrap("restore optimizers", self._schedules.note_and_restore)
        self._wrap("run stage", self._run_stage)
        self.callback(self._schedules.close)
        self._reading = self.enter_context(contextlib.ExitStack())
        self._reading.enter_context(private.wrap(self.trainer, "read", self._read))
        return self

    def _wrap(self, key: str, wrapper: Callable[..., Any]) -> None:
        self.enter_context(private.wrap(self.trainer, key, wrapper))

    # The start.

    def _connect(self, connect: Callable[[], None]) -> None:
        """The process group is made here, and no logger has made its folder yet."""
        connect()
        restored = self.resume()
        self._on_joined()
        self._patience = Patience(self.trainer.callbacks)
        self.enter_context(self._loaders)  # Already: `estimated_stepping_batches` loads the data early.
        if restored is not None:
            self._path, self._resized = restored.path, restored.world_size != self.trainer.world_size
        logs = loggers.Logs(self.trainer, self.attempt, self.own.saved, is_resumed=restored is not None)
        self._logs = self.enter_context(logs)
        if self.trainer.is_global_zero:
            trackers.follow(self.trainer, self.guard)

    def _read(self, read: Callable[..., None], path: Any = None, **options: Any) -> None:
        self._reading.close()  # The learning-rate finder reads files of its own.
        if self._path is None or self._lightning_saved_later(path):
            self.checkpoint_files.ignore_save()
            read(path, **options)
            return
        checkpoint = file.read(self.trainer, read, self._path, **options)
        for each in (checkpoint, private.get(self.trainer, "what was read")):
            pruning.fit_keys_to_model(
                self.trainer, each.get("state_dict", {}), self.shared.saved.get("masks", {})
            )
        # A checkpoint that was written through public hooks has no position, so Lightning's rules apply.
        self._checkpoint = checkpoint if self.own.saved else None

    def _lightning_saved_later(self, path: Any) -> bool:
        if self._managed or self.attempt.finished or not path or path != private.hpc_file(self.trainer):
            return False
        # Not the time of our save: Lightning trains on after its own, until the requeue ends the job.
        return not os.path.exists(path) or os.path.getmtime(path) > float(self.own.saved.get("began_at", 0))

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        """Lightning has built and restored everything."""
        trainer = self.trainer
        self.watch_variables()
        self.attempt.fix_buckets([trainer.strategy.model])
        if self._checkpoint is not None or private.get(trainer, "restarting"):
            self._loaders.unload()
        step = self._checkpoint["global_step"] if self._checkpoint else trainer.global_step
        self.checkpoint_files.begin(step)
        self._wrap("run epochs", self._run_epochs)
        self._wrap("begin epoch", self._begin_epoch)
        self._wrap("run batch", self._run_batch)
        self._wrap("validation is due", self._validation_is_due)
        self._wrap("validate", self._validate)
        if self._checkpoint is None:
            self.attempt.advance_to(trainer.global_step)
            self.attempt.script.arrive()
            self._logs.begin(is_restored=False)
        else:
            self._begin_restore()
        return run()

    def _begin_restore(self) -> None:
        trainer, saved, patches = self.trainer, self.own.saved, self.enter_context(self._while_restoring)
        self._resume_before, self.validation_s = Before(saved["place"]), saved["validation_s"]
        self._loaders.begin_restore(saved["loaders"])
        private.forget_restart(trainer)
        if self._resume_before is Before.END and not self.attempt.finished:
            # A `Timer` is a limit like `max_epochs`, and looks by itself whether it has time left now.
            has_ended_early = saved["state"]["loops"]["should_stop"] and not saved.get("out_of_time")
            self._stays_ended = (
                has_ended_early
                and not self._patience.apply_if_raised()
                and stays_ended_early(self.attempt.steps, self.attempt.config.on_change)
            )
            trainer.should_stop |= self._stays_ended
        patches.enter_context(private.replace(trainer, "sanity check", nothing))
        if self._resume_before in _INSIDE_AN_EPOCH:  # Even at `max_steps`, the epoch has yet to be ended.
            patches.enter_context(private.never_done(trainer))

    def _finish_restore(self, *, trains_on: bool = True) -> None:
        trainer, saved, checkpoint = self.trainer, self.own.saved, self._checkpoint
        assert checkpoint is not None
        self._checkpoint, self._stepped = None, True
        self._while_restoring.close()
        # Once more, since the hooks have run again, and may have stepped a scheduler or reset a metric.
        private.restore(trainer, checkpoint)
        pruning.load(trainer, self.shared.saved.get("masks", {}))
        state.load(trainer, saved["state"], self.shared.saved)
        self.attempt.script.arrive()
        self.checkpoint_files.translate_attributes()
        self._logs.begin(is_restored=True, final=self._resume_before is Before.END)
        if self._resume_before is Before.END and not self.attempt.finished:
            trainer.should_stop = self._stays_ended  # This is a new job, which may train for longer.
            self._patience.apply_if_raised()
        inside = self._resume_before in _INSIDE_AN_EPOCH
        self._loaders.finish_restore(inside=inside, resized=self._resized)
        self._schedules.load_state_dict(saved.get("schedules", {}))
        if trains_on:
            self._schedules.follow(inside=inside, resized=self._resized)
        rng.restore(saved["rng"])
        if self._resized and trainer.global_rank:
            rng.branch(saved["rng"], trainer.global_rank)
        self.own.clear()
        self.shared.clear()

    # The loops.

    def _run_epochs(self, run: Callable[[], None]) -> None:
        if not self.attempt.finished:
            run()
        if self._checkpoint is not None:  # Nothing was left to do.
            self._finish_restore(trains_on=False)
        self._loaders.end_epoch()
        self._stand(Before.END, self.finish)

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._checkpoint is None:
            self._loaders.end_epoch()
            self._visit(Before.EPOCH)
        elif self._resume_before not in _INSIDE_AN_EPOCH:
            self._finish_restore()
        begin()

    def _run_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        if self._checkpoint is None:
            self._visit(Before.BATCH)
        else:
            self._finish_restore()
            if self._resume_before is Before.VALIDATION:
                self._validate_now = True
                return
        trainer = self.trainer
        if self._stepped and trainer.accumulate_grad_batches > 1 and _validates_while_accumulating(trainer):
            self._save_before_validation(Before.BATCH)
        step, self._stepped = trainer.global_step, False
        self._loaders.begin_batch()
        self._schedules.on_batch()
        run(fetcher)
        self._stepped = self._safe_point_is_due = trainer.global_step != step
        if self._stepped:
            self.note_step()

    def _validation_is_due(self, is_due: Callable[..., bool], *args: Any) -> bool:
        if self._validate_now:
            self._validate_now = False
        elif not is_due(*args):
            return False
        elif self._stepped:
            self._visit(Before.VALIDATION)
            self._save_before_validation(Before.VALIDATION)
        self._safe_point_is_due = self._stepped
        return True

    def _validate(self, validate: Callable[[], Any]) -> Any:
        result = validate() if self.trainer.sanity_checking else self.time_validation(validate)
        self._loaders.end_validation()
        return result

    def _visit(self, before: Before) -> None:
        """A safe point comes only once it is known what follows it. If nothing does, the run finishes."""
        if self._safe_point_is_due:
            self._safe_point_is_due = False
            self._stand(before, self.safe_point)

    def _save_before_validation(self, before: Before) -> None:
        self._stand(before, lambda: self.attempt.save_before(self.validation_s, even_if_quick=True))

    def _stand(self, before: Before, may_save: Callable[[], None]) -> None:
        self._before = before
        may_save()
        self._before = None

    # Saving.

    def write(self, folder: Path) -> None:
        if self._before is None:
            raise PreemptError(
                "under Lightning the callback picks the safe points, and a run could not be resumed from "
                "inside a hook. Use save_every_steps, `preempt save` or trainer.save_checkpoint()."
            )
        loggers.flush(self.trainer)
        # A checkpoint that stays is a result for the user, so its file must load by itself.
        split_frozen = self.attempt.config.split_frozen and not self.attempt.save_may_stay
        file.write(self.trainer, folder, split_frozen=split_frozen)

    def capture(self) -> None:
        assert self._before is not None
        self.own.provide(
            {
                "place": self._before.value,
                "began_at": self._began_at,
                "validation_s": self.validation_s,
                **self._logs.capture(),
                "checkpoint_files": self.checkpoint_files.capture(final=self._before is Before.END),
                "loaders": self._loaders.state_dict(inside=self._before in _INSIDE_AN_EPOCH),
                "state": state.capture(self.trainer),
                "schedules": self._schedules.state_dict(inside=self._before in _INSIDE_AN_EPOCH),
                "out_of_time": _is_out_of_time(self.trainer),
                "rng": rng.capture(),
            }
        )
        self.shared.provide({**state.waiting_gradients(self.trainer), "masks": pruning.capture(self.trainer)})


def _is_out_of_time(trainer: Any) -> bool:
    timers = (
        each for each in trainer.callbacks if isinstance(each, private.package(trainer).callbacks.Timer)
    )
    seconds_left = [timer.time_remaining() for timer in timers]
    return any(left is not None and left <= 0 for left in seconds_left)


def _validates_while_accumulating(trainer: Any) -> bool:
    """Whether a validation comes before the next optimizer step, where nothing can be saved."""
    every = trainer.val_check_batch
    if not isinstance(every, int) or not private.get(trainer, "epoch has validation")():
        return False
    done, size = private.get(trainer, "batches of the epoch"), trainer.accumulate_grad_batches
    counted = private.get(trainer, "batches of the run") if trainer.check_val_every_n_epoch is None else done
    return bool(every - counted % every < min(size - done % size, trainer.num_training_batches - done))
