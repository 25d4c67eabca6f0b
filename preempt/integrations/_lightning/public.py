"""A fit on Lightning's public hooks alone. It stops, saves and requeues, and resumes by Lightning's rules.

Lightning picks its checkpoint before any hook runs, and the ranks must have met to pick ours. So this
starts the ranks and their process group first, and then calls `fit` in each of them with our `ckpt_path`.
"""

from __future__ import annotations

import functools
import glob
import inspect
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt._base import private_names
from preempt._base.patches import original_of, subclassed, wrapped
from preempt._checkpoint import lightning_file
from preempt.config import Config
from preempt.integrations import _modes
from preempt.integrations._lightning import file, launch, private, trackers
from preempt.integrations._lightning.adapter import LightningAdapter
from preempt.integrations._trainers import GuardedCallback
from preempt.signals._registry import registry


def warn(trainer: Any, missing: list[str]) -> None:
    root = private.package(trainer)
    loss = (
        "the callback uses public hooks only: the job still saves and is requeued, but it resumes by "
        "Lightning's own rules, which are not exact and may repeat or miss samples"
    )
    private_names.warn_of_missing(
        f"{root.__name__} {root.__version__}", missing, loss, f"Lightning {private.TESTED}"
    )


def fit(call: inspect.BoundArguments, callback: GuardedCallback, config: Config) -> Any:
    arguments = dict(call.arguments)
    trainer, model = arguments.pop("self"), arguments.pop("model")
    in_rank = functools.partial(_in_rank, trainer, callback, config, arguments)
    if launch.spawns(trainer):
        trainer.strategy.connect(model)  # The launcher copies the trained weights into it.
        with launch.supervising_spawned_ranks(trainer, config):
            return trainer.strategy.launcher.launch(in_rank, None, model, trainer=trainer)
    children = launch.ChildRanks(trainer, config)
    with children.watched():
        if trainer.strategy.launcher is None:
            return in_rank(children, model)
        return trainer.strategy.launcher.launch(in_rank, children, model, trainer=trainer)


def _in_rank(
    trainer: Any,
    callback: GuardedCallback,
    config: Config,
    arguments: dict[str, Any],
    children: launch.ChildRanks | None,
    model: Any,
) -> None:
    _modes.apply_for_callback(config)
    stock = original_of(private.package(trainer).Trainer.fit)
    with callback._guarding(config) as guard, PublicFit(trainer, guard) as adapter:
        chosen = adapter.begin(model, arguments, stock)
        if children is not None:
            adapter.attempt.observe(children)
            children.on_joined()
        stock(trainer, model, **chosen)
        adapter.finish()


class PublicFit(LightningAdapter):
    def begin(self, model: Any, arguments: dict[str, Any], stock: Callable[..., Any]) -> dict[str, Any]:
        """Collective: join the ranks, and return the arguments for `fit`."""
        trainer, managed = self.trainer, self.attempt.config.mode == "managed"
        self.enter_context(subclassed(trainer.strategy, launcher=None))  # This process is a rank already.
        trainer.strategy.connect(model)
        trainer.strategy.setup_environment()
        restored = self.resume()
        if trainer.is_global_zero:
            trackers.follow(trainer, self.guard)
        # Of a class of its own, since Lightning lets a model's callback replace one of the same type.
        hooks = type("PreemptHooks", (private.package(trainer).callbacks.LambdaCallback,), {})(
            on_fit_start=self._on_fit_start,
            on_train_start=self._on_train_start,
            on_train_batch_end=self._on_batch_end,
        )
        trainer.callbacks.append(hooks)
        self.callback(lambda: trainer.callbacks.remove(hooks))
        if managed:  # Lightning sets its signal handlers just before a barrier.
            self.enter_context(wrapped(trainer.strategy, "barrier", _after_taking_signals_back))
        if restored is None:
            return arguments
        path = restored.path / file.NAME
        own_files = glob.glob(os.path.join(glob.escape(trainer.default_root_dir), "hpc_ckpt_*.ckpt"))
        if not managed and any(os.path.getmtime(each) > path.stat().st_mtime for each in own_files):
            return arguments
        chosen = {**arguments, "ckpt_path": str(path)}
        if "weights_only" in inspect.signature(stock).parameters and arguments.get("weights_only") is None:
            chosen["weights_only"] = False
        self.enter_context(wrapped(trainer.strategy, "load_checkpoint", _explaining(restored.path)))
        return chosen | file.options_for_loading(trainer, stock, restored.path)

    def write(self, folder: Path) -> None:
        file.write_through_trainer(self.trainer, folder)

    def _on_fit_start(self, trainer: Any, _module: Any) -> None:
        trainer.should_stop |= self.attempt.finished  # It may have stopped early.
        self.watch_variables()

    def _on_train_start(self, trainer: Any, _module: Any) -> None:
        self._global_step = trainer.global_step
        self.attempt.advance_to(trainer.global_step)
        self.attempt.script.arrive()

    def _on_batch_end(self, trainer: Any, *_args: Any) -> None:
        if trainer.global_step != self._global_step:  # Else gradients are being accumulated.
            self._global_step = trainer.global_step
            self.note_step()
            self.safe_point()


def _explaining(folder: Path) -> Callable[..., Any]:
    """Lightning's own error would advise `weights_only=False`, which does not apply to such a folder."""

    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            checkpoint = stock(*args, **kwargs)
        except pickle.UnpicklingError:
            file.refuse_objects(folder)
            raise
        lightning_file.complete_now(checkpoint, folder)
        return checkpoint

    return load


def _after_taking_signals_back(barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    registry.reclaim(warn=False)
    barrier(*args, **kwargs)
