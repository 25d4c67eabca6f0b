"""The exact adapter: the safe points in the Trainer's loop, and how a resumed run gets back to each of them.

After each step and each epoch, the Trainer *reports*: it logs, evaluates and saves, as far as its `control`
asks for that. A safe point follows each report. If the report has an evaluation, another one comes before it.

The Trainer loads its own files, and begins as in any run. It would then guess its position in the data from
the step count, which is not exact. So we restore in two stages:

1. `_begin_restore` tells the Trainer in which epoch to begin.
2. `_finish_restore` runs at the top of that epoch. It sets the random state, the running sums and the
   callbacks to what was saved, and the loop goes on from there with the saved position of its loader.

The methods whose first parameter is `original` wrap a method of the Trainer's. `private` has their real
names.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.integration_utils import TensorBoardCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.patches import nothing, replaced, wrapped
from preempt._checkpoint.manager import Restored
from preempt._data import gradients, rng
from preempt._data.cursor import Cursor, SavedPass
from preempt._data.learning_rate.schedules import EpochPlace, Schedules
from preempt._data.loops.early_end import Patience, stays_ended_early
from preempt.guard import Guard
from preempt.integrations._transformers import private, trl
from preempt.integrations._transformers.adapter import TransformersAdapter, has_ended_early
from preempt.integrations._transformers.outputs import TrainerOutputs


@dataclasses.dataclass(frozen=True)
class TrainerPosition:
    """Where the Trainer's loop stands at a safe point."""

    epoch: int = 0
    steps_per_epoch: int | None = None
    """This is None if the loader has no length."""
    epoch_ended: bool = False
    """Whether `on_epoch_end` has run for this epoch."""
    cut_short: bool = False
    """Whether training ended with batches left in this epoch. A longer job would go on with those."""
    report_pending: bool = False
    """Whether the Trainer has yet to log, evaluate and save for this place."""
    final: bool = False
    grad_norm: Any = None
    """This and `learning_rate` are those of the last step. A pending report logs them."""
    learning_rate: float | None = None
    extra_steps: int = 0
    """How far `global_step` is ahead of a run that had the present number of steps in all its epochs.

    When an epoch gets another number of steps, `global_step` goes on counting, since checkpoints and logs go
    by it.
    """


_STORED_KEYS = {
    "epoch": "epoch",
    "steps_per_epoch": "steps_an_epoch",
    "epoch_ended": "ended",
    "cut_short": "cut_short",
    "report_pending": "pending",
    "final": "final",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "extra_steps": "extra_steps",
}
"""The stored key of each field of `TrainerPosition`."""
_REFERENCE_MODEL = "the reference model"
"""A stored key in the shared state, beside the names of the buffers."""


