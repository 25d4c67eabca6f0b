"""Runs one task of an attached job: its mode, its `checkpoint()`, and what it leaves for `job.result()`.

submitit's own entry point still unpickles the job and calls it. We step in at two places. Where submitit
would set its signal handlers, `Task.begin` applies the mode. And `Task._call` goes around the job's callable.

One rule explains most of `_call`. For the caller of `job.result()`, any result file ends the job. So a job
that will come back must leave none, and a job that has stopped for good must leave one. submitit writes a
result when the callable returns or raises an `Exception`. We raise `SystemExit` wherever it must not.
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
from preempt._job.state import identity
from preempt._job.state.channel import Channel
from preempt._job.state.job import current_job, shared_query
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt._training import observers
from preempt.config import Config, signal_number
from preempt.errors import Aborted, Preempted
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit import private, supervision
from preempt.integrations._submitit.job_spec import JobSpec, deferred_tasks, receive_source, set_environment
from preempt.signals import _registry, _stops

_STARTED_ENV = "_PREEMPT_SUBMITIT_JOB"
"""A task sets this to its job's id, so that a child with the same command knows that it is a copy."""

ErrorIn = Callable[[Any], BaseException | None]
"""Finds the error in what a callable has returned. Hydra's launcher returns its errors."""


class Task(observers.Observer):
    """The one task of this process. It observes every guard that the job's callable opens."""

    def __init__(self, spec: JobSpec, early_signals: list[int], early_handler: object) -> None:
        """`early_handler` is in place, and adds the signals that come before `begin` to `early_signals`."""
        self._spec = spec
        self._early_signals = early_signals
        self._early_handler = early_handler
        self._pid = os.getpid()
        """Forked workers inherit this object, and must not act for the task."""
        self._job = current_job()
        job_id = JobEnvironment().job_id
        self._is_copy = os.environ.get(_STARTED_ENV) == job_id
        """Whether Lightning's `ddp` has started this rank with the task's command. It writes no result."""
        if not self._is_copy:
            os.environ[_STARTED_ENV] = job_id
        self._supervisor = None
        if supervision.is_in_place():  # The supervisor has set up the environment.
            self._supervisor = Channel.inherited()
        elif not self._is_copy:
            set_environment(spec)
        self._config = Config()
        self._has_had_a_guard = False
        self._has_returned = False
        self._outcome: Outcome | None = None
        """How the latest guard has ended."""
        self._error_in: ErrorIn | None = None

    # The start.

    def run(self, folder: str) -> None:
        """Have submitit run the job that is pickled in `folder`."""
        if self._spec.deferred:
            deferred_tasks.append(self.begin)
        observers.of_every_attempt.append(self)
        self._set_submitit_handlers = private.replace_handler_setup(self._on_unpickled)
        submission.process_job(folder)

    def _on_unpickled(
        self, env: JobEnvironment, paths: utils.JobPaths, delayed: utils.DelayedSubmission
    ) -> None:
        """submitit calls this between unpickling the job and running it, in place of setting its handlers."""
        self._env = env
        self._paths = paths
        self._delayed = delayed
        self._is_task_0 = env.global_rank == 0 and not self._is_copy
        receive_source(delayed)
        call = delayed.result
        vars(delayed)["result"] = lambda: self._call(call)
        if self._is_copy:
            return
        # An earlier start may have failed over its own requeue, or been killed in the middle of a save.
        paths.result_pickle.unlink(missing_ok=True)
        supervision.held_back(paths.result_pickle).unlink(missing_ok=True)
        _staging_path(paths.result_pickle).unlink(missing_ok=True)
        if self._is_task_0:
            _staging_path(paths.submitted_pickle).unlink(missing_ok=True)

    def begin(self, config: Config, error_in: ErrorIn | None = None) -> None:
        """Apply the mode, and pass on the signals that have come so far. The user's code runs next.

        Hydra's launcher gives `error_in`. Its `checkpoint()` saves nothing, so we then do not call that.
        """
        self._config = config
        self._error_in = error_in
        warning = signal_number(config.signal)
        listener.stop()  # An unpickled callback has started one, in front of the handlers that we replace.
        if config.mode in ("managed", "submitit"):
            self._set_submitit_handlers(self._env, self._paths, self._delayed)
            private.keep_from_nesting(warning)
        for signum in _stops.meanings(config.signal):
            if signal.getsignal(signum) is self._early_handler:
                signal.signal(signum, signal.SIG_DFL)
        if config.mode == "managed":
            is_a_restart = identity.restart_number(self._job) > 0
            self._has_had_a_guard = is_a_restart and fold(Journal(self._job).read()).has_had_a_guard
            self._submitit_handlers: dict[int, Any] = {}
            for signum in {warning, signal.SIGTERM}:
                self._submitit_handlers[signum] = signal.getsignal(signum)
                signal.signal(signum, self._on_signal)
        apply_mode(config)
        # Until a guard is made, the supervisor is enough. A listener can keep a signal from waking our
        # thread.
        listener.stop()
        for signum in dict.fromkeys(self._early_signals):
            if callable(signal.getsignal(signum)):
                signal.raise_signal(signum)
            elif self._is_task_0:  # The signal's owner is not there yet, and a new start loses nothing.
                self._requeue_before_start(signum)

    def _requeue_before_start(self, signum: int) -> NoReturn:
        """Requeue the job and exit, over a signal that came before the user's code began."""
        _stops.absorb_sigterm()
        notice = _stops.notice_for(signum, _stops.meanings(self._config.signal)[signum])
        context = context_outside_guard(self._job, self._config, notice, None, stalled=True)
        self._outcome = end_from_inside(self._job, self._config, context, at_once=True)
        if self._supervisor is not None:
            self._supervisor.report(self._outcome)
        raise Aborted(self._outcome.code, f"{notice.what} came before the job had begun")

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        """Handle the warning or SIGTERM in `managed` mode, while no guard is open.

        The signal is kept for the next guard. If none opens in time, the supervisor requeues the job. Only a
        job that has never had a guard is left to submitit's handler.
        """
        if self._has_returned or os.getpid() != self._pid:  # submitit would save a DataLoader worker's state.
            return
        _stops.defer(signum)
        submitit_handler = self._submitit_handlers[signum]
        if signum != signal_number(self._config.signal) or not self._is_task_0:
            submitit_handler(signum, frame)  # It only logs.
        elif self._has_had_a_guard:
            log.info("%s came outside a guard, and is kept for the next one", _registry.name(signum))
        elif private.would_requeue(submitit_handler, self._delayed):
            submitit_handler(signum, frame)
        elif self._supervisor is not None and self._has_own_checkpoint():
            # The job has used up submitit's `max_num_timeout`. A guard that still opens sends its own
            # options.
            self._supervisor.tell_options(Config(self._config, requeue=False))

    # The events of the job's guards.

    def on_open(self) -> None:
        self._has_had_a_guard = True

    def on_stop(self) -> bool:
        """Call the job's `checkpoint()`, now that the guard has saved. Returns whether to requeue."""
        if os.getpid() != self._pid:
            return True
        return self._call_checkpoint()

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._outcome = outcome
        # After a forced exit, the callable never returns to `_call`.
        if forced and not self._comes_back(outcome.code, ask_slurm=False):
            self._write_stop_as_result(None)

    def _has_own_checkpoint(self) -> bool:
        """Return whether the callable has a `checkpoint()` of the user's."""
        if self._error_in:
            return False
        names = ("__submitit_checkpoint__", "checkpoint")
        return any(callable(getattr(self._delayed.function, name, None)) for name in names)

    def _call_checkpoint(self) -> bool:
        """Replace the pickled job with what its `checkpoint()` returns. Returns False if that is None."""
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
        """Run the job's callable. What this returns or raises decides the result that submitit writes."""
        try:
            try:
                if not self._spec.deferred:
                    self.begin(self._config)
                value = call()
            finally:
                self._has_returned = True
        except BaseException as error:
            if os.getpid() == self._pid:
                self._on_error(error)
            raise
        self._on_return(value)
        return value

    def _on_return(self, value: Any) -> None:
        """Exit, unless submitit should write `value` as the job's result."""
        failure = self._error_in(value) if self._error_in else None
        has_failed = failure is not None
        if self._is_copy:
            raise SystemExit(FAILED if has_failed else 0)
        # Outside `managed`, a handler may have requeued the job and then let the function return.
        handler_may_have_requeued = self._is_task_0 and self._config.mode != "managed"
        if self._comes_back(None, ask_slurm=has_failed or handler_may_have_requeued):
            raise SystemExit(AGAIN)
        if failure is not None:
            result = ("success", value)  # Hydra finds the error in the value.
            if not self._hold_back(failure, result):
                _dump(result, self._paths.result_pickle)
            raise SystemExit(FAILED)
        if self._was_cut_short():
            raise SystemExit(AGAIN)
        if self._supervisor is not None:
            self._supervisor.tell_complete()

    def _on_error(self, error: BaseException) -> None:
        """Exit, unless `error` should go on to submitit. That writes a result for each `Exception`."""
        is_stop = isinstance(error, Preempted | Aborted)
        code = error.code if isinstance(error, SystemExit) else None
        comes_back = self._comes_back(code, ask_slurm=is_stop or isinstance(error, Exception))
        must_leave_no_result = comes_back or self._is_copy
        if is_stop and not comes_back:
            self._write_stop_as_result(error)
        elif must_leave_no_result and not isinstance(error, SystemExit):
            traceback.print_exception(error)
            raise SystemExit(AGAIN if comes_back else FAILED)
        elif isinstance(error, Exception) and self._hold_back(error, ("error", traceback.format_exc())):
            traceback.print_exception(error)
            raise SystemExit(FAILED)

    def _hold_back(self, error: BaseException, result: object) -> bool:
        """Leave a failure to the supervisor if that may requeue the job, and return whether we did."""
        if self._supervisor is None or self._job is None:
            return False
        if self._submitit_has_refused(self._job, error):
            self._supervisor.tell_options(Config(self._config, requeue=False))
            return False
        may_be_requeued = self._stop_signal_times() or faults.of_error(error).blames_the_cluster
        if not may_be_requeued:
            return False
        _dump(result, supervision.held_back(self._paths.result_pickle))
        sys.last_value = error  # Python notes an uncaught error here. The supervisor is told of it at exit.
        return True

    def _submitit_has_refused(self, job: Job, error: BaseException) -> bool:
        """Return whether submitit's handler has ended the job for good.

        Only task 0 gets that handler's error. It tells the other tasks through the journal.
        """
        journal = Journal(job)
        is_refusal = isinstance(error, utils.UncompletedJobError) and private.is_from_handler(error)
        if not is_refusal:
            return fold(journal.read_this_start()).requeue_was_declined
        # submitit takes a preemption for a timeout if the limit is short, or near.
        if "timed-out" in str(error) and self._state_after_stop_signal() is JobState.PREEMPTED:
            return False
        journal.add("requeue declined")
        return True

    def _was_cut_short(self) -> bool:
        """Return whether the function may have returned only because another handler got Slurm's signal."""
        handlers = map(_registry.registry.unclaimed_handler, self._stop_signal_times())
        names = [_registry.describe(handler) for handler in handlers if _registry.is_custom(handler)]
        has_users_handler = any(not name.startswith(("preempt.", "submitit.")) for name in names)
        others_may_have_handled = has_users_handler or self._config.mode in ("hands_off", "lightning")
        if not (others_may_have_handled and self._config.requeue):
            return False
        return self._state_after_stop_signal() in BEING_ENDED

    def _stop_signal_times(self) -> dict[int, float]:
        """Return when the supervisor got the warning and SIGTERM, for those of them that it got."""
        if self._supervisor is None:
            return {}
        channel = Channel.inherited()  # A new reader gets all signals from the start.
        if channel is None:
            return {}
        meanings = _stops.meanings(self._config.signal)
        times = {}
        for signum, sent_at in channel.receive():
            if meanings.get(signum) in (Cause.WARNING, Cause.TERMINATED):
                times[signum] = sent_at or 0
        return times

    def _state_after_stop_signal(self) -> JobState | None:
        """Ask Slurm for the job's state, if the warning or SIGTERM has come."""
        times = self._stop_signal_times()
        if self._job is None or not times:
            return None
        return shared_query(self._job, "after a stop", min(times.values())).state

    def _comes_back(self, code: object, *, ask_slurm: bool) -> bool:
        """Return whether the job will start again if this task exits with `code`.

        A guard's outcome usually tells. Where it does not, we ask Slurm only if `ask_slurm` is set.
        """
        outcome = self._outcome
        if outcome is not None and outcome.code == 0:
            outcome = None  # The guard has finished, which says nothing of what has happened since.
        if self._job is None:  # The local controller goes by the exit code.
            if outcome is None:
                return code == AGAIN and self._config.requeue
            return outcome.code == AGAIN and self._config.requeue and outcome.context.may_requeue
        if outcome is not None and (outcome.comes_back or self._config.mode == "managed"):
            return outcome.comes_back
        return ask_slurm and shared_query(self._job, "as a task ends").state is JobState.REQUEUED

    def _write_stop_as_result(self, error: BaseException | None) -> None:
        """Tell the caller of `job.result()` why the job has stopped for good."""
        outcome = self._outcome
        if self._is_copy:
            return
        if outcome is not None and outcome.unreachable and outcome.state is JobState.UNKNOWN:
            return  # We could not reach Slurm, which may yet requeue the job. The caller can ask it.
        lines: list[str | None] = [str(error)]
        if outcome is not None and outcome.code:
            lines = [describe(self._job, outcome), outcome.detail]
        text = "\n".join(f"preempt: {line}" for line in lines if line)
        _dump(("error", text), self._paths.result_pickle)


def _staging_path(path: Path) -> Path:
    """Return where a file is written before it is renamed. submitit uses the same name."""
    return Path(f"{path}.save_tmp")


def _dump(value: object, path: Path) -> None:
    """Pickle `value` to `path`. submitit's way removes the old file first, so a kill could leave none."""
    staged = _staging_path(path)
    try:
        utils.cloudpickle_dump(value, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
