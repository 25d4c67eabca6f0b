"""The files of a `checkpoint-N` folder, inside each of our checkpoint folders."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer_callback import ExportableState

from preempt._base.patches import nothing, replaced
from preempt._checkpoint.accelerator import shards_are_pickled
from preempt._checkpoint.manager import Restored
from preempt.integrations._trainers import TrainerAdapter, by_class
from preempt.integrations._transformers import adapters, private, trackers, writers


class NativeFiles(TrainerAdapter):
    """What both adapters save."""

    SHARED_KEY = "buffers"

    def callbacks(self, kind: type) -> list[Any]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, kind)]

    def learned(self) -> dict[str, Any]:
        return {
            name: getattr(self.trainer, name).state_dict() for name in ("model", "optimizer", "lr_scheduler")
        }

    def _saved_parts(self) -> list[Any]:
        optimizer = self.trainer.optimizer
        optimizers = [optimizer, getattr(optimizer, "optimizer", None)]  # Accelerate wraps it.
        return [self.trainer.model, *(each for each in optimizers if isinstance(each, torch.optim.Optimizer))]

    def watch_variables(self) -> None:
        trainer = self.trainer
        roots = {
            "model": trainer.model,
            "trainer": trainer,
            "loss": getattr(trainer, "compute_loss_func", None),
        }
        roots |= by_class(trainer.callback_handler.callbacks) | self._loose_weights([trainer.optimizer])
        self.attempt.script.watch(roots, opened=[trainer])

    def resume(self) -> Restored | None:
        trainer = self.trainer
        self.own.loads_pickles = trainer.is_deepspeed_enabled or shards_are_pickled(trainer.accelerator)
        restored = super().resume()
        if self.trainer.is_world_process_zero():
            trackers.follow(self.trainer, self.guard, self)
        adapters.check(self.trainer, restored.path if restored else None)
        if restored and adapters.has_saved(self.trainer, restored.path) and private.has("report keys"):
            self.enter_context(private.replace(self.trainer, "report keys", nothing))  # The frozen ones.
        return restored

    def _saves_plainly(self) -> bool:
        """Whether no code of a user's or of a sharding library saves, which might read its files again."""
        trainer, stock = self.trainer, ("transformers.", "peft.", "trl.")
        methods = [
            trainer.save_model,
            *private.saving_methods(trainer),
            getattr(trainer.model, "save_pretrained", None),
        ]
        is_stock = all(each.__module__.startswith(stock) for each in methods if each is not None)
        return is_stock and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)

    def write(self, folder: Path) -> None:
        # The trainer's own save would also push to the Hub, take the staging folder for the best model's,
        # and leave out the optimizer under `save_only_model`.
        trainer = self.trainer
        with replaced(trainer.args, "save_on_each_node", False), contextlib.ExitStack() as undo:
            if self._saves_plainly():
                undo.enter_context(writers.redirected(folder))
            if isinstance(model := trainer.model, PreTrainedModel):
                # Some models are saved under older names, which the trainer then skips as it resumes.
                as_it_is = functools.partial(model.save_pretrained, save_original_format=False)
                undo.enter_context(replaced(model, "save_pretrained", as_it_is))
            private.save_model(trainer, str(folder))
            adapters.save(trainer, folder)
            plain_files = {
                "save optimizer": {"optimizer.pt": trainer.optimizer, "scheduler.pt": trainer.lr_scheduler},
                "save scaler": {"scaler.pt": trainer.accelerator.scaler},
                "save rng": {},
            }
            for key, files in plain_files.items():
                if private.has(key):
                    private.get(trainer, key)(str(folder))
                    continue
                for name, part in files.items():
                    if part is not None and trainer.args.should_save:
                        torch.save(part.state_dict(), folder / name)
            if trainer.args.should_save:
                stateful = [*self.callbacks(ExportableState), trainer.control]
                state = dataclasses.replace(trainer.state, stateful_callbacks=stateful)
                state.save_to_json(str(folder / "trainer_state.json"))
