"""The adapter for a transformers that lacks one of the private names. It uses public hooks only.

The job still stops, saves and is requeued, but it resumes by the Trainer's own rules, which are not exact.
This is also the shortest example of a `TrainerAdapter`.
"""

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
from preempt._checkpoint.manager import Restored
from preempt._data.learning_rate.schedules import refusal
from preempt._data.loops.early_end import stays_ended_early
from preempt.errors import PreemptError
from preempt.integrations._transformers import private
from preempt.integrations._transformers.adapter import TransformersAdapter, has_ended_early, saved_max_steps


def warn_of_missing_names(trainer: Any, missing: list[str]) -> None:
    """Tell the user why the resume will not be exact. Raises an error if it could not work at all."""
    installed = f"transformers {transformers.__version__}"
    tested = f"transformers {private.TESTED}"
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if is_sharded and not private.has("save optimizer"):
        raise PreemptError(
            f"{installed} lacks {', '.join(missing)}, so a sharded optimizer cannot be saved, and a stop "
            f"would lose the run. Install {tested}."
        )
    loss = (
        "the callback uses public hooks only: the job still saves and is requeued, but it resumes by the "
        "Trainer's own rules, which are not exact, and nothing is saved before an evaluation"
    )
    private_names.warn_of_missing(installed, missing, loss, tested)


class _NothingLeft(Exception):
    """Leaves `train` once it has loaded a run that is over. The Trainer would take one more step."""


class PublicTraining(TransformersAdapter, TrainerCallback):
    """Adds itself to the Trainer's callbacks, and has a safe point before each step."""

    def run(self, train_from: Callable[[Any], Any], users_checkpoint: Any) -> Any:
        """Collective: train from the run's newest checkpoint, or else from `users_checkpoint`."""
        trainer = self.trainer
        self._restored = self.resume()
        if RunContext.current().dry_run:  # Its saves would replace those of the real run.
            self.enter_context(replaced(trainer.args, "output_dir", str(self.attempt.dir / "output")))
        trainer.add_callback(self)
        self.callback(trainer.remove_callback, self)
        try:
            return train_from(str(self._restored.path) if self._restored else users_checkpoint)
        except _NothingLeft:
            metrics = trainer.state.log_history[-1] if trainer.state.log_history else {}
            return TrainOutput(trainer.state.global_step, metrics.get("train_loss", math.nan), metrics)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Restore the user's variables, now that the Trainer has loaded its files."""
        self.attempt.advance_to(state.global_step)
        self.watch_variables()
        self.attempt.script.arrive()
        if self.attempt.finished:
            raise _NothingLeft
        if self._restored:
            self._check_resume(self._restored, args, state, kwargs.get("train_dataloader"))
        if state.global_step >= state.max_steps:
            raise _NothingLeft

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.note_step()  # This is no safe point, since the Trainer has yet to log and evaluate this step.

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > self.attempt.steps:
            self.safe_point()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()

    def _check_resume(self, restored: Restored, args: Any, state: Any, loader: Any) -> None:
        """Raise if the run must not train on: it is over, or the Trainer would go on at the wrong place."""
        on_change = self.attempt.config.on_change
        if has_ended_early(restored) and stays_ended_early(restored.step, on_change):
            raise _NothingLeft
        if args.max_steps > 0 or state.max_steps == saved_max_steps(restored):
            return
        # The Trainer finds its place from the step count. That fails if an epoch has other steps now.
        steps_per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
        is_at_another_place = abs(state.epoch * steps_per_epoch - state.global_step) > 1
        if not is_at_another_place:
            return
        if state.epoch >= args.num_train_epochs:
            raise _NothingLeft
        if on_change == "refuse":
            raise refusal(
                f"an epoch had {round(state.global_step / state.epoch)} steps and now has {steps_per_epoch}",
                f"only transformers {private.TESTED} can then go on at the same place in its epochs",
            )
