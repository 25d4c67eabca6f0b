"""One task of an attached job: its mode, its `checkpoint()`, and what it leaves for `job.result()`.

submitit's own entry point still runs the job. This steps in where it would set its handlers, and around
the callable. Any result file ends the job for the caller, so a job that comes back must leave none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from submitit import JobEnvironment
from submitit.core import submission, utils

from preempt._lifecycle import cover, observers, passing_faults
from preempt._lifecycle.finalize import describe, finalize, query_and_decide
from preempt._log import log
from preempt._outcome import AGAIN, FAILED, ExitContext, Outcome
from preempt._run import run_dir
from preempt._run.channel import Channel
from preempt._run.files import read_json, write_json
from preempt._run.job import current_job
from preempt._scheduler import Job, JobState
from preempt.config import Config, signal_number
from preempt.errors import Aborted, Preempted
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit import private, public, supervision
from preempt.integrations._submitit.order import Order, receive_source, set_environment, waiting
from preempt.integrations._submitit.outside_guard import OutsideGuard
from preempt.notice import Cause
from preempt.signals import _registry, _stops

_STARTED_ENV = "_PREEMPT_SUBMITIT_JOB"
_BEING_ENDED = (JobState.PREEMPTED, JobState.TIME_LIMIT, JobState.REQUEUED)

ErrorIn = Callable[[Any], BaseException | None]


class Task(observers.Observer):
    def __init__(self, order: Order, early: list[int], hold: object) -> None:
        """`hold` is the handler that has put the signals so far in `early`."""
        self._order, self._early, self._hold = order, early, hold
        self._pid = os.getpid()
        self._job = current_job()
        # Lightning's `ddp` launcher starts its other ranks by running this task's command again.
        self._is_copy = os.environ.get(_STARTED_ENV) == (job_id := JobEnvironment().job_id)
        if not self._is_copy:
            os.environ[_STARTED_ENV] = job_id
        if not (self._is_copy or supervision.is_in_place()):
            set_environment(order, on_slurm=False)
        self._supervisor = Channel.inherited() if supervision.is_in_place() else None
        self._config = Config()
        self._outside: OutsideGuard | None = None
        self._outcome: Outcome | None = None
        self._idle = 0
        """Requeues in a row that came outside a guard, with no step saved in between."""
        self._error_in: ErrorIn | None = None

    def run(self, folder: str) -> None:
        if missing := private.missing():  # submitit was upgraded while the job waited.
            public.warn("submitit", missing, f"submitit {private.TESTED}")
            for signum in self._early:
                _stops.defer(signum)
        else:
            waiting.extend([self.begin] if self._order.deferred else [])
            observers.of_every_attempt.append(self)
            # submitit sets its handlers between unpickling the job and running it.
            self._set_submitits_handlers = private.replace_handler_setup(self._loaded)
        submission.process_job(folder)

    def _loaded(self, env: JobEnvironment, paths: utils.JobPaths, delayed: utils.DelayedSubmission) -> None:
        self._env, self._paths, self._delayed = env, paths, delayed
        self._is_task_0 = env.global_rank == 0 and not self._is_copy
        self._note_file = paths.submitted_pickle.with_name(f"{env.job_id}_preempt.json")
        receive_source(delayed)
        call = delayed.result
        vars(delayed)["result"] = lambda: self._call(call)
        if self._is_copy:
            return
        # An earlier attempt may have failed over its own requeue, or been killed in the middle of a save.
        paths.result_pickle.unlink(missing_ok=True)
        supervision.held_back(paths.result_pickle).unlink(missing_ok=True)
        for path in (
            (paths.result_pickle, paths.submitted_pickle) if self._is_task_0 else (paths.result_pickle,)
        ):
            Path(f"{path}.save_tmp").unlink(missing_ok=True)

    def begin(self, config: Config, error_in: ErrorIn | None = None) -> None:
        """Apply the mode. The user's code is about to run.

        A launcher gives `error_in`: its callable returns errors, and its `checkpoint()` saves nothing.
        """
        self._config, self._error_in = config, error_in
        cover.stop()  # An unpickled callback has started one, in front of the handlers that we replace.
        if config.mode in ("managed", "submitit"):
            self._set_submitits_handlers(self._env, self._paths, self._delayed)
            private.keep_from_nesting(signal_number(config.signal))
        for signum in _stops.meanings(config.signal):
            if signal.getsignal(signum) is self._hold:
                signal.signal(signum, signal.SIG_DFL)
        note = read_json(self._note_file) if run_dir.restart_number(self._job) else None
        self._idle = note["idle"] if note else 0
        if config.mode == "managed":
            self._outside = OutsideGuard(
                config,
                self._delayed,
                is_task_0=self._is_task_0,
                guarded=note is not None,
                supervised=self._supervisor is not None,
                requeue_and_exit=self._requeue_and_exit,
            )
        apply_mode(config)
        # Until a guard is made, the supervisor will do. A cover's thread can keep a signal from waking ours.
        cover.stop()
        for early in dict.fromkeys(self._early):
            if callable(signal.getsignal(early)):
                signal.raise_signal(early)
            elif self._is_task_0:  # Its owner is not there yet, and nothing is lost by starting again.
                self._requeue_and_exit(early)

    # The guard.

    def on_open(self) -> None:
        if self._outside is not None and os.getpid() == self._pid:
            if not self._outside.guarded:
                self._write_note()
            self._outside.guard_opened()

    def on_stop(self) -> bool:
        return os.getpid() != self._pid or self._checkpoint()

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._outcome = outcome
        if outcome.progress.progressed and self._idle:
            self._idle = 0
            self._write_note()
        if forced and not self._comes_back(outcome.code, ask=False):
            self._report_stop(None)

    def _requeue_and_exit(self, signum: int) -> NoReturn:
        """Stop over a signal that found no guard."""
        config, job = self._config, self._job
        self._stop_watching_signals()
        _stops.absorb_sigterm()
        self._idle += 1
        self._write_note()
        notice = _stops.notice_for(signum, _stops.meanings(config.signal)[signum])
        notice = dataclasses.replace(notice, requeue=config.mode != "managed" or self._checkpoint())
        context = ExitContext(
            notice, None, config.requeue, config.max_requeues, run_dir.restart_number(job), self._idle
        )
        self._outcome = finalize(job, None, lambda: query_and_decide(job, context))
        cover.stop()
        if self._supervisor is not None:
            self._supervisor.report(self._outcome)
        raise Aborted(self._outcome.code, f"{notice.what} came outside a guard")

    def _write_note(self) -> None:
        """Tell later attempts that this job has a guard."""
        try:
            if self._is_task_0:
                write_json(self._note_file, {"idle": self._idle})
        except OSError as error:
            log.warning("%s cannot be written: %s", self._note_file, error.strerror)

    def _checkpoint(self) -> bool:
        """Replace the pickled job with what its `checkpoint()` returns. False if that declines to go on."""
        delayed = self._delayed
        names = ("__submitit_checkpoint__", "checkpoint")
        if not (
            self._is_task_0
            and not self._error_in
            and any(callable(getattr(delayed.function, n, 0)) for n in names)
        ):
            return True
        try:
            successor = private.successor(delayed)
            if successor is None:
                log.info("checkpoint() returned None, so the job is not requeued")
                return False
            _dump(successor, self._paths.submitted_pickle)
        except Exception:
            log.exception("checkpoint() failed, so the job will start again from its earlier pickle")
        return True

    # The end.

    def _call(self, call: Callable[[], Any]) -> Any:
        try:
            try:
                if not self._order.deferred:
                    self.begin(self._config)
                value = call()
            finally:
                self._stop_watching_signals()
        except BaseException as error:
            if os.getpid() == self._pid:
                self._on_error(error)
            raise
        failure = self._error_in(value) if self._error_in else None
        failed = failure is not None
        if self._is_copy:  # The result is the task's own to write.
            raise SystemExit(FAILED if failed else 0)
        # Outside `managed`, a handler may have requeued the job and then let the function return.
        if self._comes_back(None, ask=failed or (self._is_task_0 and self._config.mode != "managed")):
            raise SystemExit(AGAIN)
        if failure is not None:
            if not self._hold_back(failure, ("success", value)):
                _dump(("success", value), self._paths.result_pickle)
            raise SystemExit(FAILED)
        if self._was_cut_short():
            raise SystemExit(AGAIN)
        if self._supervisor is not None:
            self._supervisor.tell_complete()
        return value

    def _on_error(self, error: BaseException) -> None:
        """Any result ends the job for the caller, and submitit writes one for each `Exception`."""
        stopped = isinstance(error, Preempted | Aborted)
        code = error.code if isinstance(error, SystemExit) else None
        comes_back = self._comes_back(code, ask=stopped or isinstance(error, Exception))
        if stopped and not comes_back:
            self._report_stop(error)
        elif (comes_back or self._is_copy) and not isinstance(error, SystemExit):
            traceback.print_exception(error)
            raise SystemExit(AGAIN if comes_back else FAILED)
        elif isinstance(error, Exception) and self._hold_back(error, ("error", traceback.format_exc())):
            traceback.print_exception(error)
            raise SystemExit(FAILED)

    def _hold_back(self, error: BaseException, result: object) -> bool:
        """Leave a failure to the supervisor, if that may requeue the job over it."""
        if self._supervisor is None or self._job is None:
            return False
        if self._submitit_refuses(self._job, error):
            self._supervisor.tell_options(Config(self._config, requeue=False))
            return False
        if not (self._stops_sent() or passing_faults.behind(error)):
            return False
        _dump(result, supervision.held_back(self._paths.result_pickle))
        sys.last_value = error  # As Python notes an uncaught one. The supervisor is told of it at exit.
        return True

    def _submitit_refuses(self, job: Job, error: BaseException) -> bool:
        """Whether its handler has ended the job for good. The tasks after 0 only fail over that."""
        marker = run_dir.requeue_marker(job, "refused")
        if not (isinstance(error, utils.UncompletedJobError) and private.is_from_handler(error)):
            return os.path.exists(marker)
        # submitit takes a preemption for a timeout if the limit is short, or near.
        if "timed-out" in str(error) and self._state_since_a_stop() is JobState.PREEMPTED:
            return False
        with contextlib.suppress(OSError):
            marker.touch()
        return True

    def _was_cut_short(self) -> bool:
        """Whether the function may have returned only because its own handler has had Slurm's signal."""
        handlers = map(_registry.registry.unclaimed_handler, self._stops_sent())
        names = [_registry.describe(each) for each in handlers if _registry.is_custom(each)]
        has_own = any(not name.startswith(("preempt.", "submitit.")) for name in names)
        may_be = has_own or self._config.mode in ("hands_off", "lightning")
        return may_be and self._config.requeue and self._state_since_a_stop() in _BEING_ENDED

    def _stops_sent(self) -> dict[int, float]:
        """The warning and SIGTERM, with their times, if the supervisor has had them."""
        reader = self._supervisor and Channel.inherited()
        meanings = _stops.meanings(self._config.signal)
        sent = reader.receive() if reader else []
        return {n: at or 0 for n, at in sent if meanings.get(n) in (Cause.WARNING, Cause.TERMINATED)}

    def _state_since_a_stop(self) -> JobState | None:
        stops = self._stops_sent()
        return self._job.query(min(stops.values())).state if self._job and stops else None

    def _comes_back(self, code: object, *, ask: bool) -> bool:
        outcome = self._outcome if self._outcome is not None and self._outcome.code != 0 else None
        if self._job is None:  # The local controller starts it again.
            code = outcome.code if outcome else code
            return code == AGAIN and self._config.requeue and (outcome is None or outcome.context.may_requeue)
        if outcome is not None and (outcome.comes_back or self._config.mode == "managed"):
            return outcome.comes_back
        return ask and self._job.query().state is JobState.REQUEUED

    def _report_stop(self, error: BaseException | None) -> None:
        outcome = self._outcome
        if self._is_copy:
            return
        if outcome is not None and outcome.unreachable and outcome.state is JobState.UNKNOWN:
            return  # Slurm may yet requeue it. The caller can ask, and we cannot.
        lines = [describe(self._job, outcome), outcome.detail] if outcome and outcome.code else [str(error)]
        _dump(("error", "\n".join(f"preempt: {line}" for line in lines if line)), self._paths.result_pickle)

    def _stop_watching_signals(self) -> None:
        if self._outside is not None:
            self._outside.close()


def _dump(value: object, path: Path) -> None:
    """submitit's way removes the old file first, so a kill in between would leave none."""
    staged = Path(f"{path}.save_tmp")
    try:
        utils.cloudpickle_dump(value, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
