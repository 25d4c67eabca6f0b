"""`PreemptCallback`: all that a Lightning `Trainer` needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from preempt.config import Config
from preempt.errors import ConfigError, PreemptError
from preempt.guard import Guard
from preempt.integrations import _modes
from preempt.integrations._lightning import launch, private

__all__ = ["PreemptCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # `lightning.pytorch` and `pytorch_lightning` each have a Callback class of their own.
    _Callback = type("_Callback", tuple(package.Callback for package in private.installed()), {})


class PreemptCallback(_Callback):
    """Makes `trainer.fit()` stop on all ranks at one step, save, requeue, and resume to the same bits.

    `config` is a `Config`, a mapping or a `DictConfig`, and `options` override it. Each `fit` runs inside
    a guard of its own, and a stop leaves it as `Preempted`. `validate`, `test` and `predict` have none.
    """

    # `config` is not positional-only here: LightningCLI and Hydra's `instantiate` pass it by name.
    def __init__(self, config: Config | Mapping[Any, Any] | None = None, **options: Any) -> None:
        self._config = Config(config, **options)
        self._guard: Guard | None = None
        self._in_charge = False
        self._prepare()

    @property
    def guard(self) -> Guard:
        """The guard of the latest `fit` in this process: for `request_stop()`, `dir`, `run_id` and so on."""
        if self._guard is None:
            raise PreemptError(
                "callback.guard exists once trainer.fit() has begun, and under ddp_spawn only in the ranks. "
                "Use it from a hook."
            )
        return self._guard

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not self._in_charge and not private.is_trial(trainer):
            raise ConfigError(
                "this PreemptCallback was added after trainer.fit() had begun, by configure_callbacks() "
                "perhaps, which is too late to guard it. Pass it in Trainer(callbacks=[...])."
            )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._in_charge and (tell_drill := self.guard._open("fit()").tell_batch) is not None:
            tell_drill("train", batch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "_in_charge": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _prepare(self) -> None:
        # No hook of a callback runs before the launcher, or around Lightning's handling of an exception.
        private.intercept_calls(_call)
        _modes.apply_for_callback(self._config)


def _call(stock: launch.Call, trainer: Any, work: launch.Work) -> Any:
    ours = [callback for callback in trainer.callbacks if isinstance(callback, PreemptCallback)]
    if not ours:
        return stock(trainer, work)
    if trainer.state.fn != "fit" or private.is_trial(trainer):
        managed = ours[0]._config.mode == "managed"
        return launch.unguarded(stock, trainer, work) if managed else stock(trainer, work)
    if len(ours) > 1:
        raise ConfigError(
            f"this Trainer has {len(ours)} PreemptCallbacks. Give it one, with all the options."
        )
    return launch.fit(stock, trainer, work, ours[0])
