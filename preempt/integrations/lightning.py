"""`PreemptCallback`, which lets a Lightning `Trainer` survive preemption.

No hook of a callback runs around a whole `fit`. So while a `PreemptCallback` exists, a few functions of
Lightning are wrapped, and the wrappers below open the guard. They do nothing for a trainer that does not have
the callback. The package `_lightning` does the work inside the guard.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from preempt._base.patches import SharedPatches, wrapped
from preempt._job.state.job import current_job
from preempt._run import run_dir, series
from preempt.config import Config
from preempt.errors import ConfigError
from preempt.guard import attempt_of
from preempt.integrations._lightning import private
from preempt.integrations._trainers import GuardedCallback

__all__ = ["PreemptCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # `lightning.pytorch` and `pytorch_lightning` each have a Callback class. Ours derives from both.
    _Callback = type("_Callback", tuple(package.Callback for package in private.installed()), {})

# These imports come last. Without Lightning, `installed` above says what to install, while these would only
# fail over one of Lightning's dependencies.
from preempt.integrations._lightning import checkpoint_files, launch, public, trackers
from preempt.integrations._lightning.predictions import Predictions


def _patch_trainer(patches: contextlib.ExitStack) -> None:
    for package in private.installed():
        patches.enter_context(wrapped(package.Trainer, "fit", _fit))
        patches.enter_context(wrapped(package.Trainer, "__init__", _init))
        patches.enter_context(private.intercept_calls(package, _call))


class PreemptCallback(GuardedCallback, _Callback):
    """Makes `trainer.fit()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    Give one to the `Trainer` in `callbacks`, on every rank. Each `fit` then runs inside a guard of its own.
    It goes on from the run's newest checkpoint if there is one, and raises `preempt.Preempted` after a stop.

    `validate`, `test` and `predict` have no guard. If the job ends during one of them, it runs again in the
    job's next start. What `predict` had written is removed first.

    Args:
        config: The options, as a `preempt.Config`, a mapping or a Hydra `DictConfig`.
        **options: Single options, which override those in `config`.

    Raises:
        PreemptError: An option is unknown, or has a bad value.

    Example::

        trainer = lightning.Trainer(max_epochs=10, callbacks=[PreemptCallback()])
        trainer.fit(model, train_loader)
    """

    _METHOD = "fit"
    _TRAINER_PATCHES = SharedPatches(_patch_trainer)
    _predictions: Predictions | None = None
    """This is set during a `predict`, in a job that can be started again."""

    # `config` is not positional-only here: LightningCLI and Hydra's `instantiate` pass it by name.
    def __init__(self, config: Config | Mapping[Any, Any] | None = None, **options: Any) -> None:
        self._configure(config, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_predictions": None}

    # Lightning's hooks.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Begin to watch a `predict`, and refuse a `fit` that has no guard around it."""
        if stage == "predict":
            self._predictions = Predictions.of(trainer)
        elif stage == "fit" and not self._is_guarding:
            needs_no_guard = self._is_automatic or private.is_trial(trainer)
            if not needs_no_guard:
                raise ConfigError(
                    "this PreemptCallback was added after trainer.fit() had begun, by configure_callbacks() "
                    "perhaps, which is too late to guard it. Pass it in Trainer(callbacks=[...])."
                )

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint_files.follow_moved_file(trainer, checkpoint)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_guarding:
            attempt_of(self.guard).on_epoch_start()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._is_guarding:
            attempt_of(self.guard).on_batch("train", batch)

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *_indices: Any, **_: Any
    ) -> None:
        if self._predictions is not None:
            self._predictions.begin(batch)

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._predictions is not None:
            self._predictions.begin(None)  # It is collective, and this rank may have had no batch.

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_predictions(completed=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_predictions(completed=False)

    def _end_predictions(self, *, completed: bool) -> None:
        if self._predictions is not None:
            self._predictions.end(completed=completed)
            self._predictions = None


def _init(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps `Trainer.__init__`, to tell the W&B and MLflow loggers early which run they will go on with."""
    original(trainer, *args, **kwargs)
    ours = [callback for callback in trainer.callbacks if isinstance(callback, PreemptCallback)]
    if not ours or run_dir.has_had_a_guard():
        return
    folder = series.predict_folder(Config(ours[0]._config), current_job())
    if folder is not None:
        trackers.suggest_run_ids(trainer, folder)


def _fit(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.fit`. It acts only if Lightning lacks a private name. Otherwise `_call` does."""
    callback = PreemptCallback._find_in(trainer.callbacks)
    if callback is None or private.is_trial(trainer):
        return original(trainer, *args, **kwargs)
    missing = private.missing(trainer)
    if not missing:
        return original(trainer, *args, **kwargs)
    public.warn_of_missing_names(trainer, missing)
    with callback._next_training() as config:
        return public.fit(inspect.signature(original).bind(trainer, *args, **kwargs), callback, config)


def _call(original: Any, trainer: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function through which every `fit`, `validate`, `test` and `predict` reaches the launcher."""
    callback = PreemptCallback._find_in(trainer.callbacks)
    if callback is not None and not private.missing(trainer):
        call = launch.RankCall(function, args, kwargs)
        if trainer.state.fn == "fit" and not private.is_trial(trainer):
            with callback._next_training() as config:
                return launch.fit(trainer, call, callback, config)
        if callback._config.mode == "managed":
            return launch.run_unguarded(trainer, call, Config(callback._config))
    return original(trainer, function, *args, **kwargs)
