"""The base class of both Lightning adapters: the exact one in `fit`, and the one in `public`."""

from __future__ import annotations

from typing import Any

from preempt._checkpoint.manager import Restored
from preempt._training.attempt import TrainerSetup
from preempt.integrations._lightning import loggers
from preempt.integrations._lightning.checkpoint_files import CheckpointFiles
from preempt.integrations._trainers import TrainerAdapter, by_class


class LightningAdapter(TrainerAdapter):
    """Names a Lightning trainer's objects for the guard. Subclasses add the safe points and `write`."""

    SHARED_KEY = "gradients"

    def resume(self) -> Restored | None:
        """Collective: return the newest checkpoint, and prepare the callbacks for files that exist."""
        restored = super().resume()
        if restored is not None or self.attempt.run.requeues:
            self.enter_context(loggers.allowing_config_overwrite(self.trainer))
        saved = self.rank_state.saved.get("checkpoint_files", {})
        self.checkpoint_files = self.enter_context(CheckpointFiles(self.trainer, self.attempt, saved))
        if restored is not None:
            self.checkpoint_files.follow_dirpaths()
        return restored

    def describe_training(self) -> TrainerSetup:
        """Lightning has no optimizers and no data yet, so only the hyperparameters are known now."""
        trainer = self.trainer

        def data_behind(loader: Any) -> Any:
            # A loader that is rebuilt every few epochs may have other data each time.
            if trainer.reload_dataloaders_every_n_epochs:
                return trainer.datamodule
            return loader

        module = trainer.lightning_module
        length = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
        return TrainerSetup(
            model=module,
            identity={},
            arguments={**getattr(trainer.datamodule, "hparams", {}), **module.hparams, **length},
            data=None,
            data_behind=data_behind,
            optimizers=lambda: trainer.optimizers,
        )

    def watch_variables(self) -> None:
        trainer = self.trainer
        roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
        roots |= by_class(trainer.callbacks)
        roots |= self._weights_outside_model(trainer.optimizers)
        self.attempt.script.watch(roots)

    def _saved_parts(self) -> list[Any]:
        return [self.trainer.lightning_module, *self.trainer.optimizers]

    def learned_state(self) -> dict[str, Any]:
        trainer = self.trainer
        # ZeroRedundancyOptimizer has a state only after a collective, but its own shard is in `optim`.
        optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers]
        return {
            "model": trainer.lightning_module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        }
