"""The base class of both adapters for the `Trainer`: the exact one in `training`, and the one in `public`.

Each of our checkpoint folders holds the files of one of the Trainer's `checkpoint-N` folders. So the Trainer
can resume from it with its own code, and `from_pretrained` can load it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerState
from transformers.trainer_callback import ExportableState

from preempt._base.patches import nothing, replaced
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.save.redirect import redirected
from preempt._checkpoint.tracking.accelerator import shards_are_pickled
from preempt._training.attempt import TrainerSetup
from preempt.integrations._trainers import TrainerAdapter, by_class
from preempt.integrations._transformers import peft_weights, private, trackers

_STATE_FILE = "trainer_state.json"
_KNOWN_PACKAGES = ("transformers.", "peft.", "trl.")
"""The saving code of these does not read a file that it has just written."""

# These are fields of transformers' `TrainingArguments`.
_IDENTITY_FIELDS = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "lr_scheduler_type",
    "seed",
    "data_seed",
)
_CONTEXT_FIELDS = (
    "num_train_epochs",
    "max_steps",
    "warmup_steps",
    "max_grad_norm",
    "label_smoothing_factor",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)


class TransformersAdapter(TrainerAdapter):
    """Names the Trainer's objects for the guard, and writes its files. Subclasses add the safe points."""

    SHARED_KEY = "buffers"

    def callbacks_of(self, callback_class: type) -> list[Any]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, callback_class)]

    def resume(self) -> Restored | None:
        """Collective: return the newest checkpoint, and prepare the trackers and a PEFT model for it."""
        trainer = self.trainer
        self.rank_state.loads_pickles = trainer.is_deepspeed_enabled or shards_are_pickled(
            trainer.accelerator
        )
        restored = super().resume()
        if trainer.is_world_process_zero():
            trackers.follow(trainer, self.guard, self)
        peft_weights.check(trainer, restored.path if restored else None)
        if restored and peft_weights.is_in(trainer, restored.path) and private.has("report keys"):
            # The Trainer would warn that the file lacks the frozen weights.
            self.enter_context(private.replace(trainer, "report keys", nothing))
        return restored

    def describe_training(self) -> TrainerSetup:
        trainer = self.trainer
        args = trainer.args
        return TrainerSetup(
            model=trainer.model,
            identity={name: getattr(args, name, None) for name in _IDENTITY_FIELDS},
            arguments={name: getattr(args, name, None) for name in _CONTEXT_FIELDS},
            data=trainer.train_dataset,
            data_behind=lambda _loader: None,
            optimizers=lambda: [trainer.optimizer],
        )

    def watch_variables(self) -> None:
        trainer = self.trainer
        roots = {
            "model": trainer.model,
            "trainer": trainer,
            "loss": getattr(trainer, "compute_loss_func", None),
        }
        roots |= by_class(trainer.callback_handler.callbacks)
        roots |= self._weights_outside_model([trainer.optimizer])
        # Of the trainer itself, only the attributes that a subclass of the user's has added are searched.
        self.attempt.script.watch(roots, opened=[trainer])

    def _saved_parts(self) -> list[Any]:
        optimizer = self.trainer.optimizer
        candidates = [optimizer, getattr(optimizer, "optimizer", None)]  # Accelerate wraps the optimizer.
        return [self.trainer.model, *(each for each in candidates if isinstance(each, torch.optim.Optimizer))]

    def learned_state(self) -> dict[str, Any]:
        names = ("model", "optimizer", "lr_scheduler")
        return {name: getattr(self.trainer, name).state_dict() for name in names}

    def write(self, folder: Path) -> None:
        """Collective: write the model, optimizer, scheduler, scaler, random state and `TrainerState`."""
        # We call the parts of the Trainer's save one by one. Its whole save would also push to the Hub, take
        # our staging folder for the best model's, and leave out the optimizer under `save_only_model`.
        trainer = self.trainer
        with replaced(trainer.args, "save_on_each_node", False), contextlib.ExitStack() as patches:
            if self._can_write_in_background():
                patches.enter_context(redirected(folder))
            model = trainer.model
            if isinstance(model, PreTrainedModel):
                # Some models are saved under older names, which the Trainer then skips as it resumes.
                save_as_it_is = functools.partial(model.save_pretrained, save_original_format=False)
                patches.enter_context(replaced(model, "save_pretrained", save_as_it_is))
            private.save_model(trainer, str(folder))
            peft_weights.save(trainer, folder)
            optimizer_files = {"optimizer.pt": trainer.optimizer, "scheduler.pt": trainer.lr_scheduler}
            self._write_part("save optimizer", folder, fallback=optimizer_files)
            self._write_part("save scaler", folder, fallback={"scaler.pt": trainer.accelerator.scaler})
            self._write_part("save rng", folder, fallback={})
            if trainer.args.should_save:
                stateful = [*self.callbacks_of(ExportableState), trainer.control]
                state = dataclasses.replace(trainer.state, stateful_callbacks=stateful)
                state.save_to_json(str(folder / _STATE_FILE))

    def _write_part(self, key: str, folder: Path, fallback: dict[str, Any]) -> None:
        """Call one of the Trainer's private save methods. If it is missing, write `fallback` by file name."""
        if private.has(key):
            private.get(self.trainer, key)(str(folder))
            return
        for name, part in fallback.items():
            if part is not None and self.trainer.args.should_save:
                torch.save(part.state_dict(), folder / name)

    def _can_write_in_background(self) -> bool:
        """Return False if the user's code or a sharding library saves, which might read its files back."""
        trainer = self.trainer
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            return False
        methods = [
            trainer.save_model,
            *private.saving_methods(trainer),
            getattr(trainer.model, "save_pretrained", None),
        ]
        return all(method.__module__.startswith(_KNOWN_PACKAGES) for method in methods if method is not None)


def saved_max_steps(restored: Restored) -> int:
    """Return the step at which the run was to end. A resume overwrites that in the Trainer's own state."""
    return int(TrainerState.load_from_json(str(restored.path / _STATE_FILE)).max_steps)


def has_ended_early(restored: Restored) -> bool:
    """Return whether this is the final checkpoint of a run that ended before its last step."""
    return "final" in restored.info and restored.step < saved_max_steps(restored)
