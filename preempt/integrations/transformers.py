"""`PreemptCallback`: all that a Hugging Face `Trainer` needs.

A callback is given neither the trainer nor an exception, so `Trainer.train` is wrapped, and runs inside a
guard if the trainer has this callback. Its uploads are wrapped too (see `hub`). All other changes are to
that one trainer, for that one call.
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
from preempt.integrations._transformers.training import Training

__all__ = ["PreemptCallback"]


def _patch_trainer(undo: contextlib.ExitStack) -> None:
    undo.enter_context(wrapped(Trainer, "train", _train))
    hub.patch_trainer()


class PreemptCallback(GuardedCallback, TrainerCallback):
    """Makes `trainer.train()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    `config` is a `Config`, a mapping or a `DictConfig`, and `options` override it. Each `train` runs inside
    a guard of its own, and a stop leaves it as `Preempted`. `evaluate` and `predict` are left alone.
    """

    _METHOD = "train"
    _TRAINER_PATCHES = SharedPatches(_patch_trainer)

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        self._configure(config, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (self._in_charge or self._is_automatic) and not state.is_hyper_param_search:
            raise ConfigError(
                "this training did not begin in Trainer.train() with the PreemptCallback in place, so "
                "nothing guards it. Add the callback earlier, and call super().train() in a subclass."
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._in_charge:
            attempt_of(self.guard).on_epoch_start()


def _train(
    stock: Any, trainer: Any, /, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kw: Any
) -> Any:
    def train(path: Any) -> Any:
        return stock(trainer, path, trial, *args, **kw)

    if trial is not None or (callback := PreemptCallback._among(trainer.callback_handler.callbacks)) is None:
        return train(resume_from_checkpoint)
    with callback._next_training() as config:
        _refuse_what_cannot_work(trainer, config)
        if missing := private.missing():
            public.warn(trainer, missing)
        with callback._guarding(config) as guard:
            ignore_keys = args[0] if args else kw.get("ignore_keys_for_eval")
            adapter = (
                public.PublicTraining(trainer, guard) if missing else Training(trainer, guard, ignore_keys)
            )
            with adapter:
                return adapter.run(train, resume_from_checkpoint)


def _refuse_what_cannot_work(trainer: Any, config: Config) -> None:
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
