"""Lightning's auto-requeue in a Slurm job, for the modes that give it the signals.

Left alone, Lightning answers SIGTERM with a collective inside the handler, which can deadlock, and then
exits 0 with nothing saved. It answers the warning with a save inside the handler, where the ranks stand at
different points, and with a plain `scontrol requeue`, which revives a cancelled job.

Here Lightning still sets its handlers, by its own rules, but they only note the signal. The ranks compare
their notes after each batch, in place of Lightning's own broadcast before each. If any has one, they write
the HPC checkpoint, requeue the job, and leave with the exception that Lightning raises over a SIGTERM.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import pickle
import queue
import signal
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from preempt._base import threads
from preempt._base.log import log
from preempt._base.outcome import AGAIN, TERMINATED
from preempt._base.scheduler import Job, JobState
from preempt._job.ending import listener
from preempt._job.ending.requeue import requeue_with
from preempt.config import Config, signal_number
from preempt.integrations._lightning import file, hpc_files, private
from preempt.integrations._lightning.hpc_files import Owner
from preempt.signals import _registry, _stops
from preempt.signals._workers import shielding

_ANSWER_S = 2.0
_owners: weakref.WeakKeyDictionary[Any, Owner] = weakref.WeakKeyDictionary()
"""By trainer: its latest fit."""


def choose_checkpoint(
    job: Job, _config: Config, choose: Callable[..., Any], connector: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The file that a call of the trainer loads. A requeued fit goes on from its own HPC checkpoint."""
    trainer = connector.trainer
    chosen = choose(connector, *args, **kwargs)
    writer, owner = Owner.of_file(chosen), None
    if trainer.state.fn == "fit" and not private.is_trial(trainer):
        owner = _owners[trainer] = Owner.of_next_fit(job.id, trainer)
        own = hpc_files.newest_of(owner, trainer)
        if own is not None and (hpc_files.is_hpc_file(chosen) or not _is_newer(chosen, own)):
            return str(own)
    if writer is None or "hpc" in args:
        return chosen
    # Another command may still be this training: its arguments may hold a port or a date.
    may_be_own = owner is not None and (writer.job, writer.fit) == (owner.job, owner.fit)
    if writer.is_in_submission_of(job.id) and not may_be_own:  # Another training's, or older than the model.
        with private.hiding_hpc_files(trainer):
            return choose(connector, *args, **kwargs)
    if trainer.is_global_zero:
        log.warning(
            "Lightning loads %s, which another command wrote in job %s. If that was another training, "
            "remove the file, or give each Trainer its own default_root_dir.",
            chosen,
            writer.job,
        )
    return chosen


def _is_newer(path: Any, than: Path) -> bool:
    return bool(path) and os.path.exists(path) and os.path.getmtime(path) > than.stat().st_mtime


