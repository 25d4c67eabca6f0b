"""Looks after what the Trainer writes outside our checkpoints: its best model, and TensorBoard's logs.

After a kill, both may be ahead of our newest checkpoint. The Trainer may have deleted the best model that our
checkpoint names, and the logs have steps that will be trained again. This puts both back.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.integrations.integration_utils import TensorBoardCallback

from preempt._base.patches import wrapped
from preempt._training.attempt import Attempt
from preempt.integrations._backups import FileBackups, link_or_copy
from preempt.integrations._log_files import LogFiles


class TrainerOutputs(contextlib.ExitStack):
    """The outputs of one training. Every rank has one of these, but only rank 0 touches files."""

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any]) -> None:
        """Collective: put the best model back. `saved` is what `capture` has returned, or is empty."""
        super().__init__()
        self._trainer = trainer
        self._attempt = attempt
        self._saved = saved
        self._logs: LogFiles | None = None
        # `push_to_hub` leaves out the names that begin with "_", but would upload a hidden folder.
        self._backups = FileBackups(attempt, saved.get("ids", ()), prefix="_")
        self.enter_context(wrapped(trainer.callback_handler, "on_train_begin", self._on_train_begin))
        self.push(self._end)
        for best_id in saved.get("ids", ()):  # There is at most one.
            self._put_best_back(Path(saved["best"]), best_id)
        if saved:
            trainer.accelerator.wait_for_everyone()

    def capture(self, *, final: bool) -> dict[str, Any]:
        """Back up the best model, and return what our checkpoint must store. The keys are stored."""
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint
        if best:
            best = os.path.realpath(best)
        if not trainer.is_world_process_zero():
            return {"best": best}
        may_be_deleted = best and trainer.args.save_total_limit and not final
        ids = self._backups.begin_save([Path(best)] if may_be_deleted else [])
        for path in ids:  # The Trainer calls no hook before it deletes a checkpoint.
            self._backups.link_now(path)
        for writer in self._tensorboard_writers():
            writer.flush()
        logs = None if self._logs is None else self._logs.snapshot()
        return {"best": best, "ids": list(ids.values()), "logs": logs, "final": final}

    def _put_best_back(self, best: Path, best_id: str) -> None:
        """Restore the best model's folder. A killed attempt may have deleted all of it, or a part."""
        backup = self._backups.find(best, best_id)
        if backup is not None and backup != best:
            link_or_copy(backup, best)
        self._backups.identify(best, best_id)

    def _on_train_begin(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the callbacks' `on_train_begin`. By now the Trainer has loaded its state."""
        state = self._trainer.state
        best = self._saved.get("best")
        # The Trainer forgets a relative path if the working folder has changed, as under `hydra.job.chdir`.
        if state.best_model_checkpoint is None and best and os.path.isdir(best):
            state.best_model_checkpoint = best
        control = original(*args, **kwargs)  # TensorBoard's callback chooses its folder in here.
        self._begin_logs(state.global_step)
        return control

    def _begin_logs(self, step: int) -> None:
        """Drop what TensorBoard has logged beyond the place from which training goes on."""
        writers = self._tensorboard_writers()
        if not writers:
            return
        if self._attempt.run.attempt > 0:
            for writer in writers:
                writer.close()  # It opens a new file when it is used again.
        # tensorboardX calls the attribute `logdir`.
        folders = [str(getattr(writer, "log_dir", None) or writer.logdir) for writer in writers]
        self._logs = LogFiles(self._attempt, folders)
        self._logs.watch(folders, {})
        self._logs.begin(step, self._saved.get("logs"), final=bool(self._saved.get("final")))

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._backups.prune()
        if error is None and self._logs is not None:
            self._logs.finish()

    def _tensorboard_writers(self) -> list[Any]:
        """Return the `SummaryWriter`s of the Trainer's callbacks. Only rank 0 has any."""
        if not self._trainer.is_world_process_zero():
            return []
        callbacks = self._trainer.callback_handler.callbacks
        writers = [callback.tb_writer for callback in callbacks if isinstance(callback, TensorBoardCallback)]
        return [writer for writer in writers if writer]
