"""The safe points in the Trainer's loop, and how a resumed run gets back to each of them.

The trainer loads its own files, and begins as in any run. Where its loop would guess the position in the
data from the step count, the restore is finished here instead: the loaders, the random state and the
running sums are set to what was saved, and the loop goes on from there.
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
from preempt._data import gradients, rng
from preempt._data.cursor import Cursor, SavedPass
from preempt._data.early_end import Patience, stays_ended_early
from preempt._data.schedules import EpochPlace, Schedules
from preempt.guard import Guard
from preempt.integrations._transformers import private, saved_state, trl
from preempt.integrations._transformers.files import NativeFiles
from preempt.integrations._transformers.outputs import Outputs


@dataclasses.dataclass(frozen=True)
class TrainerPosition:
    """Where the trainer's loop stands at a safe point."""

    epoch: int = 0
    steps_per_epoch: int | None = None
    epoch_ended: bool = False  # `on_epoch_end` has run.
    cut_short: bool = False  # Training ended with batches left, which a longer job would go on with.
    report_pending: bool = False  # The trainer has yet to log, evaluate and save as its control asks.
    final: bool = False
    grad_norm: Any = None  # The last step's, for the log.
    learning_rate: float | None = None
    # `global_step` goes on counting when an epoch gets another number of steps, since checkpoints and logs
    # go by it. This is how far it is then ahead of a run that had the new number from its start.
    extra_steps: int = 0


_REFERENCE = "the reference model"  # A stored key, beside the names of the buffers.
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


