"""What the Trainer writes beside our checkpoints: its best model, and TensorBoard's logs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.integrations.integration_utils import TensorBoardCallback

from preempt._base.patches import wrapped
from preempt._training.attempt import Attempt
from preempt.integrations._log_files import LogFiles
from preempt.integrations._spares import Spares, duplicate


class Outputs(contextlib.ExitStack):
    """Making one is collective. `saved` is from `capture`, or empty."""

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any]) -> None:
        super().__init__()
        self._trainer, self._attempt, self._saved = trainer, attempt, saved
        self._logs: LogFiles | None = None
        # `push_to_hub` leaves out the names that begin with "_", and uploads hidden ones.
        self._spares = Spares(attempt, saved.get("ids", ()), prefix="_")
        self.enter_context(wrapped(trainer.callback_handler, "on_train_begin", self._begin))
        self.push(self._end)
        for best_id in saved.get("ids", ()):
            self._put_best_back(Path(saved["best"]), best_id)
        if saved:
            trainer.accelerator.wait_for_everyone()

    def capture(self, *, final: bool) -> dict[str, Any]:
        trainer, best = self._trainer, self._trainer.state.best_model_checkpoint
        best = best and os.path.realpath(best)
        if not trainer.is_world_process_zero():
            return {"best": best}
        may_be_deleted = best and trainer.args.save_total_limit and not final
        ids = self._spares.begin_save([Path(best)] if may_be_deleted else [])
        for path in ids:  # No hook comes before the trainer deletes a checkpoint.
            self._spares.link_now(path)
        for board in self._boards():
            board.tb_writer.flush()
        logs = self._logs and self._logs.snapshot()
        return {"best": best, "ids": list(ids.values()), "logs": logs, "final": final}

    def _put_best_back(self, best: Path, best_id: str) -> None:
        """A killed attempt may have deleted it, or have been in the middle of that."""
        spare = self._spares.find(best, best_id)
        if spare is not None and spare != best:
            duplicate(spare, best)
        self._spares.identify(best, best_id)

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state, best = self._trainer.state, self._saved.get("best")
        # The trainer forgets a relative path if the working folder has changed, as under `hydra.job.chdir`.
        if state.best_model_checkpoint is None and best and os.path.isdir(best):
            state.best_model_checkpoint = best
        control = begin(*args, **kwargs)  # Only now are the folders known.
        if writers := [board.tb_writer for board in self._boards()]:
            if self._attempt.run.attempt > 0:
                for writer in writers:
                    writer.close()  # It opens a new file when it is used again.
            # tensorboardX calls it `logdir`.
            folders = [str(getattr(writer, "log_dir", None) or writer.logdir) for writer in writers]
            self._logs = LogFiles(self._attempt, folders)
            self._logs.watch(folders, {})
            self._logs.begin(state.global_step, self._saved.get("logs"), final=bool(self._saved.get("final")))
        return control

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._spares.prune()
        if error is None and self._logs is not None:
            self._logs.finish()

    def _boards(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks if self._trainer.is_world_process_zero() else ()
        return [each for each in callbacks if isinstance(each, TensorBoardCallback) and each.tb_writer]
