"""`PreemptCallback`: all that a Hugging Face `Trainer` needs.

A callback is given neither the trainer nor an exception, so `Trainer.train` is wrapped, and runs inside a
guard if the trainer has this callback. All other changes are to that one trainer, for that one call.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.integrations.integration_utils import TensorBoardCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from preempt._exact import rng
from preempt._exact.cursor import Cursor
from preempt._exact.ddp import fix_buckets
from preempt._log import log
from preempt._waits import waits
from preempt.checkpoint.marks import Deferred, per_rank
from preempt.config import DRILL_ENV, Config
from preempt.errors import ConfigError, PreemptError
from preempt.guard import Guard
from preempt.integrations import _modes
from preempt.integrations._patches import nothing, replaced, wrapped
from preempt.integrations._repeats import apart

__all__ = ["PreemptCallback"]

_TESTED = "5.27"
# The trainer's methods that are wrapped or called, and the parameters that they must begin with.
_SEAMS = {
    "train": "resume_from_checkpoint trial ignore_keys_for_eval",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": "max_steps",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
    "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "get_resumed_dataloader": "dataloader",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time "
    "learning_rate",
    "_evaluate": "",
    "evaluation_loop": "dataloader",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_output_dir": "trial",
    "save_model": "output_dir _internal_call",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_scaler": "output_dir",
    "_save_rng_state": "output_dir",
    "_load_rng_state": "",
    "_load_callback_state": "",
}
# What its logged figures depend on, and its checkpoint leaves out.
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


class PreemptCallback(TrainerCallback):
    """Makes `trainer.train()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    `config` is a `Config`, a mapping or a `DictConfig`, and `options` override it. Each `train` runs inside
    a guard of its own, and a stop leaves it as `Preempted`. `evaluate` and `predict` are left alone.
    """

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        self._config = Config(config, **options)
        self._guard: Guard | None = None
        self._in_charge = False
        _prepare(self._config)

    @property
    def guard(self) -> Guard:
        """The guard of the latest `train`: for `request_stop()`, `dir`, `run_id` and so on."""
        if self._guard is None:
            raise PreemptError("callback.guard exists once trainer.train() has begun. Use it from a hook.")
        return self._guard

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._in_charge and not state.is_hyper_param_search:
            raise ConfigError(
                "this training did not begin in Trainer.train() with the PreemptCallback in place, so "
                "nothing guards it. Add the callback earlier, and call super().train() in a subclass."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "_in_charge": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _prepare(self._config)


def _prepare(config: Config) -> None:
    for name, wanted in _SEAMS.items():
        method, names = getattr(Trainer, name, None), ["self", *wanted.split()]
        if method is None or list(inspect.signature(method).parameters)[: len(names)] != names:
            raise _unsupported(f"Trainer.{name}({', '.join(names)})")
    _modes.apply_for_callback(config)
    stock = Trainer.train
    if hasattr(stock, "_preempt"):
        return

    @functools.wraps(stock)
    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kw: Any) -> Any:
        def run(path: Any) -> Any:
            return stock(self, path, trial, *args, **kw)

        ours = [each for each in self.callback_handler.callbacks if isinstance(each, PreemptCallback)]
        if not ours or trial is not None:
            return run(resume_from_checkpoint)
        if len(ours) > 1:
            raise ConfigError(
                f"this Trainer has {len(ours)} PreemptCallbacks. Give it one, with all the options."
            )
        ignore_keys = args[0] if args else kw.get("ignore_keys_for_eval")
        with _guarded(self, ours[0]) as guard, _Training(self, guard, ignore_keys) as training:
            return run(training.resume(resume_from_checkpoint))

    vars(train)["_preempt"] = True
    Trainer.train = train  # type: ignore[method-assign]


def _unsupported(what: str) -> PreemptError:
    return PreemptError(
        f"PreemptCallback needs {what}, which transformers {transformers.__version__} lacks. "
        f"Install transformers {_TESTED}."
    )


@contextlib.contextmanager
def _guarded(trainer: Any, callback: PreemptCallback) -> Iterator[Guard]:
    config = Config(callback._config)  # Anew: the callback may have been made outside the job.
    if config.mode == "managed" and trainer.args.enable_jit_checkpoint:
        raise ConfigError(
            "enable_jit_checkpoint=True would take SIGTERM from the PreemptCallback, which saves on it too. "
            "Turn it off."
        )
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise ConfigError(
            "the Trainer cannot resume a model that was sharded as it was loaded (DistributedConfig), so a "
            "stop would lose the run. Shard it with TrainingArguments(fsdp=...)."
        )
    with apart(config, "train") as config:
        _prepare(config)
        with Guard(config) as callback._guard, replaced(callback, "_in_charge", True):
            yield callback.guard


@dataclasses.dataclass
class _Place:
    """Where the trainer's loop stands at a safe point."""

    epoch: int = 0
    steps_an_epoch: int | None = None
    ended: bool = False  # `on_epoch_end` has run.
    cut_short: bool = False  # Training ended with batches left, which a longer job would go on with.
    pending: bool = False  # The logging, evaluating and saving that the control asks for are still to come.
    final: bool = False
    grad_norm: Any = None  # The last step's, for the log.
    learning_rate: float | None = None
    evaluation_s: float | None = None  # The longest so far.


class _Passes:
    """An evaluation loader, iterated through its cursor."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.open()

    def __len__(self) -> int:
        return len(self._cursor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor.loader, name)


class _Training(contextlib.ExitStack):
    """Ties one rank's trainer to its guard for one `train`.

    The trainer loads its own files, and begins as in any run. Where its loop would guess the place from
    the step count, the run arrives instead: the rest is set to what was saved, and it goes on from there.
    """

    def __init__(self, trainer: Any, guard: Guard, ignore_keys: Any) -> None:
        super().__init__()
        self._trainer, self._guard, self._ignore_keys = trainer, guard, ignore_keys
        self._life = guard._open("train()")
        self._own, self._buffers = Deferred(), Deferred()
        self._place = _Place()
        self._cursors: dict[str, Cursor] = {}
        self._positions: dict[str, Any] = {}  # Of loaders that this attempt has not come to yet.
        self._skip = 0  # Batches of the first epoch, where the trainer's own count decides.
        self._sized = self._resized = self._returning = self._uncounted = False
        self._step = self._batches = 0
        self._began_at = time.time()
        self._stock_report = trainer._maybe_log_save_evaluate

    def resume(self, asked_for: Any) -> Any:
        """Collective: take over the trainer, and return what to load: the run's newest checkpoint, if any."""
        trainer, guard = self._trainer, self._guard
        guard.on_checkpoint(self._write)
        before = rng.capture()  # The loader is yet to be built, and from the same numbers as at first.
        restored = self._life.resume({"trainer": per_rank(self._own), "buffers": self._buffers})
        rng.restore(before)
        self._life.extra_state = lambda: {
            name: getattr(trainer, name).state_dict() for name in ("model", "optimizer", "lr_scheduler")
        }
        for owner, name, wrapper in (
            (trainer, "set_initial_training_values", self._measure),
            (trainer, "_init_training_state", self._set_out),
            (trainer.callback_handler, "on_epoch_begin", self._begin_epoch),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "_maybe_log_save_evaluate", self._after_step_or_epoch),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "evaluation_loop", self._evaluation_loop),
            (trainer, "_finalize_training", self._finalize),
        ):
            self.enter_context(wrapped(owner, name, wrapper))
        self.enter_context(replaced(trainer, "get_resumed_dataloader", lambda batches, _count: batches))
        if os.environ.get(DRILL_ENV):  # Its saves would replace the real run's, and rotate them away.
            self.enter_context(replaced(trainer, "_get_output_dir", lambda trial: str(guard.dir / "output")))
        self.callback(self._close_loaders)
        if restored is None:
            return asked_for
        later = re.search(r"checkpoint-(\d+)/?$", str(asked_for))
        if later and int(later[1]) > guard.steps and trainer.is_world_process_zero():
            log.warning(
                "%s is passed over for this run's own step %d, which alone resumes exactly. To lose less "
                "to a kill, set save_every_steps.",
                asked_for,
                guard.steps,
            )
        self._resized = restored.world_size != self._life.attempt.size
        self._began_at -= self._own.saved["seconds"]
        for board, folder in zip(
            self._callbacks(TensorBoardCallback), self._own.saved["boards"], strict=False
        ):
            board.logging_dir = board.logging_dir or folder
        # The one restores too late, and the other swaps the user's callbacks for new ones in another order.
        self.enter_context(replaced(trainer, "_load_rng_state", nothing))
        self.enter_context(replaced(trainer, "_load_callback_state", nothing))
        return str(restored.path)

    # The way back.

    def _measure(self, measure: Callable[..., Any], args: Any, dataloader: Any) -> Any:
        self._sized = has_length(dataloader)
        return measure(args, dataloader)

    def _set_out(self, init: Callable[..., Any], max_steps: int, per_epoch: int, *more: Any) -> Any:
        """Returns the epoch to begin with. With `auto_find_batch_size`, each retry comes here again."""
        trainer, saved = self._trainer, self._own.saved
        epoch, self._skip = init(max_steps, per_epoch, *more)
        self._close_loaders()
        self._step, self._returning = trainer.state.global_step, bool(saved)
        self._life.gate.steps = max(self._guard.steps, self._step)
        self._place = place = _Place(**saved.get("place", {}))
        self._positions = dict(saved.get("loaders", {}))
        before, place.steps_an_epoch = place.steps_an_epoch, per_epoch if self._sized else None
        if not saved:
            return epoch, self._skip
        control = saved["control"]
        if place.final and not self._guard.finished:  # A new job, which may want more.
            control["should_training_stop"] = False
        control["should_training_stop"] |= self._step >= max_steps or self._guard.finished
        if place.ended and control["should_training_stop"]:
            epoch, self._skip = place.epoch, 0
        elif before == place.steps_an_epoch and not trainer.args.ignore_data_skip:
            epoch, self._skip, place.ended = place.epoch, 0, place.ended and not place.cut_short
        else:
            # Its count of epochs is made to reach `max_steps` from its own place, and might not from ours.
            place.ended = control["should_epoch_stop"] = False
            self._positions.pop("train", None)
            if trainer.is_world_process_zero():
                changed = f"an epoch had {before} steps and now has {place.steps_an_epoch}"
                log.warning(
                    "%s, so the Trainer picks the place in the data, and the run is no longer bit-exact",
                    "ignore_data_skip is set" if before == place.steps_an_epoch else changed,
                )
        return epoch, self._skip

    def _arrive(self) -> None:
        trainer, saved = self._trainer, self._own.saved
        self._returning = self._place.final = False
        vars(trainer).update(saved["sums"], _tr_loss=saved["sums"]["_tr_loss"].to(trainer._tr_loss).clone())
        vars(trainer.control).update(saved["control"])
        states = {name: list(each) for name, each in saved["callbacks"].items()}
        for callback in self._callbacks(ExportableState):
            if left := states.get(type(callback).__name__):
                _load_callback(callback, left.pop(0))
        for name, buffer in trainer.model.named_buffers():
            if (own := self._buffers.saved.get(name)) is not None and own.shape == buffer.shape:
                buffer.detach().copy_(own)
        rng.restore(saved["rng"])
        if self._place.pending:
            self._report(time.time())

    # The loop.

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any, **kw: Any) -> Any:
        return control if self._returning and self._place.ended else begin(args, state, control, **kw)

    def _run_epoch(self, run: Callable[..., None], *, epoch: int, train_dataloader: Any, **kw: Any) -> None:
        trainer, place = self._trainer, self._place
        if "train" not in self._cursors:
            if missing := [name for name in _SUMS if not hasattr(trainer, name)]:
                raise _unsupported(f"Trainer.{missing[0]}")
            fix_buckets([kw["model"]])
        cursor, returning = self._cursor("train", train_dataloader), self._returning
        place.epoch, self._batches = epoch, kw["steps_in_epoch"]
        if self._skip:
            cursor.seek(epoch, self._skip)
            self._skip = 0
        if returning:
            self._arrive()
            if place.ended:
                return
        place.ended = place.cut_short = False
        batches, size = cursor.open(epoch), trainer.args.gradient_accumulation_steps
        done = -(-cursor.position // size)
        if returning and trainer.control.should_epoch_stop:
            rng.undisturbed(cursor.draw)  # Only to start persistent workers, as in `_end_epoch`.
        if returning and (trainer.control.should_training_stop or trainer.control.should_epoch_stop):
            batches, done = iter(()), kw["num_update_steps_per_epoch"]  # It looks only after a step.
        kw["steps_trained_in_current_epoch"] = done * size
        run(epoch=epoch, train_dataloader=map(self._tell_drill, batches), **kw)

    def _tell_drill(self, batch: Any) -> Any:
        if (tell := self._life.tell_batch) is not None:
            tell("train", batch)
        return batch

    def _after_step_or_epoch(self, _report: Any, *args: Any, learning_rate: float | None = None) -> None:
        trainer, place = self._trainer, self._place
        _loss, grad_norm, *_, start_time = args
        if trainer.state.global_step != self._step:
            self._step, self._uncounted = trainer.state.global_step, True
            place.grad_norm, place.learning_rate = grad_norm, learning_rate
        else:
            self._end_epoch()
        if trainer.control.should_evaluate:
            place.pending = True
            self._safe_point()
            self._save_ahead()
        self._report(start_time)

    def _end_epoch(self) -> None:
        cursor, control = self._cursors["train"], self._trainer.control
        if cursor.position >= self._batches:
            cursor.draw()  # Under Accelerate only this starts persistent workers, if no batch was left.
        self._place.ended = True
        self._place.cut_short = cursor.is_open and control.should_training_stop
        cursor.end()

    def _report(self, start_time: float) -> None:
        """Let the trainer log, evaluate and save. If nothing follows, the run finishes rather than stops."""
        trainer, place = self._trainer, self._place
        args = trainer._tr_loss, place.grad_norm, trainer.model_wrapped, None, place.epoch, self._ignore_keys
        self._stock_report(*args, start_time, learning_rate=place.learning_rate)
        place.pending = False
        if not trainer.control.should_training_stop:
            self._safe_point()

    def _safe_point(self) -> None:
        if self._uncounted:
            self._uncounted = False
            self._guard.step()
        else:
            self._life.safe_point()

    def _save_ahead(self) -> None:
        """Make the coming evaluation free to drop, unless it is known to be quick or quicker than a save."""
        attempt, seconds = self._life.attempt, self._place.evaluation_s
        if attempt.managed:
            wanted = seconds is None or seconds > max(attempt.save_s, waits.cheap_s)
            votes = torch.tensor(int(wanted), device=self._trainer.args.device)
            if self._trainer.accelerator.reduce(votes, "sum"):
                self._life.save_ahead()

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        if self._returning:  # `eval_on_start`, which the first attempt has done.
            return {}
        began = time.monotonic()
        metrics = evaluate(*args, **kw)
        self._place.evaluation_s = max(self._place.evaluation_s or 0, time.monotonic() - began)
        return metrics

    def _evaluation_loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kw: Any) -> Any:
        if getattr(dataloader, "persistent_workers", False):  # They carry random state to the next one.
            dataloader = _Passes(self._cursor(f"{kw.get('metric_key_prefix', 'eval')} metrics", dataloader))
        return loop(dataloader, *args, **kw)

    def _finalize(self, finalize: Callable[..., Any], trial: Any, samples: Any, _start_time: float) -> Any:
        if self._returning:  # No epoch was left.
            self._arrive()
        self._life.gate.steps += self._uncounted
        self._place.final = self._place.ended = True
        if self._guard.finished:  # It would delete the checkpoints of a later training in the same folder.
            self.enter_context(replaced(self._trainer.args, "save_total_limit", None))
        self._guard.finish()  # Now, while the weights are the last step's and not yet the best model's.
        return finalize(trial, samples, self._began_at)

    def _cursor(self, name: str, loader: Any) -> Cursor:
        if name not in self._cursors:
            self._cursors[name] = Cursor(loader, name=name)
        elif self._cursors[name].loader is not loader:
            self._cursors[name].rebind(loader)
        if name in self._positions:
            self._cursors[name].load_state_dict(self._positions.pop(name), resized=self._resized)
        return self._cursors[name]

    def _close_loaders(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()

    def _callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]

    # Saving.

    def _write(self, folder: Path) -> None:
        trainer, place, stateful = self._trainer, self._place, self._callbacks(ExportableState)
        before = rng.capture()  # The user's own saving may draw numbers, which an undisturbed run would not.
        _write_native(trainer, str(folder), stateful)
        rng.restore(before)
        loaders, callbacks = dict(self._positions), collections.defaultdict(list)
        for name, cursor in self._cursors.items():
            inside = name == "train" and (place.cut_short or not place.ended)
            loaders[name] = cursor.state_dict(cursor.position) if inside else cursor.state_dict(between=True)
        for callback in stateful:
            callbacks[type(callback).__name__].append(callback.state())
        self._own.ready = {
            "place": {
                **vars(place),
                "grad_norm": None if place.grad_norm is None else float(place.grad_norm),
            },
            "control": dict(vars(trainer.control)),
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "seconds": time.time() - self._began_at,
            "callbacks": dict(callbacks),
            "boards": [board.logging_dir for board in self._callbacks(TensorBoardCallback)],
            "loaders": loaders,
            "rng": before,
        }
        if any(isinstance(part, DistributedDataParallel) for part in trainer.model_wrapped.modules()):
            self._buffers.ready = dict(trainer.model.named_buffers())  # Each rank evaluates with its own.


def _write_native(trainer: Any, folder: str, stateful: list[Any]) -> None:
    """Collective: the files of a `checkpoint-N` folder.

    `_save_checkpoint` would also push them to the Hub, take the staging folder for the best model's, and
    leave out the optimizer under `save_only_model`.
    """
    with replaced(trainer.args, "save_on_each_node", False), contextlib.ExitStack() as undo:
        if isinstance(model := trainer.model, PreTrainedModel):
            # Some models are saved under older names, which the trainer then skips as it resumes.
            as_it_is = functools.partial(model.save_pretrained, save_original_format=False)
            undo.enter_context(replaced(model, "save_pretrained", as_it_is))
        trainer.save_model(folder, _internal_call=True)
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)
        if trainer.args.should_save:
            state = dataclasses.replace(trainer.state, stateful_callbacks=[*stateful, trainer.control])
            state.save_to_json(os.path.join(folder, TRAINER_STATE_NAME))


def _load_callback(callback: Any, saved: dict[str, Any]) -> None:
    """In place, as the script may hold on to it. Some keep their state among the constructor's arguments."""
    now = callback.state().get("args", {})
    changed = {name: value for name, value in saved.get("args", {}).items() if now.get(name) != value}
    for name, value in {**changed, **saved.get("attributes", {})}.items():
        setattr(callback, name, value)