class _CursorLoader:
    """An evaluation loader, iterated through its cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.open()

    def __len__(self) -> int:
        return len(self._cursor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor.loader, name)


class Training(NativeFiles):
    def __init__(self, trainer: Any, guard: Guard, ignore_keys: Any) -> None:
        super().__init__(trainer, guard)
        self._ignore_keys = ignore_keys
        self._at = TrainerPosition()
        self._cursors: dict[str, Cursor] = {}
        self._saved_loaders: dict[str, Any] = {}  # Those that this attempt has not come to yet.
        self._skip = 0  # Batches of the first epoch, where the loader's saved state cannot be used.
        self._resized = self._restoring = self._has_ended_early = False
        self._was = TrainerPosition()  # As it was saved.
        self._moved_to: int | None = None  # The steps of the saved epoch that are done, if it has changed.
        self._schedules = Schedules(may_refuse=self.attempt.config.on_change == "refuse")
        self._patience = Patience(trainer.callback_handler.callbacks)
        self._step = self._batches = 0
        self._began_at = time.time()
        self._stock_report = private.get(trainer, "report")

    def run(self, train: Callable[[Any], Any], asked_for: Any) -> Any:
        """Collective: train, from the run's newest checkpoint if it has one."""
        trainer, restored = self.trainer, self.resume()
        for key, wrapper in (
            ("measure", self._measure),
            ("init state", self._begin_restore),
            ("run epoch", self._run_epoch),
            ("report", self._after_step_or_epoch),
            ("evaluate", self._evaluate),
            ("evaluation loop", self._evaluation_loop),
            ("finalize", self._finalize),
        ):
            self.enter_context(private.wrap(trainer, key, wrapper))
        self.enter_context(wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch))
        self.enter_context(wrapped(trainer, "create_scheduler", self._create_scheduler))
        self.callback(self._schedules.close)
        self.enter_context(private.replace(trainer, "skip batches", lambda batches, _count: batches))
        if RunContext.current().dry_run:  # Its saves would replace the real run's, and rotate them away.
            self.enter_context(
                private.replace(trainer, "output dir", lambda trial: str(self.attempt.dir / "output"))
            )
        self.callback(self._close_loaders)
        self._outputs = self.enter_context(Outputs(trainer, self.attempt, self.own.saved.get("outputs", {})))
        if restored is None:
            return train(asked_for)
        later = re.search(r"checkpoint-(\d+)/?$", str(asked_for))
        if later and int(later[1]) > restored.step and trainer.is_world_process_zero():
            log.warning(
                "%s is passed over for this run's own step %d, which alone resumes exactly. To lose less "
                "to a kill, set save_every_steps.",
                asked_for,
                restored.step,
            )
        # A checkpoint that was written through public hooks has no position, so the trainer's rules apply.
        if saved := self.own.saved:
            self._resized = restored.world_size != self.attempt.size
            place = {name: saved["place"][key] for name, key in _STORED_KEYS.items() if key in saved["place"]}
            self._was = TrainerPosition(**place)
            self._has_ended_early = saved["control"]["should_training_stop"] and saved_state.has_ended_early(
                restored
            )
            self._began_at -= saved["seconds"]
            for board, folder in zip(self.callbacks(TensorBoardCallback), saved["boards"], strict=False):
                board.logging_dir = board.logging_dir or folder
            # The first restores too late. The second swaps the user's callbacks for new ones.
            self.enter_context(private.replace(trainer, "load rng", nothing))
            self.enter_context(private.replace(trainer, "load callbacks", nothing))
        return train(str(restored.path))

    def _move(self, **changes: Any) -> None:
        self._at = dataclasses.replace(self._at, **changes)

    # Restoring.

    def _measure(self, measure: Callable[..., Any], args: Any, dataloader: Any) -> Any:
        """Also works out where a resumed run stands, since the number of epochs may depend on that."""
        epochs, per_epoch, *sizes, batches, max_steps = measure(args, dataloader)
        self._at = dataclasses.replace(
            self._was, steps_per_epoch=per_epoch if has_length(dataloader) else None
        )
        self._moved_to = None
        if self._was.steps_per_epoch and self._at.steps_per_epoch:
            self._move_in_epoch(per_epoch, len(dataloader))
            if args.max_steps > 0 and self._at.extra_steps:
                epochs = max(math.ceil((max_steps - self._at.extra_steps) / per_epoch), self._at.epoch + 1)
        return epochs, per_epoch, *sizes, batches, max_steps

    def _move_in_epoch(self, per_epoch: int, batches: int) -> None:
        """If an epoch has other steps or batches now, go to the same fraction of it."""
        was, loader = self._was, self.own.saved["loaders"].get("train")
        old = loader and SavedPass.of(loader)
        if not old or not old.batches or (was.steps_per_epoch, old.batches) == (per_epoch, batches):
            return
        if old.position is None or old.position >= old.batches:
            self._moved_to = per_epoch
        else:
            done = old.position * batches / (old.batches * self.trainer.args.gradient_accumulation_steps)
            # A few samples are repeated rather than left out, but not by a run that had come to its end.
            self._moved_to = math.ceil(done) if was.final else math.floor(done)
        self._move(extra_steps=self.attempt.first_step - (was.epoch * per_epoch + self._moved_to))

    def _create_scheduler(self, create: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        scheduler = create(*args, **kw)
        self._schedules.note([self.trainer.optimizer, self.trainer.lr_scheduler])
        return scheduler

    def _begin_restore(self, init: Callable[..., Any], max_steps: int, per_epoch: int, *more: Any) -> Any:
        """Returns the epoch to begin with. With `auto_find_batch_size`, each retry comes here again."""
        trainer, saved, finished = self.trainer, self.own.saved, self.attempt.finished
        epoch, self._skip = init(max_steps, per_epoch, *more)
        self._close_loaders()
        self._step, self._restoring = trainer.state.global_step, bool(saved)
        self.attempt.advance_to(self._step)
        self.watch_variables()
        if not saved:
            self.attempt.script.arrive()
            return epoch, self._skip
        was, args = self._was, trainer.args
        if args.max_steps <= 0:
            trainer.state.max_steps += self._at.extra_steps
        if self._moved_to is not None:
            trainer.state.compute_steps(args, max_steps)  # `eval_steps` and its like may be fractions.
        self._saved_loaders, self.validation_s = dict(saved["loaders"]), saved["place"]["evaluation_s"]
        control = saved["control"]
        if was.final and not finished:  # This is a new job, which may train for longer.
            self._load_callbacks()
            is_more_patient = self._patience.apply_if_raised()
            control["should_training_stop"] = (
                self._has_ended_early
                and not is_more_patient
                and stays_ended_early(self._step, self.attempt.config.on_change)
            )
        control["should_training_stop"] |= self._step >= trainer.state.max_steps or finished
        if was.epoch_ended and control["should_training_stop"]:
            epoch, self._skip = was.epoch, 0
        elif not args.ignore_data_skip:
            epoch, self._skip = was.epoch, 0
            self._move(epoch_ended=was.epoch_ended and not was.cut_short)
            if self._moved_to is not None and not self._at.epoch_ended:
                self._saved_loaders.pop("train")
                self._skip = self._moved_to * args.gradient_accumulation_steps
        else:
            # The trainer runs as many epochs as reach `max_steps` from its own position, and not from ours.
            epoch = (self._step - self._at.extra_steps) // per_epoch
            self._move(epoch_ended=False)
            control["should_epoch_stop"] = False
            self._saved_loaders.pop("train", None)
            if trainer.is_world_process_zero():
                log.warning(
                    "ignore_data_skip is set, so the epoch begins again, and the run is not bit-exact"
                )
        if was.steps_per_epoch != self._at.steps_per_epoch and trainer.is_world_process_zero():
            log.info(
                "an epoch had %s steps and now has %s, so the run ends at step %d",
                *(was.steps_per_epoch, self._at.steps_per_epoch, trainer.state.max_steps),
            )
        return epoch, self._skip

    def _load_callbacks(self) -> None:
        states = {name: list(each) for name, each in self.own.saved["callbacks"].items()}
        for callback in self.callbacks(ExportableState):
            if left := states.get(type(callback).__name__):
                _load_callback(callback, left.pop(0))

    def _follow_schedules(self) -> None:
        args, was, at = self.trainer.args, self._was, self._at
        if args.max_steps > 0 or was.steps_per_epoch == at.steps_per_epoch:
            self._schedules.follow()
            return
        old = EpochPlace(self._step - was.extra_steps, was.steps_per_epoch or 1)
        new = EpochPlace(self._step - at.extra_steps, at.steps_per_epoch or 1)
        self._schedules.follow_trainer(old, new, args.num_train_epochs, is_per_step=lambda *_: True)

    def _finish_restore(self) -> None:
        trainer, saved, self._restoring = self.trainer, self.own.saved, False
        self._move(final=False)
        private.load_sums(trainer, saved["sums"])
        vars(trainer.control).update(saved["control"])
        self._load_callbacks()
        if self._was.final:
            self._patience.apply_if_raised()
        for name, buffer in trainer.model.named_buffers():
            if (own := self.shared.saved.get(name)) is not None and own.shape == buffer.shape:
                buffer.detach().copy_(own)
        trl.load(trainer, saved.get("trl", {}))
        if _REFERENCE in self.shared.saved and (reference := trl.moving_reference(trainer)) is not None:
            reference.load_state_dict(self.shared.saved[_REFERENCE])
        self.attempt.script.arrive()
        self._schedules.load_state_dict(saved.get("schedules", {}))
        if trainer.control.should_training_stop:
            # Nothing is trained, so the schedulers stay in the old steps, and a later job moves them.
            self._move(steps_per_epoch=self._was.steps_per_epoch, extra_steps=self._was.extra_steps)
        else:
            self._follow_schedules()
        gradients.restore([self._outside_model()], saved.get("gradients", {}))
        rng.restore(saved["rng"])
        if self._at.report_pending:
            self._report(time.time())

    # The loop.

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any, **kw: Any) -> Any:
        return control if self._restoring and self._at.epoch_ended else begin(args, state, control, **kw)

    def _run_epoch(self, run: Callable[..., None], *, epoch: int, train_dataloader: Any, **kw: Any) -> None:
        trainer, restoring = self.trainer, self._restoring
        if "train" not in self._cursors:
            self.attempt.fix_buckets([kw["model"]])
        cursor, self._batches = self._cursor("train", train_dataloader), kw["steps_in_epoch"]
        self._move(epoch=epoch)
        if self._skip:
            cursor.seek(epoch, min(self._skip, self._batches))
            self._skip = 0
        if restoring:
            self._finish_restore()
            if self._at.epoch_ended:
                return
        self._move(epoch_ended=False, cut_short=False)
        batches, size = cursor.open(epoch), trainer.args.gradient_accumulation_steps
        done = -(-cursor.position // size)
        if restoring and trainer.control.should_epoch_stop:
            rng.undisturbed(cursor.draw)  # Only to start persistent workers, as in `_end_epoch`.
        if restoring and (trainer.control.should_training_stop or trainer.control.should_epoch_stop):
            # The trainer looks at these flags only after a step, so it is given no batch.
            batches, done = iter(()), kw["num_update_steps_per_epoch"]
        kw["steps_trained_in_current_epoch"] = done * size
        run(epoch=epoch, train_dataloader=map(self._on_batch, batches), **kw)

    def _on_batch(self, batch: Any) -> Any:
        self._schedules.on_batch(self._step)
        self.attempt.on_batch("train", batch)
        return batch

    def _after_step_or_epoch(self, _report: Any, *args: Any, learning_rate: float | None = None) -> None:
        _loss, grad_norm, *_, start_time = args
        if self.trainer.state.global_step != self._step:
            self._step = self.trainer.state.global_step
            self.note_step()
            self._move(grad_norm=grad_norm, learning_rate=learning_rate)
        else:
            self._end_epoch()
        if self.trainer.control.should_evaluate:
            self._move(report_pending=True)
            self.safe_point()
            # Training waits for much of each save here, so a quick evaluation is not worth one.
            self.attempt.save_before(self.validation_s, even_if_quick=False)
        self._report(start_time)

    def _end_epoch(self) -> None:
        cursor = self._cursors["train"]
        if cursor.position >= self._batches:
            cursor.draw()  # Under Accelerate only this starts persistent workers, if no batch was left.
        self._move(epoch_ended=True, cut_short=cursor.is_open and self.trainer.control.should_training_stop)
        cursor.end()

    def _report(self, start_time: float) -> None:
        """Let the trainer log, evaluate and save. If nothing follows, the run finishes rather than stops."""
        trainer, at = self.trainer, self._at
        args = private.running_loss(trainer), at.grad_norm, trainer.model_wrapped, None, at.epoch
        self._stock_report(*args, self._ignore_keys, start_time, learning_rate=at.learning_rate)
        self._move(report_pending=False)
        if not trainer.control.should_training_stop:
            self.safe_point()

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        if self._restoring:  # `eval_on_start`, which the first attempt has done.
            return {}
        return self.time_validation(lambda: evaluate(*args, **kw))

    def _evaluation_loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kw: Any) -> Any:
        if getattr(dataloader, "persistent_workers", False):  # Their random state outlasts an evaluation.
            name = f"{kw.get('metric_key_prefix', 'eval')} metrics"
            dataloader = _CursorLoader(self._cursor(name, dataloader))
        return loop(dataloader, *args, **kw)

    def _finalize(self, finalize: Callable[..., Any], trial: Any, samples: Any, _start_time: float) -> Any:
        if self._restoring:  # No epoch was left.
            self._finish_restore()
        self._move(final=True, epoch_ended=True)
        if self.attempt.finished:  # The trainer would delete the checkpoints of a later training there.
            self.enter_context(replaced(self.trainer.args, "save_total_limit", None))
        self.finish()  # Now, while the weights are the last step's and not yet the best model's.
        return finalize(trial, samples, self._began_at)

    def _cursor(self, name: str, loader: Any) -> Cursor:
        if name not in self._cursors:
            self._cursors[name] = self.attempt.cursor(loader, name)
        elif self._cursors[name].loader is not loader:
            self._cursors[name].rebind(loader)
        if name in self._saved_loaders:
            self._cursors[name].load_state_dict(self._saved_loaders.pop(name), resized=self._resized)
        return self._cursors[name]

    def _close_loaders(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()

    # Saving.

    def capture(self) -> None:
        trainer, at, now = self.trainer, self._at, rng.capture()
        loaders, callbacks = dict(self._saved_loaders), collections.defaultdict(list)
        for name, cursor in self._cursors.items():
            inside = name == "train" and (at.cut_short or not at.epoch_ended)
            loaders[name] = cursor.state_dict(cursor.position) if inside else cursor.state_dict(between=True)
        for callback in self.callbacks(ExportableState):
            callbacks[type(callback).__name__].append(callback.state())
        position = {key: getattr(at, name) for name, key in _STORED_KEYS.items()}
        grad_norm = None if at.grad_norm is None else float(at.grad_norm)
        self.own.provide(
            {
                "place": {**position, "grad_norm": grad_norm, "evaluation_s": self.validation_s},
                "control": dict(vars(trainer.control)),
                "sums": private.sums(trainer),
                "seconds": time.time() - self._began_at,
                "callbacks": dict(callbacks),
                "boards": [board.logging_dir for board in self.callbacks(TensorBoardCallback)],
                "loaders": loaders,
                "schedules": self._schedules.state_dict(),
                "rng": now,
                "outputs": self._outputs.capture(final=at.final),
                "trl": trl.capture(trainer),
                "gradients": gradients.capture([self._outside_model()]),
            }
        )
        shared: dict[str, Any] = {}
        if any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
            shared = dict(trainer.model.named_buffers())  # Each rank evaluates with its own.
        if (reference := trl.moving_reference(trainer)) is not None:
            shared[_REFERENCE] = reference.state_dict()
        self.shared.provide(shared)

    def _outside_model(self) -> Any:
        """The optimizer's weights that the model does not own. The trainer never zeroes their gradients."""
        trainer, inside = self.trainer, set(self.trainer.model.parameters())
        groups = () if trainer.is_deepspeed_enabled else getattr(trainer.optimizer, "param_groups", ())
        weights = [weight for group in groups for weight in group["params"] if weight not in inside]
        return types.SimpleNamespace(param_groups=[{"params": weights}])


def _load_callback(callback: Any, saved: dict[str, Any]) -> None:
    """In place, as the script may hold on to it. Some keep their state among the constructor's arguments."""
    now = callback.state().get("args", {})
    changed = {name: value for name, value in saved.get("args", {}).items() if now.get(name) != value}
    for name, value in {**changed, **saved.get("attributes", {})}.items():
        setattr(callback, name, value)
