"""Makes Lightning's own auto-requeue safe in a Slurm job, for the modes that give Lightning the signals.

Left alone, Lightning answers SIGTERM with a collective inside the handler, which can deadlock, and then exits
0 with nothing saved. It answers the warning with a save inside the handler, where the ranks stand at
different points, and with a plain `scontrol requeue`, which revives a cancelled job.

Here Lightning still sets its handlers, by its own rules, but they only set a flag. The ranks compare their
flags after each batch, in place of Lightning's own broadcast before each. If any rank has had a signal, they
write the HPC checkpoint, requeue the job, and leave with the exception that Lightning raises over a SIGTERM.

No guard is involved. `_modes` sends a trainer's calls to `choose_checkpoint` and `run`.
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
from preempt.integrations._lightning import ckpt_file, hpc_files, private
from preempt.integrations._lightning.hpc_files import HpcOwner
from preempt.signals import _registry, _stops
from preempt.signals._workers import shielding

_SLURM_TIMEOUT_S = 2.0
_latest_fits: weakref.WeakKeyDictionary[Any, HpcOwner] = weakref.WeakKeyDictionary()
"""Each trainer's latest fit. It owns the HPC checkpoints that the trainer writes."""


def choose_checkpoint(
    job: Job, _config: Config, original: Callable[..., Any], connector: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Return the file that a trainer's call loads. A requeued fit goes on from its own HPC checkpoint."""
    trainer = connector.trainer
    chosen = original(connector, *args, **kwargs)
    writer = HpcOwner.of_file(chosen)
    this_fit = None
    if trainer.state.fn == "fit" and not private.is_trial(trainer):
        this_fit = HpcOwner.of_next_fit(job.id, trainer)
        _latest_fits[trainer] = this_fit
        own_file = hpc_files.newest_of(this_fit, trainer)
        if own_file is not None and not _is_users_newer_file(chosen, than=own_file):
            return str(own_file)

    user_has_asked_for_it = "hpc" in args  # That is `ckpt_path="hpc"`.
    if writer is None or user_has_asked_for_it:
        return chosen
    # Another command may still be this training, since its arguments may hold a port or a date.
    may_be_own = this_fit is not None and (writer.job, writer.fit) == (this_fit.job, this_fit.fit)
    if writer.is_in_submission_of(job.id) and not may_be_own:
        # The file is another training's. Or this call is a `test`, and the file is older than the model.
        with private.hiding_hpc_files(trainer):
            return original(connector, *args, **kwargs)
    if trainer.is_global_zero:
        log.warning(
            "Lightning loads %s, which another command wrote in job %s. If that was another training, "
            "remove the file, or give each Trainer its own default_root_dir.",
            chosen,
            writer.job,
        )
    return chosen


def _is_users_newer_file(path: Any, than: Path) -> bool:
    """Return whether `path` is a `ckpt_path` of the user's that was written after the file `than`."""
    if hpc_files.is_hpc_file(path) or not path:
        return False
    return os.path.exists(path) and os.path.getmtime(path) > than.stat().st_mtime


def run(
    job: Job, config: Config, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run one rank's part of a `fit`, `validate`, `test` or `predict`, inside an `AutoRequeue`."""
    call = inspect.signature(original).bind(trainer, *args, **kwargs)
    if "weights_only" in call.signature.parameters and _may_load_objects(job, call.arguments):
        call.arguments["weights_only"] = False
    path = call.arguments.get("ckpt_path")
    is_local_hpc_file = hpc_files.is_hpc_file(path) and os.path.exists(str(path))
    if is_local_hpc_file:
        call.arguments.update(ckpt_file.options_for_loading(trainer, original, Path(str(path))))
    with AutoRequeue(job, config, trainer):
        try:
            return original(*call.args, **call.kwargs)
        except pickle.UnpicklingError:
            if is_local_hpc_file:
                ckpt_file.require_trust(Path(str(path)))
            raise


def _may_load_objects(job: Job, arguments: dict[str, Any]) -> bool:
    """Return whether this call loads an HPC checkpoint for which we may set `weights_only=False`.

    A Hydra config in `hparams` makes a load of tensors only fail, and a requeued job has nobody to ask.
    """
    path = arguments.get("ckpt_path")
    if not hpc_files.is_hpc_file(path):
        return False
    user_has_chosen = arguments.get("weights_only") is not None
    if "://" in str(path):  # An object store does not tell who can write to the file.
        return job.restarts > 0 and not user_has_chosen
    writer = HpcOwner.of_file(path)
    is_from_this_job = writer is not None and writer.job == job.id
    if user_has_chosen and not is_from_this_job:
        return False
    return os.path.exists(str(path)) and ckpt_file.is_trusted(Path(str(path)))


class AutoRequeue(contextlib.ExitStack):
    """Stops, saves and requeues one call of a trainer when a signal comes. Every rank enters one."""

    def __init__(self, job: Job, config: Config, trainer: Any) -> None:
        super().__init__()
        self._job = job
        self._config = config
        self._trainer = trainer
        self._got_warning = False
        self._got_sigterm = False
        self._is_saving = False
        self._step = 0
        self._evaluation_is_even = False
        """Whether all ranks have equally many batches to evaluate, so that they can meet after each."""

    def __enter__(self) -> AutoRequeue:
        trainer = self._trainer
        self.enter_context(private.redirecting_handlers(trainer, self._on_warning, self._on_sigterm))
        self.enter_context(shielding([signal_number(self._config.signal)]))
        self.enter_context(private.wrap(trainer, "run stage", self._run_stage))
        return self

    def _on_warning(self, _signum: int, _frame: FrameType | None) -> None:
        self._got_warning = True

    def _on_sigterm(self, _signum: int, _frame: FrameType | None) -> None:
        self._got_sigterm = True

    # The ranks compare their flags only at the places that Lightning can resume from.

    def _run_stage(self, original: Callable[[], Any]) -> Any:
        """Run the loops with our hooks among the callbacks, and look for a signal once more at the end."""
        trainer = self._trainer
        hooks = self._make_hooks()
        self._step = trainer.global_step
        trainer.callbacks.append(hooks)  # They come last, so that ModelCheckpoint has had its turn.
        try:
            result = original()
            self._stop_if_signalled()
        finally:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not hooks]
        return result

    def _make_hooks(self) -> Any:
        """Return a callback that calls our methods. Its base class depends on the trainer's package."""
        methods: dict[str, Callable[..., None]] = {
            "on_train_epoch_start": self._on_epoch_start,
            "on_train_batch_end": self._on_train_batch_end,
            "on_save_checkpoint": self._on_save_checkpoint,
        }
        for stage in ("validation", "test", "predict"):
            methods[f"on_{stage}_start"] = self._on_evaluation_start
            methods[f"on_{stage}_batch_end"] = self._on_evaluation_batch_end
        members = {name: staticmethod(method) for name, method in methods.items()}
        return type("AutoRequeueHooks", (private.package(self._trainer).Callback,), members)()

    def _on_epoch_start(self, trainer: Any, _module: Any) -> None:
        # If every step is the last of its epoch, the hook below never lets the ranks meet.
        if trainer.num_training_batches <= trainer.accumulate_grad_batches:
            self._stop_if_signalled()

    def _on_train_batch_end(self, trainer: Any, *_args: Any) -> None:
        has_stepped = trainer.global_step != self._step
        self._step = trainer.global_step
        # A run that resumes from an epoch's last step skips the validation and the hooks that follow it.
        is_last = trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step
        if has_stepped and not is_last:
            self._stop_if_signalled()

    def _on_evaluation_start(self, trainer: Any, _module: Any) -> None:
        """Collective: find out whether the ranks can meet after each batch of this evaluation."""
        batches = _evaluation_batches(trainer)
        is_uneven = trainer.strategy.broadcast(batches) != batches or math.isinf(batches)
        (is_uneven_anywhere,) = self._on_any_rank(is_uneven)
        self._evaluation_is_even = not is_uneven_anywhere

    def _on_evaluation_batch_end(self, *_args: Any, **_kwargs: Any) -> None:
        if self._evaluation_is_even:
            self._stop_if_signalled()

    def _on_save_checkpoint(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_saving and trainer.state.fn == "fit" and trainer.validating:
            private.rewind_validation(checkpoint)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        """Collective: return for each flag whether it is set on any rank."""
        if self._trainer.world_size == 1:
            return list(flags)
        strategy = self._trainer.strategy
        counts = torch.tensor(flags, dtype=torch.int32, device=strategy.root_device)
        return [bool(count) for count in strategy.reduce(counts, reduce_op="sum").tolist()]

    def _stop_if_signalled(self) -> None:
        """Collective: stop if any rank has had a signal."""
        warned, terminated = self._on_any_rank(self._got_warning, self._got_sigterm)
        if warned or terminated:
            self._got_warning = False
            self._stop(warned=warned, terminated=terminated)

    # The stop.

    def _stop(self, *, warned: bool, terminated: bool) -> None:
        """Collective: save, requeue and raise. This returns only if training should go on."""
        trainer = self._trainer
        state = trainer.strategy.broadcast(self._ask_slurm() if trainer.is_global_zero else None)
        signal_name = _registry.name(signal_number(self._config.signal) if warned else signal.SIGTERM)
        save_has_failed = False
        # A cancelled job saves nothing, since Lightning would have the next job in this folder resume from
        # it.
        if state is not JobState.CANCELLED:
            save_has_failed = not self._save(signal_name)
        # A SIGTERM that finds the job running or cancelled is from a person, and not from a preemption.
        is_meant_to_end = not warned and state in (JobState.RUNNING, JobState.CANCELLED)
        comes_back = not is_meant_to_end and requeue_with(self._config)
        must_exit = comes_back or terminated or save_has_failed
        if not must_exit:
            return  # Slurm has refused the requeue, and the time that is left may be enough to finish.
        _stops.absorb_sigterm()
        listener.stop()
        raise private.sigterm_exit(trainer, AGAIN if comes_back else TERMINATED)

    def _ask_slurm(self) -> JobState:
        """Return the job's state. We wait only briefly, so that a slow controller leaves time to save."""
        answer: queue.SimpleQueue[JobState] = queue.SimpleQueue()
        threads.start("ask", lambda: answer.put(self._job.query(since=time.time()).state))
        try:
            return answer.get(timeout=_SLURM_TIMEOUT_S)
        except queue.Empty:
            return JobState.UNKNOWN

    def _save(self, signal_name: str) -> bool:
        """Collective: write the HPC checkpoint. A failure returns False, so the job is still requeued."""
        trainer = self._trainer
        if trainer not in _latest_fits or private.is_trial(trainer):  # It has trained nothing.
            return True
        self._is_saving = True
        try:
            for logger in trainer.loggers:
                logger.save()
            path = hpc_files.write(trainer, _latest_fits[trainer])
        except Exception:
            log.exception("%s; Lightning's HPC checkpoint could not be written", signal_name)
            return False
        finally:
            self._is_saving = False
        if trainer.is_global_zero:
            log.info("%s; Lightning saved step %d to %s", signal_name, trainer.global_step, path)
        return True


def _evaluation_batches(trainer: Any) -> float:
    """Return how many batches this rank is about to evaluate. Infinity keeps the ranks from meeting."""
    if trainer.sanity_checking:
        return math.inf
    if trainer.testing:
        counts = trainer.num_test_batches
    elif trainer.predicting:
        counts = trainer.num_predict_batches
    else:
        counts = trainer.num_val_batches
    return float(sum(counts) if isinstance(counts, list) else counts)
