"""The safe points in Lightning's loops, and the way back to each of them.

Lightning's own restart guesses from its counters where a run stood, and then skips hooks, validations and
schedulers. So a resumed run begins here as any other does, with the hooks that start training and the
epoch. It then arrives: everything is set to what was saved, and the loop goes on from that very place.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._exact import rng
from preempt._exact.ddp import fix_buckets
from preempt._waits import waits
from preempt.checkpoint.marks import Deferred, per_rank
from preempt.config import Config
from preempt.errors import PreemptError
from preempt.guard import Guard
from preempt.integrations._lightning import file, loggers, private, state
from preempt.integrations._lightning.loaders import Loaders
from preempt.integrations._lightning.names import reusing_lost_names
from preempt.integrations._patches import nothing

# What comes next at a safe point.
_BATCH, _VALIDATION, _EPOCH, _END = "batch", "validation", "epoch", "end"
_INSIDE = (_BATCH, _VALIDATION)


class Fit(contextlib.ExitStack):
    """Ties one rank's trainer to its guard for one fit."""

    def __init__(self, trainer: Any, guard: Guard, config: Config, on_joined: Callable[[], None]) -> None:
        super().__init__()
        self._trainer, self._guard, self._on_joined = trainer, guard, on_joined
        self._life = guard._open("fit()")
        self._managed = config.mode == "managed"
        self._own, self._gradients = Deferred(), Deferred()
        self._loaders = Loaders(trainer)
        self._began_at = time.time()
        self._path: Path | None = None
        self._resized = False
        self._checkpoint: dict[str, Any] | None = None
        """Lightning's part of what was saved, for as long as the run is on its way back."""
        self._on_the_way = contextlib.ExitStack()
        self._goal = _EPOCH
        """Where the run is on its way back to."""
        self._place: str | None = None
        """What comes next, while the run stands at a safe point."""
        self._at_rest = False
        """The latest batch ended in an optimizer step."""
        self._uncounted = self._unvisited = self._validate_now = False
        self._validation_s: float | None = None
        """The longest so far."""

    def __enter__(self) -> Fit:
        if self._managed:
            self.enter_context(private.without_own_preemption(self._trainer))
        self._wrap("connect", self._connect)
        self._wrap("run stage", self._run_stage)
        self._reading = self.enter_context(contextlib.ExitStack())
        self._reading.enter_context(private.wrap(self._trainer, "read", self._read))
        return self

    def _wrap(self, key: str, wrapper: Callable[..., Any]) -> None:
        self.enter_context(private.wrap(self._trainer, key, wrapper))

    # The start.

    def _connect(self, connect: Callable[[], None]) -> None:
        """The ranks have met, and no logger has made its folder yet."""
        connect()
        self._guard.on_checkpoint(self._write)
        # `setup` may split the data at random, and must get the same numbers as in the first attempt.
        before = rng.capture()
        restored = self._life.resume({"trainer": per_rank(self._own), "gradients": self._gradients})
        rng.restore(before)
        self._on_joined()
        self.enter_context(self._loaders)  # Already: `estimated_stepping_batches` loads the data early.
        if restored is not None or self._life.folder.plan().requeues:
            self.enter_context(loggers.saving_config_again(self._trainer))
        if restored is not None:
            self._path, self._resized = restored.path, restored.world_size != self._trainer.world_size
            loggers.reopen(self._trainer, self._own.saved["loggers"])

    def _read(self, read: Callable[..., None], path: Any = None, **options: Any) -> None:
        self._reading.close()  # The learning-rate finder reads files of its own.
        if self._path is None or self._lightning_saved_later(path):
            read(path, **options)
        else:
            self._checkpoint = file.read(self._trainer, read, self._path, **options)

    def _lightning_saved_later(self, path: Any) -> bool:
        if self._managed or self._guard.finished or not path or path != private.hpc_file(self._trainer):
            return False
        # Not the time of our save: Lightning trains on after its own, until the requeue ends the job.
        return not os.path.exists(path) or os.path.getmtime(path) > float(self._own.saved["began_at"])

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        """Lightning has built and restored everything."""
        trainer = self._trainer
        fix_buckets([trainer.strategy.model])
        if self._checkpoint is not None or private.get(trainer, "restarting"):
            self._loaders.unload()
        step = self._checkpoint["global_step"] if self._checkpoint else trainer.global_step
        self.enter_context(reusing_lost_names(trainer, self._guard.dir, step))
        self._wrap("run epochs", self._run_epochs)
        self._wrap("begin epoch", self._begin_epoch)
        self._wrap("run batch", self._run_batch)
        self._wrap("validation is due", self._validation_is_due)
        self._wrap("validate", self._validate)
        self._life.extra_state = lambda: state.learned(trainer)
        if self._checkpoint is None:
            self._life.gate.steps = max(self._guard.steps, trainer.global_step)
            return run()
        saved, way = self._own.saved, self.enter_context(self._on_the_way)
        self._goal, self._validation_s = saved["place"], saved["validation_s"]
        self._loaders.set_out(saved["loaders"])
        private.forget_restart(trainer)
        way.enter_context(private.replace(trainer, "sanity check", nothing))
        if self._goal in _INSIDE:  # Even at `max_steps`, the epoch has yet to be ended.
            way.enter_context(private.never_done(trainer))
        return run()

    def _arrive(self) -> None:
        trainer, saved, checkpoint = self._trainer, self._own.saved, self._checkpoint
        assert checkpoint is not None
        self._checkpoint, self._at_rest = None, True
        self._on_the_way.close()
        # Once more, since the hooks have run again, and may have stepped a scheduler or reset a metric.
        private.restore(trainer, checkpoint)
        state.load(trainer, saved["state"], self._gradients.saved)
        if self._goal == _END and not self._guard.finished:
            trainer.should_stop = False  # A new job, which wants more.
        self._loaders.arrive(inside=self._goal in _INSIDE, resized=self._resized)
        rng.restore(saved["rng"])
        if self._resized and trainer.global_rank:
            rng.branch(saved["rng"], trainer.global_rank)
        self._own.saved, self._gradients.saved = {}, {}

    # The loops.

    def _run_epochs(self, run: Callable[[], None]) -> None:
        if not self._guard.finished:
            run()
        if self._checkpoint is not None:  # Nothing was left to do.
            self._arrive()
        self._life.gate.steps += self._uncounted
        self._loaders.end_epoch()
        self._stand_before(_END, self._guard.finish)

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._checkpoint is None:
            self._loaders.end_epoch()
            self._safe_point(_EPOCH)
        elif self._goal not in _INSIDE:
            self._arrive()
        begin()

    def _run_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        if self._checkpoint is not None:
            self._arrive()
            if self._goal == _VALIDATION:
                self._validate_now = True
                return
        elif self._unvisited:
            self._safe_point(_BATCH)
        trainer = self._trainer
        if self._at_rest and trainer.accumulate_grad_batches > 1 and _validates_while_accumulating(trainer):
            self._save_ahead(_BATCH)
        before, self._at_rest = trainer.global_step, False
        self._loaders.used = True
        run(fetcher)
        self._at_rest = self._uncounted = self._unvisited = trainer.global_step != before

    def _validation_is_due(self, is_due: Callable[..., bool], *args: Any) -> bool:
        if self._validate_now:
            self._validate_now = False
        elif not is_due(*args):
            return False
        elif self._at_rest:
            self._safe_point(_VALIDATION)
            self._save_ahead(_VALIDATION)
        self._unvisited = self._at_rest
        return True

    def _validate(self, validate: Callable[[], Any]) -> Any:
        began = time.monotonic()
        result = validate()
        self._loaders.end_validation()
        if not self._trainer.sanity_checking:
            self._validation_s = max(self._validation_s or 0, time.monotonic() - began)
        return result

    def _safe_point(self, place: str) -> None:
        """A step is counted only here, once it is known what follows. If nothing does, the run finishes."""
        if self._unvisited:
            visit = self._guard.step if self._uncounted else self._life.safe_point
            self._unvisited = self._uncounted = False
            self._stand_before(place, visit)

    def _stand_before(self, place: str, act: Callable[[], None]) -> None:
        self._place = place
        act()
        self._place = None

    def _save_ahead(self, place: str) -> None:
        """Make the coming validation free to drop, unless waiting for it is quicker than a save."""
        if not self._managed:
            return
        save_s = self._life.attempt.save_s
        wanted = self._validation_s is None or save_s < max(self._validation_s, waits.cheap_s)
        if self._life.anyone("a validation", wanted):
            self._stand_before(place, self._life.save_ahead)

    # Saving.

    def _write(self, folder: Path) -> None:
        if self._place is None:
            raise PreemptError(
                "under Lightning the callback picks the safe points, and a run could not be resumed from "
                "inside a hook. Use save_every_steps, `preempt save` or trainer.save_checkpoint()."
            )
        before = rng.capture()  # The user's hooks may draw numbers, which an undisturbed run would not.
        loggers.flush(self._trainer)
        file.write(self._trainer, folder)
        rng.restore(before)
        self._own.ready, self._gradients.ready = self._state(), state.waiting_gradients(self._trainer)

    def _state(self) -> dict[str, Any]:
        return {
            "place": self._place,
            "began_at": self._began_at,
            "validation_s": self._validation_s,
            "loggers": loggers.versions(self._trainer),
            "loaders": self._loaders.state_dict(inside=self._place in _INSIDE),
            "state": state.capture(self._trainer),
            "rng": rng.capture(),
        }


def _validates_while_accumulating(trainer: Any) -> bool:
    """Whether a validation comes before the next optimizer step, where nothing can be saved."""
    every = trainer.val_check_batch
    if not isinstance(every, int) or not private.get(trainer, "epoch has validation")():
        return False
    done, size = private.get(trainer, "batches of the epoch"), trainer.accumulate_grad_batches
    counted = private.get(trainer, "batches of the run") if trainer.check_val_every_n_epoch is None else done
    return bool(every - counted % every < min(size - done % size, trainer.num_training_batches - done))
