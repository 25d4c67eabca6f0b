"""`PreemptCallback`, which lets a Hugging Face `Trainer` survive preemption.

The Trainer gives a callback neither itself nor its exceptions. So while a `PreemptCallback` exists,
`Trainer.train` is wrapped, and runs inside a guard if the trainer has the callback. Its uploads to the Hub
are wrapped too. All other changes are to that one trainer, for that one call. The package `_transformers`
does the work inside the guard.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from preempt._base.patches import SharedPatches, wrapped
from preempt.config import Config
from preempt.errors import ConfigError
from preempt.guard import attempt_of
from preempt.integrations._trainers import GuardedCallback
from preempt.integrations._transformers import hub, private, public
from preempt.integrations._transformers.training import ExactTraining

__all__ = ["PreemptCallback"]


def _patch_trainer(patches: contextlib.ExitStack) -> None:
    patches.enter_context(wrapped(Trainer, "train", _train))
    hub.patch_trainer()


class PreemptCallback(GuardedCallback, TrainerCallback):
    """Makes `trainer.train()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    Give one to the `Trainer` in `callbacks`, on every rank. Each `train` then runs inside a guard of its own.
    It goes on from the run's newest checkpoint if there is one, and raises `preempt.Preempted` after a stop.
    `evaluate`, `predict` and `hyperparameter_search` have no guard.

    Args:
        config: The options, as a `preempt.Config`, a mapping or a Hydra `DictConfig`.
        **options: Single options, which override those in `config`.

    Raises:
        PreemptError: An option is unknown, or has a bad value.

    Example::

        trainer = Trainer(model, args, train_dataset=dataset, callbacks=[PreemptCallback()])
        trainer.train()
    """

    _METHOD = "train"
    _TRAINER_PATCHES = SharedPatches(_patch_trainer)

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        self._configure(config, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Refuse a training that has no guard around it."""
        if self._is_guarding:
            return
        needs_no_guard = self._is_automatic or state.is_hyper_param_search
        if not needs_no_guard:
            raise ConfigError(
                "this training did not begin in Trainer.train() with the PreemptCallback in place, so "
                "nothing guards it. Add the callback earlier, and call super().train() in a subclass."
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_guarding:
            attempt_of(self.guard).on_epoch_start()


def _train(
    original: Any,
    trainer: Any,
    /,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `Trainer.train`. Every rank calls that by itself, so the guard opens right here."""

    def train_from(checkpoint: Any) -> Any:
        return original(trainer, checkpoint, trial, *args, **kwargs)

    if trial is not None:  # This is a trial of `hyperparameter_search`.
        return train_from(resume_from_checkpoint)
    callback = PreemptCallback._find_in(trainer.callback_handler.callbacks)
    if callback is None:
        return train_from(resume_from_checkpoint)

    with callback._next_training() as config:
        _refuse_what_cannot_work(trainer, config)
        missing = private.missing()
        if missing:
            public.warn_of_missing_names(trainer, missing)
        with callback._guarding(config) as guard:
            adapter: public.PublicTraining | ExactTraining
            if missing:
                adapter = public.PublicTraining(trainer, guard)
            else:
                ignore_keys = args[0] if args else kwargs.get("ignore_keys_for_eval")
                adapter = ExactTraining(trainer, guard, ignore_keys)
            with adapter:
                return adapter.run(train_from, resume_from_checkpoint)


def _refuse_what_cannot_work(trainer: Any, config: Config) -> None:
    """Raise an error before training, for the settings with which a stop would go wrong."""
    if config.mode == "managed" and getattr(trainer.args, "enable_jit_checkpoint", False):
        raise ConfigError(
            "enable_jit_checkpoint=True would take SIGTERM from the PreemptCallback, which saves on it too. "
            "Turn it off."
        )
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise ConfigError(
            "the Trainer cannot resume a model that was sharded as it was loaded (DistributedConfig), so a "
            "stop would lose the run. Shard it with TrainingArguments(fsdp=...)."
        )