class _CursorLoader:
    """Looks like an evaluation loader, but takes the batches from the loader's cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.open()

    def __len__(self) -> int:
        return len(self._cursor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor.loader, name)


class ExactTraining(TransformersAdapter):
    """Patches one trainer's loop for one `train`, on one rank."""

    def __init__(self, trainer: Any, guard: Guard, ignore_keys: Any) -> None:
        """`ignore_keys` is the argument `ignore_keys_for_eval` of `train`."""
        super().__init__(trainer, guard)
        self._ignore_keys = ignore_keys
        self._original_report = private.get(trainer, "report")
        self._schedules = Schedules(may_refuse=self.attempt.config.on_change == "refuse")
        self._patience = Patience(trainer.callback_handler.callbacks)

        self._position = TrainerPosition()
        self._step = 0
        """The Trainer's `global_step`, as it was at the latest report."""
        self._batches_in_epoch = 0
        self._began_at = time.time()
        """When training would have begun if all attempts had run without a pause. The Trainer logs speeds."""
        self._cursors: dict[str, Cursor] = {}

        self._is_restoring = False
        """This is true between the two stages of the restore."""
        self._saved_position = TrainerPosition()
        self._saved_loaders: dict[str, Any] = {}
        """The saved states of the loaders that this attempt has not come to yet."""
        self._is_resized = False
        """Whether the checkpoint was written by another number of ranks."""
        self._has_ended_early = False
        self._rescaled_steps: int | None = None
        """If the epoch has another length now, this is how many of its new steps count as done."""
        self._batches_to_skip = 0
        """Where the first epoch begins, if the loader's saved state cannot be used."""

    def run(self, train_from: Callable[[Any], Any], users_checkpoint: Any) -> Any:
        """Collective: train from the run's newest checkpoint, or else from `users_checkpoint`."""
        restored = self.resume()
        self._patch_loop()
        saved_outputs = self.rank_state.saved.get("outputs", {})
        self._outputs = self.enter_context(TrainerOutputs(self.trainer, self.attempt, saved_outputs))
        if restored is None:
            return train_from(users_checkpoint)
        self._warn_if_later(users_checkpoint, restored)
        # A checkpoint that was written through public hooks has no position, so the Trainer's rules apply.
        if self.rank_state.saved:
            self._prepare_restore(restored)
        return train_from(str(restored.path))

    def _patch_loop(self) -> None:
        """Put our wrappers around the Trainer's methods, until the training ends."""
        trainer = self.trainer
        wrappers: dict[str, Callable[..., Any]] = {
            "measure": self._measure,
            "init state": self._begin_restore,
            "run epoch": self._run_epoch,
            "report": self._after_step_or_epoch,
            "evaluate": self._evaluate,
            "evaluation loop": self._evaluation_loop,
            "finalize": self._finalize,
        }
        for key, wrapper in wrappers.items():
            self.enter_context(private.wrap(trainer, key, wrapper))
        self.enter_context(wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch))
        self.enter_context(wrapped(trainer, "create_scheduler", self._create_scheduler))
        self.callback(self._schedules.close)
        # The cursor does the skipping.
        self.enter_context(private.replace(trainer, "skip batches", lambda batches, _count: batches))
        if RunContext.current().dry_run:  # Its saves would replace the real run's, and rotate them away.
            self.enter_context(
                private.replace(trainer, "output dir", lambda trial: str(self.attempt.dir / "output"))
            )
        self.callback(self._close_loaders)

    def _warn_if_later(self, users_checkpoint: Any, restored: Restored) -> None:
        """Warn if `resume_from_checkpoint`, which we ignore, names a later step than our checkpoint has."""
        match = re.search(r"checkpoint-(\d+)/?$", str(users_checkpoint))
        is_later = match is not None and int(match[1]) > restored.step
        if is_later and self.trainer.is_world_process_zero():
            log.warning(
                "%s is passed over for this run's own step %d, because only that resumes exactly. To lose "
                "less work to a kill, set save_every_steps.",
                users_checkpoint,
                restored.step,
            )

    def _update_position(self, **changes: Any) -> None:
        self._position = dataclasses.replace(self._position, **changes)

    # Restoring.

    def _prepare_restore(self, restored: Restored) -> None:
        """Take from the checkpoint what is needed before the Trainer starts."""
        saved = self.rank_state.saved
        self._is_resized = restored.world_size != self.attempt.size
        fields = {name: saved["place"][key] for name, key in _STORED_KEYS.items() if key in saved["place"]}
        self._saved_position = TrainerPosition(**fields)
        self._has_ended_early = saved["control"]["should_training_stop"] and has_ended_early(restored)
        self._began_at -= saved["seconds"]
        for tensorboard, folder in zip(self.callbacks_of(TensorBoardCallback), saved["boards"], strict=False):
            if not tensorboard.logging_dir:
                tensorboard.logging_dir = folder
        # The Trainer would restore the random state too late, and would swap the user's callbacks for new
        # ones.
        self.enter_context(private.replace(self.trainer, "load rng", nothing))
        self.enter_context(private.replace(self.trainer, "load callbacks", nothing))

    def _measure(self, original: Callable[..., Any], args: Any, dataloader: Any) -> Any:
        """Let the Trainer work out the training's length. That may depend on where a resumed run stands."""
        epochs, steps_per_epoch, *sizes, batches, max_steps = original(args, dataloader)
        known_steps = steps_per_epoch if has_length(dataloader) else None
        self._position = dataclasses.replace(self._saved_position, steps_per_epoch=known_steps)
        self._rescaled_steps = None
        if self._saved_position.steps_per_epoch and known_steps:
            self._rescale_position(steps_per_epoch, len(dataloader))
            if args.max_steps > 0 and self._position.extra_steps:
                epochs_to_max_steps = math.ceil((max_steps - self._position.extra_steps) / steps_per_epoch)
                epochs = max(epochs_to_max_steps, self._position.epoch + 1)
        return epochs, steps_per_epoch, *sizes, batches, max_steps

    def _rescale_position(self, steps_per_epoch: int, batches: int) -> None:
        """If an epoch has another number of steps or batches now, go to the same fraction of it."""
        saved_position = self._saved_position
        loader_state = self.rank_state.saved["loaders"].get("train")
        if not loader_state:
            return
        old = SavedPass.of(loader_state)
        if not old.batches or (saved_position.steps_per_epoch, old.batches) == (steps_per_epoch, batches):
            return
        if old.position is None or old.position >= old.batches:
            self._rescaled_steps = steps_per_epoch
        else:
            steps = old.position * batches / (old.batches * self.trainer.args.gradient_accumulation_steps)
            # We would rather repeat a few samples than leave them out, unless the run had come to its end.
            self._rescaled_steps = math.ceil(steps) if saved_position.final else math.floor(steps)
        steps_at_new_size = saved_position.epoch * steps_per_epoch + self._rescaled_steps
        self._update_position(extra_steps=self.attempt.first_step - steps_at_new_size)

    def _create_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the scheduler as it is built, before the Trainer loads its saved state."""
        scheduler = original(*args, **kwargs)
        self._schedules.note([self.trainer.optimizer, self.trainer.lr_scheduler])
        return scheduler

    def _begin_restore(
        self, original: Callable[..., Any], max_steps: int, steps_per_epoch: int, *more: Any
    ) -> tuple[int, int]:
        """Let the Trainer load its state. Returns the epoch to begin with, and the batches to skip in it.

        With `auto_find_batch_size`, each retry comes here again.
        """
        trainer = self.trainer
        saved = self.rank_state.saved
        is_finished = self.attempt.finished
        epoch, self._batches_to_skip = original(max_steps, steps_per_epoch, *more)
        self._close_loaders()
        self._step = trainer.state.global_step
        self._is_restoring = bool(saved)
        self.attempt.advance_to(self._step)
        self.watch_variables()
        if not saved:
            self.attempt.script.arrive()
            return epoch, self._batches_to_skip

        if trainer.args.max_steps <= 0:  # The run is measured in epochs.
            trainer.state.max_steps += self._position.extra_steps
        if self._rescaled_steps is not None:
            trainer.state.compute_steps(
                trainer.args, max_steps
            )  # `eval_steps` and its like may be fractions.
        self._saved_loaders = dict(saved["loaders"])
        self.validation_s = saved["place"]["evaluation_s"]

        control = saved["control"]  # `_finish_restore` gives these flags to the Trainer.
        if self._saved_position.final and not is_finished:  # This is a new job, which may train for longer.
            control["should_training_stop"] = self._decide_if_run_stays_ended()
        if is_finished or self._step >= trainer.state.max_steps:
            control["should_training_stop"] = True
        epoch = self._choose_first_epoch(control, steps_per_epoch)

        old_steps = self._saved_position.steps_per_epoch
        new_steps = self._position.steps_per_epoch
        if old_steps != new_steps and trainer.is_world_process_zero():
            log.info(
                "an epoch had %s steps and now has %s, so the run ends at step %d",
                old_steps,
                new_steps,
                trainer.state.max_steps,
            )
        return epoch, self._batches_to_skip

    def _decide_if_run_stays_ended(self) -> bool:
        """Return whether a callback has ended the run, as early stopping does, and would do so again."""
        self._load_callbacks()
        is_more_patient = self._patience.apply_if_raised()
        if is_more_patient or not self._has_ended_early:
            return False
        return stays_ended_early(self._step, self.attempt.config.on_change)

    def _choose_first_epoch(self, control: dict[str, Any], steps_per_epoch: int) -> int:
        """Return the epoch in which the restored run goes on, and prepare its position in that epoch."""
        args = self.trainer.args
        saved_position = self._saved_position
        if saved_position.epoch_ended and control["should_training_stop"]:
            self._batches_to_skip = 0
            return saved_position.epoch

        if args.ignore_data_skip:
            # The Trainer runs as many epochs as reach `max_steps` from its own position, and not from ours.
            epoch = (self._step - self._position.extra_steps) // steps_per_epoch
            self._update_position(epoch_ended=False)
            control["should_epoch_stop"] = False
            self._saved_loaders.pop("train", None)
            if self.trainer.is_world_process_zero():
                log.warning(
                    "ignore_data_skip is set, so the epoch begins again, and the run is not bit-exact"
                )
            return epoch

        self._batches_to_skip = 0
        self._update_position(epoch_ended=saved_position.epoch_ended and not saved_position.cut_short)
        if self._rescaled_steps is not None and not self._position.epoch_ended:
            self._saved_loaders.pop("train")  # Its position counts batches of the old size.
            self._batches_to_skip = self._rescaled_steps * args.gradient_accumulation_steps
        return saved_position.epoch

    def _finish_restore(self) -> None:
        """Set everything to what was saved, and make the report that the stop had put off, if any."""
        trainer = self.trainer
        saved = self.rank_state.saved
        saved_position = self._saved_position
        self._is_restoring = False
        self._update_position(final=False)
        private.load_sums(trainer, saved["sums"])
        vars(trainer.control).update(saved["control"])
        self._load_callbacks()
        if saved_position.final:
            self._patience.apply_if_raised()
        self._load_buffers()
        trl.load(trainer, saved.get("trl", {}))
        reference_model = trl.changing_reference_model(trainer)
        if reference_model is not None and _REFERENCE_MODEL in self.shared_state.saved:
            reference_model.load_state_dict(self.shared_state.saved[_REFERENCE_MODEL])
        self.attempt.script.arrive()

        self._schedules.load_state_dict(saved.get("schedules", {}))
        if trainer.control.should_training_stop:
            # Nothing is trained, so the schedulers keep counting the old steps, and a later job moves them.
            self._update_position(
                steps_per_epoch=saved_position.steps_per_epoch, extra_steps=saved_position.extra_steps
            )
        else:
            self._follow_schedules()
        gradients.restore([self._optimizer_outside_model()], saved.get("gradients", {}))
        rng.restore(saved["rng"])
        if self._position.report_pending:
            self._report(time.time())

    def _load_callbacks(self) -> None:
        """Give the saved states of each class of callback to the callbacks of that class, in order."""
        states_by_class = {name: list(states) for name, states in self.rank_state.saved["callbacks"].items()}
        for callback in self.callbacks_of(ExportableState):
            states = states_by_class.get(type(callback).__name__)
            if states:
                _load_callback(callback, states.pop(0))

    def _load_buffers(self) -> None:
        """Give this rank its own buffers back. The Trainer has loaded those of rank 0."""
        for name, buffer in self.trainer.model.named_buffers():
            saved_buffer = self.shared_state.saved.get(name)
            if saved_buffer is not None and saved_buffer.shape == buffer.shape:
                buffer.detach().copy_(saved_buffer)

    def _follow_schedules(self) -> None:
        """If the run is measured in epochs, and those have other steps now, move the scheduler to match."""
        args = self.trainer.args
        old = self._saved_position
        new = self._position
        if args.max_steps > 0 or old.steps_per_epoch == new.steps_per_epoch:
            self._schedules.follow()
            return
        old_place = EpochPlace(self._step - old.extra_steps, old.steps_per_epoch or 1)
        new_place = EpochPlace(self._step - new.extra_steps, new.steps_per_epoch or 1)
        self._schedules.follow_trainer(
            old_place, new_place, args.num_train_epochs, is_per_step=lambda *_: True
        )

    # The loop.

    def _begin_epoch(
        self, original: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any
    ) -> Any:
        if self._is_restoring and self._position.epoch_ended:
            return control  # The saved epoch is over. We enter it only to finish the restore.
        return original(args, state, control, **kwargs)

    def _run_epoch(
        self, original: Callable[..., None], *, epoch: int, train_dataloader: Any, **kwargs: Any
    ) -> None:
        """Run one epoch, with the batches from our cursor."""
        trainer = self.trainer
        is_resumed_epoch = self._is_restoring
        if "train" not in self._cursors:
            self.attempt.fix_buckets([kwargs["model"]])
        cursor = self._cursor_for("train", train_dataloader)
        self._batches_in_epoch = kwargs["steps_in_epoch"]
        self._update_position(epoch=epoch)
        if self._batches_to_skip:
            cursor.seek(epoch, min(self._batches_to_skip, self._batches_in_epoch))
            self._batches_to_skip = 0
        if is_resumed_epoch:
            self._finish_restore()
            if self._position.epoch_ended:
                return

        self._update_position(epoch_ended=False, cut_short=False)
        batches = cursor.open(epoch)
        accumulation = trainer.args.gradient_accumulation_steps
        steps_done = math.ceil(cursor.position / accumulation)
        if is_resumed_epoch:
            if trainer.control.should_epoch_stop:
                rng.undisturbed(cursor.draw)  # This only starts persistent workers, as in `_end_epoch`.
            if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                # The Trainer looks at these flags only after a step, so we give it no batch.
                batches = iter(())
                steps_done = kwargs["num_update_steps_per_epoch"]
        kwargs["steps_trained_in_current_epoch"] = steps_done * accumulation  # It counts batches, in fact.
        original(epoch=epoch, train_dataloader=map(self._on_batch, batches), **kwargs)

    def _on_batch(self, batch: Any) -> Any:
        self._schedules.on_batch(self._step)
        self.attempt.on_batch("train", batch)
        return batch

    def _after_step_or_epoch(self, _original: Any, *args: Any, learning_rate: float | None = None) -> None:
        """Take the place of the Trainer's report, and put safe points around it."""
        _loss, grad_norm, *_, start_time = args
        if self.trainer.state.global_step != self._step:
            self._step = self.trainer.state.global_step
            self.note_step()
            self._update_position(grad_norm=grad_norm, learning_rate=learning_rate)
        else:
            self._end_epoch()
        if self.trainer.control.should_evaluate:
            self._update_position(report_pending=True)
            self.safe_point()
            # A stop cannot interrupt an evaluation, so we save before it. But training waits for much of each
            # save here, so a quick evaluation is not worth one.
            self.attempt.save_before(self.validation_s, even_if_quick=False)
        self._report(start_time)

    def _end_epoch(self) -> None:
        """Note that `on_epoch_end` has run, and end the loader's pass."""
        cursor = self._cursors["train"]
        if cursor.position >= self._batches_in_epoch:
            cursor.draw()  # If no batch was left, only this starts persistent workers under Accelerate.
        cut_short = cursor.is_open and self.trainer.control.should_training_stop
        self._update_position(epoch_ended=True, cut_short=cut_short)
        cursor.end()

    def _report(self, start_time: float) -> None:
        """Let the Trainer log, evaluate and save. A safe point follows, unless the run is about to finish."""
        trainer = self.trainer
        position = self._position
        self._original_report(
            private.running_loss(trainer),
            position.grad_norm,
            trainer.model_wrapped,
            None,  # There is no trial.
            position.epoch,
            self._ignore_keys,
            start_time,
            learning_rate=position.learning_rate,
        )
        self._update_position(report_pending=False)
        if not trainer.control.should_training_stop:
            self.safe_point()

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_restoring:  # This is for `eval_on_start`, which the first attempt has done.
            return {}
        return self.time_validation(lambda: original(*args, **kwargs))

    def _evaluation_loop(
        self, original: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The random state of persistent workers outlasts an evaluation, so a cursor has to save it.
        if getattr(dataloader, "persistent_workers", False):
            name = f"{kwargs.get('metric_key_prefix', 'eval')} metrics"
            dataloader = _CursorLoader(self._cursor_for(name, dataloader))
        return original(dataloader, *args, **kwargs)

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: Any, _start_time: float) -> Any:
        """Write the final checkpoint, before the Trainer replaces the last weights by the best ones."""
        if self._is_restoring:  # No epoch was left to train.
            self._finish_restore()
        self._update_position(final=True, epoch_ended=True)
        if self.attempt.finished:
            # A later training of the script may have saved to the same folder. The Trainer would delete that.
            self.enter_context(replaced(self.trainer.args, "save_total_limit", None))
        self.finish()
        return original(trial, samples, self._began_at)

    def _cursor_for(self, name: str, loader: Any) -> Cursor:
        """Return the cursor of this name, over `loader`. On its first use it gets its saved state."""
        if name not in self._cursors:
            self._cursors[name] = self.attempt.cursor(loader, name)
        elif self._cursors[name].loader is not loader:
            self._cursors[name].rebind(loader)
        cursor = self._cursors[name]
        if name in self._saved_loaders:
            cursor.load_state_dict(self._saved_loaders.pop(name), resized=self._is_resized)
        return cursor

    def _close_loaders(self) -> None:
        while self._cursors:
            _name, cursor = self._cursors.popitem()
            cursor.close()

    # Saving. The keys of these dicts are stored.

    def capture(self) -> None:
        """Provide all that the Trainer's files leave out."""
        trainer = self.trainer
        rng_state = rng.capture()
        loader_states = self._loader_states()
        callback_states = collections.defaultdict(list)
        for callback in self.callbacks_of(ExportableState):
            callback_states[type(callback).__name__].append(callback.state())
        self.rank_state.provide(
            {
                "place": self._stored_position(),
                "control": dict(vars(trainer.control)),
                "sums": private.sums(trainer),
                "seconds": time.time() - self._began_at,
                "callbacks": dict(callback_states),
                "boards": [each.logging_dir for each in self.callbacks_of(TensorBoardCallback)],
                "loaders": loader_states,
                "schedules": self._schedules.state_dict(),
                "rng": rng_state,
                "outputs": self._outputs.capture(final=self._position.final),
                "trl": trl.capture(trainer),
                "gradients": gradients.capture([self._optimizer_outside_model()]),
            }
        )
        self.shared_state.provide(self._large_tensors())

    def _stored_position(self) -> dict[str, Any]:
        stored = {key: getattr(self._position, name) for name, key in _STORED_KEYS.items()}
        if stored["grad_norm"] is not None:
            stored["grad_norm"] = float(stored["grad_norm"])
        stored["evaluation_s"] = self.validation_s
        return stored

    def _loader_states(self) -> dict[str, Any]:
        """Return each loader's position. One that this attempt has not used keeps its saved state."""
        has_batches_left = self._position.cut_short or not self._position.epoch_ended
        states = dict(self._saved_loaders)
        for name, cursor in self._cursors.items():
            if name == "train" and has_batches_left:
                states[name] = cursor.state_dict(cursor.position)
            else:
                states[name] = cursor.state_dict(between=True)
        return states

    def _large_tensors(self) -> dict[str, Any]:
        """Return the tensors for the shared state, which are often equal on all ranks."""
        trainer = self.trainer
        tensors: dict[str, Any] = {}
        if any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
            # The Trainer saves the buffers of rank 0, but each rank evaluates with its own.
            tensors = dict(trainer.model.named_buffers())
        reference_model = trl.changing_reference_model(trainer)
        if reference_model is not None:
            tensors[_REFERENCE_MODEL] = reference_model.state_dict()
        return tensors

    def _optimizer_outside_model(self) -> Any:
        """Return a stand-in for the optimizer, with only the weights that are no part of the model.

        The Trainer never zeroes the gradients of those, so they are state that has to be saved.
        """
        trainer = self.trainer
        in_model = set(trainer.model.parameters())
        weights = []
        if not trainer.is_deepspeed_enabled:
            for group in getattr(trainer.optimizer, "param_groups", ()):
                weights += [weight for weight in group["params"] if weight not in in_model]
        return types.SimpleNamespace(param_groups=[{"params": weights}])


def _load_callback(callback: Any, saved: dict[str, Any]) -> None:
    """Restore a callback in place, since the script may hold on to it."""
    # Some callbacks keep their state among the arguments of their constructor.
    current_args = callback.state().get("args", {})
    changed_args = {
        name: value for name, value in saved.get("args", {}).items() if current_args.get(name) != value
    }
    for name, value in {**changed_args, **saved.get("attributes", {})}.items():
        setattr(callback, name, value)
