"""A training on the public hooks alone. It stops, saves and requeues, and resumes by the Trainer's rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import transformers
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from preempt._base import private_names
from preempt._base.launch_context import RunContext
from preempt._base.patches import replaced
from preempt._data.early_end import stays_ended_early
from preempt._data.schedules import refusal
from preempt.errors import PreemptError
from preempt.integrations._transformers import private, saved_state
from preempt.integrations._transformers.files import NativeFiles


def warn(trainer: Any, missing: list[str]) -> None:
    package, tested = f"transformers {transformers.__version__}", f"transformers {private.TESTED}"
    if (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled) and not private.has("save optimizer"):
        raise PreemptError(
            f"{package} lacks {', '.join(missing)}, so a sharded optimizer cannot be saved, and a stop would "
            f"lose the run. Install {tested}."
        )
    loss = (
        "the callback uses public hooks only: the job still saves and is requeued, but it resumes by the "
        "Trainer's own rules, which are not exact, and nothing is saved before an evaluation"
    )
    private_names.warn_of_missing(package, missing, loss, tested)


class _NothingLeft(Exception):
    """Leaves `train` once it has loaded a finished run. The trainer would take one step more."""


class PublicTraining(NativeFiles, TrainerCallback):
    def run(self, train: Callable[[Any], Any], asked_for: Any) -> Any:
        """Collective: train, from the run's newest checkpoint if it has one."""
        trainer, restored = self.trainer, self.resume()
        self._restored = restored
        if RunContext.current().dry_run:
            self.enter_context(replaced(trainer.args, "output_dir", str(self.attempt.dir / "output")))
        trainer.add_callback(self)
        self.callback(trainer.remove_callback, self)
        try:
            return train(str(restored.path) if restored else asked_for)
        except _NothingLeft:
            metrics = trainer.state.log_history[-1] if trainer.state.log_history else {}
            return TrainOutput(trainer.state.global_step, metrics.get("train_loss", math.nan), metrics)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.attempt.advance_to(state.global_step)
        self.watch_variables()
        self.attempt.script.arrive()
        restored, on_change = self._restored, self.attempt.config.on_change
        if self.attempt.finished:
            raise _NothingLeft
        if restored and saved_state.has_ended_early(restored) and stays_ended_early(restored.step, on_change):
            raise _NothingLeft
        if restored and args.max_steps <= 0 and state.max_steps != saved_state.max_steps(restored):
            per_epoch = math.ceil(len(kwargs["train_dataloader"]) / args.gradient_accumulation_steps)
            is_elsewhere = abs(state.epoch * per_epoch - state.global_step) > 1
            if is_elsewhere and state.epoch >= args.num_train_epochs:
                raise _NothingLeft
            if is_elsewhere and on_change == "refuse":
                raise refusal(
                    f"an epoch had {round(state.global_step / state.epoch)} steps and now has {per_epoch}",
                    f"only transformers {private.TESTED} can then go on at the same place in its epochs",
                )
        if state.global_step >= state.max_steps:
            raise _NothingLeft

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.note_step()  # No safe point yet: the trainer has yet to log and evaluate this step.

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > self.attempt.steps:
            self.safe_point()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()
