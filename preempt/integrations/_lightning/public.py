"""The adapter for a Lightning that lacks one of the private names. It uses public hooks only.

The job still stops, saves and is requeued, but it resumes by Lightning's own rules, which are not exact.

Lightning picks its checkpoint before any hook runs, while the ranks must have met before we can pick ours. So
this module starts the ranks and their process group first, and then calls `fit` in each of them with our
`ckpt_path`.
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
from preempt._checkpoint.formats import lightning_file
from preempt.config import Config
from preempt.integrations import _modes
from preempt.integrations._lightning import ckpt_file, launch, private, trackers
from preempt.integrations._lightning.adapter import LightningAdapter
from preempt.integrations._trainers import GuardedCallback
from preempt.signals._registry import registry


def warn_of_missing_names(trainer: Any, missing: list[str]) -> None:
    """Tell the user why the resume will not be exact."""
    lightning = private.package(trainer)
    loss = (
        "the callback uses public hooks only: the job still saves and is requeued, but it resumes by "
        "Lightning's own rules, which are not exact and may repeat or miss samples"
    )
    private_names.warn_of_missing(
        f"{lightning.__name__} {lightning.__version__}", missing, loss, f"Lightning {private.TESTED}"
    )


def fit(call: inspect.BoundArguments, callback: GuardedCallback, config: Config) -> Any:
    """Start the ranks, and make the user's `call` of `Trainer.fit` in each, inside a guard."""
    arguments = dict(call.arguments)
    trainer = arguments.pop("self")
    model = arguments.pop("model")
    fit_in_rank = functools.partial(_fit_in_rank, trainer, callback, config, arguments)
    if launch.spawns_ranks(trainer):
        trainer.strategy.connect(model)  # The launcher copies the trained weights into it.
        with launch.supervising_spawned_ranks(trainer, config):
            return trainer.strategy.launcher.launch(fit_in_rank, None, model, trainer=trainer)
    children = launch.ChildRanks(trainer, config)
    with children.watched():
        if trainer.strategy.launcher is None:
            return fit_in_rank(children, model)
        return trainer.strategy.launcher.launch(fit_in_rank, children, model, trainer=trainer)


def _fit_in_rank(
    trainer: Any,
    callback: GuardedCallback,
    config: Config,
    arguments: dict[str, Any],
    children: launch.ChildRanks | None,
    model: Any,
) -> None:
    """Do one rank's `fit` inside a guard. `children` is None in a rank that was spawned."""
    _modes.apply_for_callback(config)
    original_fit = original_of(private.package(trainer).Trainer.fit)
    with callback._guarding(config) as guard, PublicFit(trainer, guard) as adapter:
        fit_arguments = adapter.begin(model, arguments, original_fit)
        if children is not None:
            adapter.attempt.observe(children)
            children.on_joined()
        original_fit(trainer, model, **fit_arguments)
        adapter.finish()


class PublicFit(LightningAdapter):
    """Has a safe point at the end of each batch in which the optimizer has stepped."""

    def begin(
        self, model: Any, arguments: dict[str, Any], original_fit: Callable[..., Any]
    ) -> dict[str, Any]:
        """Collective: make the process group, find our checkpoint, and return the arguments for `fit`."""
        trainer = self.trainer
        is_managed = self.attempt.config.mode == "managed"
        self.enter_context(subclassed(trainer.strategy, launcher=None))  # This process is a rank already.
        trainer.strategy.connect(model)
        trainer.strategy.setup_environment()
        restored = self.resume()
        if trainer.is_global_zero:
            trackers.follow(trainer, self.guard)
        self._add_hooks()
        if is_managed:  # Lightning sets its signal handlers just before a barrier.
            self.enter_context(wrapped(trainer.strategy, "barrier", _reclaim_signals_before_barrier))

        if restored is None:
            return arguments
        path = restored.path / ckpt_file.NAME
        if not is_managed and _has_newer_hpc_file(trainer, than=path):
            return arguments  # Lightning finds that file by itself.
        fit_arguments = {**arguments, "ckpt_path": str(path)}
        takes_weights_only = "weights_only" in inspect.signature(original_fit).parameters
        if takes_weights_only and arguments.get("weights_only") is None:
            fit_arguments["weights_only"] = False
        load = functools.partial(_load_checkpoint, restored.path)
        self.enter_context(wrapped(trainer.strategy, "load_checkpoint", load))
        return fit_arguments | ckpt_file.options_for_loading(trainer, original_fit, restored.path)

    def write(self, folder: Path) -> None:
        ckpt_file.write_through_trainer(self.trainer, folder)

    def _add_hooks(self) -> None:
        """Add a callback that calls the three methods below, for the length of this fit."""
        trainer = self.trainer
        # The hooks get a class of their own, since a model's callback would replace one of the same class.
        hooks_class = type("PreemptHooks", (private.package(trainer).callbacks.LambdaCallback,), {})
        hooks = hooks_class(
            on_fit_start=self._on_fit_start,
            on_train_start=self._on_train_start,
            on_train_batch_end=self._on_batch_end,
        )
        trainer.callbacks.append(hooks)
        self.callback(lambda: trainer.callbacks.remove(hooks))  # Lightning makes a new list meanwhile.

    def _on_fit_start(self, trainer: Any, _module: Any) -> None:
        trainer.should_stop |= self.attempt.finished  # A run that stopped early would otherwise train on.
        self.watch_variables()

    def _on_train_start(self, trainer: Any, _module: Any) -> None:
        self._global_step = trainer.global_step
        self.attempt.advance_to(trainer.global_step)
        self.attempt.script.arrive()

    def _on_batch_end(self, trainer: Any, *_args: Any) -> None:
        if trainer.global_step != self._global_step:  # Otherwise gradients are being accumulated.
            self._global_step = trainer.global_step
            self.note_step()
            self.safe_point()


def _has_newer_hpc_file(trainer: Any, than: Path) -> bool:
    hpc_files = glob.glob(os.path.join(glob.escape(trainer.default_root_dir), "hpc_ckpt_*.ckpt"))
    return any(os.path.getmtime(path) > than.stat().st_mtime for path in hpc_files)


def _load_checkpoint(folder: Path, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the strategy's load, and adds the frozen weights that our checkpoint in `folder` keeps apart."""
    try:
        checkpoint = original(*args, **kwargs)
    except pickle.UnpicklingError:
        # Lightning's own error would advise `weights_only=False`, which we do not allow for an untrusted
        # file.
        ckpt_file.require_trust(folder)
        raise
    lightning_file.complete_now(checkpoint, folder)
    return checkpoint


def _reclaim_signals_before_barrier(barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    registry.reclaim(warn=False)
    barrier(*args, **kwargs)
