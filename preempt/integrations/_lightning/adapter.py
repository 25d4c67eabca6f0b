"""What the exact adapter and the one on public hooks have in common."""

from __future__ import annotations

from typing import Any

from preempt._checkpoint.manager import Restored
from preempt.integrations._lightning import loggers, state
from preempt.integrations._lightning.checkpoint_files import CheckpointFiles
from preempt.integrations._trainers import TrainerAdapter, by_class


class LightningAdapter(TrainerAdapter):
    SHARED_KEY = "gradients"

    def resume(self) -> Restored | None:
        restored = super().resume()
        if restored is not None or self.attempt.run.requeues:
            self.enter_context(loggers.saving_config_again(self.trainer))
        saved = self.own.saved.get("checkpoint_files", {})
        self.checkpoint_files = self.enter_context(CheckpointFiles(self.trainer, self.attempt, saved))
        if restored is not None:
            self.checkpoint_files.follow_dirpaths()
        return restored

    def learned(self) -> dict[str, Any]:
        return state.learned(self.trainer)

    def _saved_parts(self) -> list[Any]:
        return [self.trainer.lightning_module, *self.trainer.optimizers]

    def watch_variables(self) -> None:
        trainer = self.trainer
        roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
        self.attempt.script.watch(
            roots | by_class(trainer.callbacks) | self._loose_weights(trainer.optimizers)
        )
