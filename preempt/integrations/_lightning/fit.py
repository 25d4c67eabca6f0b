"""The exact adapter: the safe points in Lightning's loops, and how a resumed run gets back to each of them.

A safe point follows each optimizer step. We take it only once we know what comes next: a batch, a validation,
a new epoch or the end. The checkpoint stores which of these it was, as a `Before`.

Lightning's own restart guesses from its counters where a run stood, and then skips hooks, validations and
schedulers. So we turn it off, and restore in two stages:

1. `_begin_restore`: Lightning has loaded its file. The run begins as any other does, with the hooks that
   start the training and the epoch. Meanwhile its loaders are empty.
2. `_finish_restore`: the loop has come to the saved safe point. Everything is set to what was saved once
   more, since those hooks may have changed it, and the loop goes on from there.

The methods whose first parameter is `original` wrap a method of Lightning's. `private` has their real names.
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
from preempt._data.loops.early_end import Patience, stays_ended_early
from preempt.errors import PreemptError
from preempt.guard import Guard
from preempt.integrations._lightning import ckpt_file, loggers, private, pruning, state, trackers
from preempt.integrations._lightning.adapter import LightningAdapter
from preempt.integrations._lightning.loaders import FitLoaders
from preempt.integrations._lightning.schedules import FitSchedules


class Before(enum.Enum):
    """What comes next at a safe point. The values are stored."""

    BATCH = "batch"
    VALIDATION = "validation"
    EPOCH = "epoch"
    END = "end"


_MID_EPOCH = (Before.BATCH, Before.VALIDATION)


class ExactFit(LightningAdapter):
    """Patches one trainer's loops for one `fit`. Every rank enters it before Lightning sets up."""

    def __init__(self, trainer: Any, guard: Guard, on_joined: Callable[[], None]) -> None:
        """`on_joined` is called once the guards of all ranks have met."""
        super().__init__(trainer, guard)
        self._on_joined = on_joined
        self._is_managed = self.attempt.config.mode == "managed"
        self._loaders = FitLoaders(trainer, self.attempt.cursor)
        self._schedules = FitSchedules(trainer, may_refuse=self.attempt.config.on_change == "refuse")
        self._began_at = time.time()

        self._restored_folder: Path | None = None
        self._is_resized = False
        """Whether the checkpoint was written by another number of ranks."""
        self._pending_checkpoint: dict[str, Any] | None = None
        """Lightning's part of the checkpoint. It is set only until the restore is finished."""
        self._restore_patches = contextlib.ExitStack()
        """These are in force between the two stages of the restore."""
        self._resume_before = Before.EPOCH
        """The safe point at which the checkpoint was written."""
        self._stays_ended = False
        """Whether the run is over for good, because a callback has ended it in an earlier job."""
        self._resumes_with_validation = False

        self._before: Before | None = None
        """This is set only while the run stands at a safe point."""
        self._has_stepped = False
        """Whether the latest batch ended in an optimizer step, so that no gradients are being accumulated."""
        self._safe_point_is_due = False

    def __enter__(self) -> ExactFit:
        if self._is_managed:
            self.enter_context(private.without_auto_requeue(self.trainer))
        self._wrap("connect", self._connect)
        self._wrap("restore optimizers", self._schedules.note_and_restore)
        self._wrap("run stage", self._run_stage)
        self.callback(self._schedules.close)
        self._read_patch = self.enter_context(contextlib.ExitStack())
        self._read_patch.enter_context(private.wrap(self.trainer, "read", self._read_checkpoint))
        return self

    def _wrap(self, key: str, wrapper: Callable[..., Any]) -> None:
        self.enter_context(private.wrap(self.trainer, key, wrapper))

    # The start. Lightning calls the first three methods in this order.

    def _connect(self, original: Callable[[], None]) -> None:
        """Resume right after the process group is made, when no logger has made its folder yet."""
        original()
        trainer = self.trainer
        restored = self.resume()
        self._on_joined()
        self._patience = Patience(trainer.callbacks)
        # The loaders are patched now already, because `estimated_stepping_batches` loads the data early.
        self.enter_context(self._loaders)
        if restored is not None:
            self._restored_folder = restored.path
            self._is_resized = restored.world_size != trainer.world_size
        logs = loggers.FitLogs(trainer, self.attempt, self.rank_state.saved, is_resumed=restored is not None)
        self._logs = self.enter_context(logs)
        if trainer.is_global_zero:
            trackers.follow(trainer, self.guard)

    def _read_checkpoint(self, original: Callable[..., None], path: Any = None, **options: Any) -> None:
        """Have Lightning read our checkpoint if the run has one, in place of its own choice, `path`."""
        self._read_patch.close()  # The learning-rate finder reads files of its own later.
        if self._restored_folder is None or self._is_newer_hpc_file(path):
            self.checkpoint_files.ignore_saved()
            original(path, **options)
            return
        checkpoint = ckpt_file.read(self.trainer, original, self._restored_folder, **options)
        masks = self.shared_state.saved.get("masks", {})
        for copy in (checkpoint, private.get(self.trainer, "what was read")):
            pruning.fit_keys_to_model(self.trainer, copy.get("state_dict", {}), masks)
        # A checkpoint that was written through public hooks has no position, so Lightning's rules apply.
        if self.rank_state.saved:
            self._pending_checkpoint = checkpoint

    def _is_newer_hpc_file(self, path: Any) -> bool:
        """Return whether `path` is an HPC checkpoint that Lightning wrote in the latest attempt's stop."""
        if self._is_managed or self.attempt.finished:
            return False
        if not path or path != private.hpc_file(self.trainer):
            return False
        if not os.path.exists(path):  # It is in an object store.
            return True
        # We compare with the start of the attempt that saved, and not with the time of our save. Lightning
        # trains on after its own save until the requeue ends the job, so ours may be the later one.
        return os.path.getmtime(path) > float(self.rank_state.saved.get("began_at", 0))

    def _run_stage(self, original: Callable[[], Any]) -> Any:
        """Patch the loops and run them. By now Lightning has built and restored everything."""
        trainer = self.trainer
        checkpoint = self._pending_checkpoint
        self.watch_variables()
        self.attempt.fix_buckets([trainer.strategy.model])
        if checkpoint is not None or private.get(trainer, "restarting"):
            self._loaders.unload()
        step = checkpoint["global_step"] if checkpoint else trainer.global_step
        self.checkpoint_files.begin(step)
        self._wrap("run epochs", self._run_epochs)
        self._wrap("begin epoch", self._begin_epoch)
        self._wrap("run batch", self._run_batch)
        self._wrap("validation is due", self._validation_is_due)
        self._wrap("validate", self._validate)
        if checkpoint is None:
            self.attempt.advance_to(trainer.global_step)
            self.attempt.script.arrive()
            self._logs.begin(is_restored=False)
        else:
            self._begin_restore()
        return original()

    # The two stages of a restore.

    def _begin_restore(self) -> None:
        """Steer Lightning's loops to the saved safe point."""
        trainer = self.trainer
        saved = self.rank_state.saved
        patches = self.enter_context(self._restore_patches)
        self._resume_before = Before(saved["place"])
        self.validation_s = saved["validation_s"]
        self._loaders.begin_restore(saved["loaders"])
        private.forget_restart(trainer)
        if self._is_new_job_after_end():
            self._stays_ended = self._decide_if_run_stays_ended()
            trainer.should_stop |= self._stays_ended
        patches.enter_context(private.replace(trainer, "sanity check", nothing))
        if self._resume_before in _MID_EPOCH:  # Even at `max_steps`, the epoch has yet to be ended.
            patches.enter_context(private.never_done(trainer))

    def _is_new_job_after_end(self) -> bool:
        """Return whether an earlier job has finished this run. This job may train it for longer."""
        return self._resume_before is Before.END and not self.attempt.finished

    def _decide_if_run_stays_ended(self) -> bool:
        """Return whether a callback has ended the run, as early stopping does, and would do so again."""
        saved = self.rank_state.saved
        if not saved["state"]["loops"]["should_stop"]:
            return False
        if saved.get("out_of_time"):
            return False  # A `Timer` is a limit like `max_epochs`, and checks by itself if it has time now.
        if self._patience.apply_if_raised():
            return False
        return stays_ended_early(self.attempt.steps, self.attempt.config.on_change)

    def _finish_restore(self, *, will_train: bool = True) -> None:
        """Set everything to what was saved. The loop has come to the saved safe point."""
        trainer = self.trainer
        saved = self.rank_state.saved
        checkpoint = self._pending_checkpoint
        assert checkpoint is not None
        self._pending_checkpoint = None
        self._has_stepped = True
        self._restore_patches.close()

        # Lightning restores once more, since the hooks may have stepped a scheduler or reset a metric.
        private.restore(trainer, checkpoint)
        pruning.load(trainer, self.shared_state.saved.get("masks", {}))
        state.load(trainer, saved["state"], self.shared_state.saved)
        self.attempt.script.arrive()
        self.checkpoint_files.translate_attributes()
        self._logs.begin(is_restored=True, final=self._resume_before is Before.END)
        if self._is_new_job_after_end():  # The restore has just overwritten these two.
            trainer.should_stop = self._stays_ended
            self._patience.apply_if_raised()

        mid_epoch = self._resume_before in _MID_EPOCH
        self._loaders.finish_restore(mid_epoch=mid_epoch, resized=self._is_resized)
        self._schedules.load_state_dict(saved.get("schedules", {}))
        if will_train:
            self._schedules.follow(mid_epoch=mid_epoch, resized=self._is_resized)
        rng.restore(saved["rng"])
        if self._is_resized and trainer.global_rank > 0:  # Two ranks may have loaded the same state.
            rng.branch(saved["rng"], trainer.global_rank)
        self.rank_state.clear()
        self.shared_state.clear()

    # The loops.

    def _run_epochs(self, original: Callable[[], None]) -> None:
        """Run all epochs, unless this job has finished them before. Then write the final checkpoint."""
        if not self.attempt.finished:
            original()
        if self._pending_checkpoint is not None:  # Nothing was left to train.
            self._finish_restore(will_train=False)
        self._loaders.end_epoch()
        self._call_at(Before.END, self.finish)

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        """Take the safe point between two epochs, or finish a restore from there. Then begin the epoch."""
        if self._pending_checkpoint is None:
            self._loaders.end_epoch()
            self._safe_point_if_due(Before.EPOCH)
        elif self._resume_before not in _MID_EPOCH:
            self._finish_restore()
        original()

    def _run_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Take the safe point before a batch, or finish a restore from mid-epoch. Then train on the batch."""
        if self._pending_checkpoint is None:
            self._safe_point_if_due(Before.BATCH)
        else:
            self._finish_restore()
            if self._resume_before is Before.VALIDATION:
                # We skip the batch. Lightning asks next whether a validation is due, and we will say yes.
                self._resumes_with_validation = True
                return

        trainer = self.trainer
        begins_accumulating = self._has_stepped and trainer.accumulate_grad_batches > 1
        if begins_accumulating and _validates_before_next_step(trainer):
            self._save_before_validation(Before.BATCH)  # This is the last safe point before it.
        step_before = trainer.global_step
        self._has_stepped = False
        self._loaders.begin_batch()
        self._schedules.on_batch()
        original(fetcher)
        self._has_stepped = trainer.global_step != step_before
        self._safe_point_is_due = self._has_stepped
        if self._has_stepped:
            self.note_step()

    def _validation_is_due(self, original: Callable[..., bool], *args: Any) -> bool:
        """Return whether Lightning is to validate now. If it is, first take the safe point before that."""
        if self._resumes_with_validation:
            self._resumes_with_validation = False
        elif not original(*args):
            return False
        elif self._has_stepped:
            self._safe_point_if_due(Before.VALIDATION)
            self._save_before_validation(Before.VALIDATION)
        self._safe_point_is_due = self._has_stepped  # Another safe point follows the validation.
        return True

    def _validate(self, original: Callable[[], Any]) -> Any:
        """Run a validation, and time it unless it is the short sanity check."""
        result = original() if self.trainer.sanity_checking else self.time_validation(original)
        self._loaders.end_validation()
        return result

    def _safe_point_if_due(self, before: Before) -> None:
        """Take the latest step's safe point, now that we know what follows it.

        If nothing follows, this is not called, and so the run finishes where it would otherwise stop.
        """
        if self._safe_point_is_due:
            self._safe_point_is_due = False
            self._call_at(before, self.safe_point)

    def _save_before_validation(self, before: Before) -> None:
        """A stop cannot interrupt a validation. So save first, unless saving takes longer than validating."""
        self._call_at(before, lambda: self.attempt.save_before(self.validation_s, even_if_quick=True))

    def _call_at(self, before: Before, may_save: Callable[[], None]) -> None:
        """Call a function that may save, and let `write` and `capture` know where the run stands."""
        self._before = before
        may_save()
        self._before = None

    # Saving.

    def write(self, folder: Path) -> None:
        """Collective: flush the loggers, and write Lightning's file. This works only at our safe points."""
        if self._before is None:
            raise PreemptError(
                "under Lightning the callback picks the safe points, because a run could not be resumed from "
                "inside a hook. In place of guard.save(), use save_every_steps, `preempt save` or "
                "trainer.save_checkpoint()."
            )
        loggers.flush(self.trainer)
        # A checkpoint that stays is a result for the user, so its file must load by itself.
        split_frozen = self.attempt.config.split_frozen and not self.attempt.save_may_stay
        ckpt_file.write(self.trainer, folder, split_frozen=split_frozen)

    def capture(self) -> None:
        """Provide all that Lightning's file leaves out. `_finish_restore` reads it. The keys are stored."""
        assert self._before is not None
        trainer = self.trainer
        mid_epoch = self._before in _MID_EPOCH
        self.rank_state.provide(
            {
                "place": self._before.value,
                "began_at": self._began_at,
                "validation_s": self.validation_s,
                **self._logs.capture(),
                "checkpoint_files": self.checkpoint_files.capture(final=self._before is Before.END),
                "loaders": self._loaders.state_dict(mid_epoch=mid_epoch),
                "state": state.capture(trainer),
                "schedules": self._schedules.state_dict(mid_epoch=mid_epoch),
                "out_of_time": _is_out_of_time(trainer),
                "rng": rng.capture(),
            }
        )
        self.shared_state.provide({**state.pending_gradients(trainer), "masks": pruning.capture(trainer)})


def _is_out_of_time(trainer: Any) -> bool:
    """Return whether a `Timer`, such as that of `max_time`, has run out."""
    timer_class = private.package(trainer).callbacks.Timer
    seconds_left = [each.time_remaining() for each in trainer.callbacks if isinstance(each, timer_class)]
    return any(seconds is not None and seconds <= 0 for seconds in seconds_left)


def _validates_before_next_step(trainer: Any) -> bool:
    """Return whether a validation will come while gradients are accumulated, where nothing can be saved."""
    interval = trainer.val_check_batch
    if not isinstance(interval, int) or not private.get(trainer, "epoch has validation")():
        return False
    done = private.get(trainer, "batches of the epoch")
    counted = done
    if trainer.check_val_every_n_epoch is None:  # The interval then runs on across epochs.
        counted = private.get(trainer, "batches of the run")
    accumulation = trainer.accumulate_grad_batches
    batches_to_validation = interval - counted % interval
    batches_to_step = min(accumulation - done % accumulation, trainer.num_training_batches - done)
    return bool(batches_to_validation < batches_to_step)
