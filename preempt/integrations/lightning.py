"""`PreemptCallback`: all that a Lightning `Trainer` needs."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from preempt._base.patches import SharedPatches, wrapped
from preempt._job.state import run_dir
from preempt._job.state.job import current_job
from preempt._run import series
from preempt.config import Config
from preempt.errors import ConfigError
from preempt.guard import attempt_of
from preempt.integrations._lightning import private
from preempt.integrations._trainers import GuardedCallback

__all__ = ["PreemptCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # `lightning.pytorch` and `pytorch_lightning` each have a Callback class of their own.
    _Callback = type("_Callback", tuple(package.Callback for package in private.installed()), {})

# Only now: without Lightning, `installed` says what to install, and these would miss one of its dependencies.
from preempt.integrations._lightning import checkpoint_files, launch, public, trackers
from preempt.integrations._lightning.predictions import Predictions


def _patch_trainer(undo: contextlib.ExitStack) -> None:
    for package in private.installed():
        undo.enter_context(wrapped(package.Trainer, "fit", _fit))
        undo.enter_context(wrapped(package.Trainer, "__init__", _init))
        undo.enter_context(private.intercept_calls(package, _call))


class PreemptCallback(GuardedCallback, _Callback):
    """Makes `trainer.fit()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    `config` is a `Config`, a mapping or a `DictConfig`, and `options` override it. Each `fit` runs inside
    a guard of its own, and a stop leaves it as `Preempted`. `validate`, `test` and `predict` have none:
    they run again in the job's next start, where what `predict` had written is taken back first.
    """

    _METHOD = "fit"
    _TRAINER_PATCHES = SharedPatches(_patch_trainer)
    _predictions: Predictions | None = None

    # `config` is not positional-only here: LightningCLI and Hydra's `instantiate` pass it by name.
    def __init__(self, config: Config | Mapping[Any, Any] | None = None, **options: Any) -> None:
        self._configure(config, options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not (self._in_charge or self._is_automatic) and not private.is_trial(trainer):
            raise ConfigError(
                "this PreemptCallback was added after trainer.fit() had begun, by configure_callbacks() "
                "perhaps, which is too late to guard it. Pass it in Trainer(callbacks=[...])."
            )
        if stage == "predict":
            self._predictions = Predictions.of(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint_files.follow_moved_file(trainer, checkpoint)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *_indices: Any, **_: Any
    ) -> None:
        if self._predictions is not None:
            self._predictions.begin(batch)

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._predictions is not None:  # This rank may have had no batch.
            self._predictions.begin(None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_predictions(completed=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_predictions(completed=False)

    def _end_predictions(self, *, completed: bool) -> None:
        if self._predictions is not None:
            self._predictions.end(completed=completed)
            self._predictions = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_predictions": None}

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._in_charge:
            attempt_of(self.guard).on_epoch_start()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._in_charge:
            attempt_of(self.guard).on_batch("train", batch)


def _init(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    ours = [each for each in trainer.callbacks if isinstance(each, PreemptCallback)]
    if ours and not run_dir.has_had_a_guard():
        folder = series.foresee(Config(ours[0]._config), current_job())
        if folder is not None:
            trackers.before_fit(trainer, folder)


def _fit(stock: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every `Trainer.fit` comes here. It goes on to `_call` unless Lightning lacks a private name."""
    callback = PreemptCallback._among(trainer.callbacks)
    if callback is None or private.is_trial(trainer) or not (missing := private.missing(trainer)):
        return stock(trainer, *args, **kwargs)
    public.warn(trainer, missing)
    with callback._next_training() as config:
        return public.fit(inspect.signature(stock).bind(trainer, *args, **kwargs), callback, config)


def _call(stock: Any, trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every `fit`, `validate`, `test` and `predict` comes here, on its way to the launcher."""
    callback, work = PreemptCallback._among(trainer.callbacks), (function, args, kwargs)
    if callback is not None and not private.missing(trainer):
        if trainer.state.fn == "fit" and not private.is_trial(trainer):
            with callback._next_training() as config:
                return launch.fit(trainer, work, callback, config)
        if callback._config.mode == "managed":
            return launch.unguarded(trainer, work, Config(callback._config))
    return stock(trainer, function, *args, **kwargs)
