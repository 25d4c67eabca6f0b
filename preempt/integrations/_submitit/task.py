"""One task of an attached job: its mode, its `checkpoint()`, and what it leaves for `job.result()`.

submitit's own entry point still runs the job. This steps in where it would set its handlers, and around
the callable. Any result file ends the job for the caller, so a job that comes back must leave none.
"""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from submitit import JobEnvironment
from submitit.core import submission, utils

from preempt._base import faults
from preempt._base.log import log
from preempt._base.notice import Cause
from preempt._base.outcome import AGAIN, FAILED, Outcome
from preempt._base.scheduler import BEING_ENDED, Job, JobState
from preempt._job.ending import listener
from preempt._job.ending.finalize import context_outside_guard, describe
from preempt._job.ending.requeue import end_from_inside
from preempt._job.state import run_dir
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job, shared_query
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._training import observers
from preempt.config import Config, signal_number
from preempt.errors import Aborted, Preempted
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit import private, supervision
from preempt.integrations._submitit.order import Order, receive_source, set_environment, waiting
from preempt.signals import _registry, _stops

_STARTED_ENV = "_PREEMPT_SUBMITIT_JOB"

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
            set_environment(order)
        self._supervisor = Channel.inherited() if supervision.is_in_place() else None
        self._config = Config()
        self._has_had_a_guard = self._has_returned = False
        self._outcome: Outcome | None = None
        self._error_in: ErrorIn | None = None

    def run(self, folder: str) -> None:
        if self._order.deferred:
            waiting.append(self.begin)
        observers.of_every_attempt.append(self)
        # submitit sets its handlers between unpickling the job and running it.
        self._set_submitits_handlers = private.replace_handler_setup(self._loaded)
        submission.process_job(folder)

    def _loaded(self, env: JobEnvironment, paths: utils.JobPaths, delayed: utils.DelayedSubmission) -> None:
        self._env, self._paths, self._delayed = env, paths, delayed
        self._is_task_0 = env.global_rank == 0 and not self._is_copy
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
        listener.stop()  # An unpickled callback has started one, in front of the handlers that we replace.
        if config.mode in ("managed", "submitit"):
            self._set_submitits_handlers(self._env, self._paths, self._delayed)
            private.keep_from_nesting(signal_number(config.signal))
        for signum in _stops.meanings(config.signal):
            if signal.getsignal(signum) is self._hold:
                signal.signal(signum, signal.SIG_DFL)
        if config.mode == "managed":
            is_a_restart = run_dir.restart_number(self._job) > 0
            self._has_had_a_guard = is_a_restart and fold(Journal(self._job).read()).has_had_a_guard
            stop_signals = {signal_number(config.signal), signal.SIGTERM}
            self._submitits: dict[int, Any] = {
                each: signal.signal(each, self._on_signal) for each in stop_signals
            }
        apply_mode(config)
        # Until a guard is made, the supervisor will do. A listener can keep a signal from waking our thread.
        listener.stop()
        for early in dict.fromkeys(self._early):
            if callable(signal.getsignal(early)):
                signal.raise_signal(early)
            elif self._is_task_0:  # Its owner is not there yet, and nothing is lost by starting again.
                self._start_again(early)

    def _start_again(self, signum: int) -> NoReturn:
        _stops.absorb_sigterm()
        notice = _stops.notice_for(signum, _stops.meanings(self._config.signal)[signum])
        context = context_outside_guard(self._job, self._config, notice, None, stalled=True)
        self._outcome = end_from_inside(self._job, self._config, context, at_once=True)
        if self._supervisor is not None:
            self._supervisor.report(self._outcome)
        raise Aborted(self._outcome.code, f"{notice.what} came before the job had begun")

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        """In `managed` mode while no guard is open. The supervisor requeues the job if none comes in time."""
        if self._has_returned or os.getpid() != self._pid:  # submitit would save a DataLoader worker's state.
            return
        _stops.defer(signum)
        handler = self._submitits[signum]
        if signum != signal_number(self._config.signal) or not self._is_task_0:
            handler(signum, frame)  # It only logs.
        elif self._has_had_a_guard:
            log.info("%s came outside a guard, and is kept for the next one", _registry.name(signum))
        elif private.would_requeue(handler, self._delayed):
            handler(signum, frame)
        elif self._supervisor is not None and self._has_own_checkpoint():
            # It has used up submitit's `max_num_timeout`. A guard that still opens tells its own options.
            self._supervisor.tell_options(Config(self._config, requeue=False))

    # The guard.

    def on_open(self) -> None:
        self._has_had_a_guard = True

    def on_stop(self) -> bool:
        return os.getpid() != self._pid or self._checkpoint()

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._outcome = outcome
        if forced and not self._comes_back(outcome.code, ask=False):
            self._report_stop(None)

    def _has_own_checkpoint(self) -> bool:
        names = ("__submitit_checkpoint__", "checkpoint")
        return not self._error_in and any(
            callable(getattr(self._delayed.function, name, 0)) for name in names
        )

    def _checkpoint(self) -> bool:
        """Replace the pickled job with what its `checkpoint()` returns. False if that declines to go on."""
        if not (self._is_task_0 and self._has_own_checkpoint()):
            return True
        try:
            successor = private.successor(self._delayed)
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
                self._has_returned = True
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
        if not (self._stops_sent() or faults.of_error(error).is_the_clusters):
            return False
        _dump(result, supervision.held_back(self._paths.result_pickle))
        sys.last_value = error  # As Python notes an uncaught one. The supervisor is told of it at exit.
        return True

    def _submitit_refuses(self, job: Job, error: BaseException) -> bool:
        """Whether its handler has ended the job for good. The tasks after 0 only fail over that."""
        journal = Journal(job)
        if not (isinstance(error, utils.UncompletedJobError) and private.is_from_handler(error)):
            return fold(journal.read_this_start()).requeue_was_declined
        # submitit takes a preemption for a timeout if the limit is short, or near.
        if "timed-out" in str(error) and self._state_since_a_stop() is JobState.PREEMPTED:
            return False
        journal.add("requeue declined")
        return True

    def _was_cut_short(self) -> bool:
        """Whether the function may have returned only because its own handler has had Slurm's signal."""
        handlers = map(_registry.registry.unclaimed_handler, self._stops_sent())
        names = [_registry.describe(each) for each in handlers if _registry.is_custom(each)]
        has_own = any(not name.startswith(("preempt.", "submitit.")) for name in names)
        may_be = has_own or self._config.mode in ("hands_off", "lightning")
        return may_be and self._config.requeue and self._state_since_a_stop() in BEING_ENDED

    def _stops_sent(self) -> dict[int, float]:
        """The warning and SIGTERM, with their times, if the supervisor has had them."""
        reader = self._supervisor and Channel.inherited()
        meanings = _stops.meanings(self._config.signal)
        sent = reader.receive() if reader else []
        return {n: at or 0 for n, at in sent if meanings.get(n) in (Cause.WARNING, Cause.TERMINATED)}

    def _state_since_a_stop(self) -> JobState | None:
        stops = self._stops_sent()
        return (
            shared_query(self._job, "after a stop", min(stops.values())).state
            if self._job and stops
            else None
        )

    def _comes_back(self, code: object, *, ask: bool) -> bool:
        outcome = self._outcome if self._outcome is not None and self._outcome.code != 0 else None
        if self._job is None:  # The local controller starts it again.
            code = outcome.code if outcome else code
            return code == AGAIN and self._config.requeue and (outcome is None or outcome.context.may_requeue)
        if outcome is not None and (outcome.comes_back or self._config.mode == "managed"):
            return outcome.comes_back
        return ask and shared_query(self._job, "as a task ends").state is JobState.REQUEUED

    def _report_stop(self, error: BaseException | None) -> None:
        outcome = self._outcome
        if self._is_copy:
            return
        if outcome is not None and outcome.unreachable and outcome.state is JobState.UNKNOWN:
            return  # Slurm may yet requeue it. The caller can ask, and we cannot.
        lines = [describe(self._job, outcome), outcome.detail] if outcome and outcome.code else [str(error)]
        _dump(("error", "\n".join(f"preempt: {line}" for line in lines if line)), self._paths.result_pickle)


def _dump(value: object, path: Path) -> None:
    """submitit's way removes the old file first, so a kill in between would leave none."""
    staged = Path(f"{path}.save_tmp")
    try:
        utils.cloudpickle_dump(value, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