def run(
    job: Job, config: Config, stock: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """One rank's part of a `fit`, `validate`, `test` or `predict`."""
    call = inspect.signature(stock).bind(trainer, *args, **kwargs)
    if "weights_only" in call.signature.parameters and _may_hold_objects(job, call.arguments):
        call.arguments["weights_only"] = False
    path = call.arguments.get("ckpt_path")
    is_local_hpc_file = hpc_files.is_hpc_file(path) and os.path.exists(str(path))
    if is_local_hpc_file:
        call.arguments.update(file.options_for_loading(trainer, stock, Path(str(path))))
    with AutoRequeue(job, config, trainer):
        try:
            return stock(*call.args, **call.kwargs)
        except pickle.UnpicklingError:
            if is_local_hpc_file:
                file.refuse_objects(Path(str(path)))
            raise


def _may_hold_objects(job: Job, arguments: dict[str, Any]) -> bool:
    """A Hydra config in `hparams` fails a load of tensors only, and a requeued job has nobody to ask."""
    path = arguments.get("ckpt_path")
    if not hpc_files.is_hpc_file(path):
        return False
    if "://" in str(path):
        return job.restarts > 0 and arguments.get("weights_only") is None
    writer = Owner.of_file(path)
    allowed = arguments.get("weights_only") is None or (writer is not None and writer.job == job.id)
    return allowed and os.path.exists(str(path)) and file.is_trusted(Path(str(path)))


class AutoRequeue(contextlib.ExitStack):
    def __init__(self, job: Job, config: Config, trainer: Any) -> None:
        super().__init__()
        self._job, self._config, self._trainer = job, config, trainer
        self._warned = self._terminated = self._stopping = False
        self._step = 0
        self._evaluation_is_even = False
        """All ranks have equally many batches, so they can meet after each."""

    def __enter__(self) -> AutoRequeue:
        trainer = self._trainer
        self.enter_context(private.redirecting_handlers(trainer, self._on_warning, self._on_sigterm))
        self.enter_context(shielding([signal_number(self._config.signal)]))
        self.enter_context(private.wrap(trainer, "run stage", self._run_stage))
        return self

    def _on_warning(self, _signum: int, _frame: FrameType | None) -> None:
        self._warned = True

    def _on_sigterm(self, _signum: int, _frame: FrameType | None) -> None:
        self._terminated = True

    # Where the ranks meet. These are the places that Lightning can resume from.

    def _run_stage(self, run_stage: Callable[[], Any]) -> Any:
        trainer, stages = self._trainer, ("validation", "test", "predict")
        hooks = type(
            "AutoRequeueHooks",
            (private.package(trainer).Callback,),
            {
                "on_train_epoch_start": staticmethod(self._on_epoch_start),
                "on_train_batch_end": staticmethod(self._on_train_batch_end),
                "on_save_checkpoint": staticmethod(self._on_save_checkpoint),
                **{f"on_{stage}_start": staticmethod(self._on_evaluation_start) for stage in stages},
                **{f"on_{stage}_batch_end": staticmethod(self._on_evaluation_batch_end) for stage in stages},
            },
        )()
        self._step = trainer.global_step
        trainer.callbacks.append(hooks)  # Last, so that ModelCheckpoint has had its turn.
        try:
            result = run_stage()
            self._meet()
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not hooks]
        return result

    def _on_epoch_start(self, trainer: Any, _module: Any) -> None:
        if trainer.num_training_batches <= trainer.accumulate_grad_batches:  # Each step is an epoch's last.
            self._meet()

    def _on_train_batch_end(self, trainer: Any, *_args: Any) -> None:
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        # A run that resumes from an epoch's last step skips the validation and the hooks that follow it.
        is_last = trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step
        if stepped and not is_last:
            self._meet()

    def _on_evaluation_start(self, trainer: Any, _module: Any) -> None:
        name = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        counts = [math.inf] if trainer.sanity_checking else getattr(trainer, f"num_{name}_batches")
        mine = float(sum(counts)) if isinstance(counts, list) else float(counts)
        differs = trainer.strategy.broadcast(mine) != mine or math.isinf(mine)
        self._evaluation_is_even = not self._on_any_rank(differs)[0]

    def _on_evaluation_batch_end(self, *_args: Any, **_kwargs: Any) -> None:
        if self._evaluation_is_even:
            self._meet()

    def _on_save_checkpoint(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        if self._stopping and trainer.state.fn == "fit" and trainer.validating:
            private.rewind_validation(checkpoint)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        """Collective."""
        if self._trainer.world_size == 1:
            return list(flags)
        strategy = self._trainer.strategy
        counts = torch.tensor(flags, dtype=torch.int32, device=strategy.root_device)
        return [bool(count) for count in strategy.reduce(counts, reduce_op="sum").tolist()]

    def _meet(self) -> None:
        """Collective: stop if any rank has had a signal."""
        warned, terminated = self._on_any_rank(self._warned, self._terminated)
        if warned or terminated:
            self._warned = False
            self._stop(warned=warned, terminated=terminated)

    # The stop.

    def _stop(self, *, warned: bool, terminated: bool) -> None:
        trainer = self._trainer
        state = trainer.strategy.broadcast(self._ask_slurm() if trainer.is_global_zero else None)
        what = _registry.name(signal_number(self._config.signal) if warned else signal.SIGTERM)
        # Lightning would have the next job in this folder resume from a cancelled one's checkpoint.
        saved = state is JobState.CANCELLED or self._save(what)
        by_a_stranger = not warned and state in (JobState.RUNNING, JobState.CANCELLED)
        comes_back = not by_a_stranger and requeue_with(self._config)
        if saved and not (comes_back or terminated):
            return  # Slurm has refused, and the time that is left may be enough.
        _stops.absorb_sigterm()
        listener.stop()
        raise private.sigterm_exit(trainer, AGAIN if comes_back else TERMINATED)

    def _ask_slurm(self) -> JobState:
        """A slow controller must not use up the time for the save."""
        answer: queue.SimpleQueue[JobState] = queue.SimpleQueue()
        threads.start("ask", lambda: answer.put(self._job.query(since=time.time()).state))
        try:
            return answer.get(timeout=_ANSWER_S)
        except queue.Empty:
            return JobState.UNKNOWN

    def _save(self, what: str) -> bool:
        """Collective. False if the save fails, which must not cost the requeue."""
        trainer = self._trainer
        if trainer not in _owners or private.is_trial(trainer):  # It has trained nothing.
            return True
        self._stopping = True
        try:
            for logger in trainer.loggers:
                logger.save()
            path = hpc_files.write(trainer, _owners[trainer])
        except Exception:
            log.exception("%s; Lightning's HPC checkpoint could not be written", what)
            return False
        finally:
            self._stopping = False
        if trainer.is_global_zero:
            log.info("%s; Lightning saved step %d to %s", what, trainer.global_step, path)
        return True
