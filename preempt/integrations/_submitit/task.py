"""One task of an attached job: its mode, its `checkpoint()`, and what it leaves for `job.result()`."""

from __future__ import annotations

import dataclasses
import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from submitit import JobEnvironment
from submitit.core import submission, utils

from preempt._lifecycle import attempt, catcher
from preempt._lifecycle.decision import AGAIN, FAILED, Case
from preempt._lifecycle.ending import Ending, Progress, conclude, describe, settle
from preempt._log import log
from preempt._run import channel, run_dir
from preempt._run.files import read_json, write_json
from preempt.config import Config
from preempt.errors import Aborted, Preempted
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit.order import Order, as_attached
from preempt.integrations._submitit.window import Window
from preempt.notice import Cause, Notice
from preempt.slurm.job import Job, JobState

_STARTED_ENV = "_PREEMPT_SUBMITIT_JOB"


class Task:
    deferred: ClassVar[Task | None] = None
    """This process's task, while it waits for its callable to call `begin`."""

    def __init__(self, order: Order, early: list[int], hold: object) -> None:
        """`hold` is the handler that has put the signals so far in `early`."""
        self._order, self._early, self._hold = order, early, hold
        self._pid = os.getpid()
        self._job = Job.current()
        # Lightning's `ddp` launcher starts its other ranks by running this task's command again.
        self._is_copy = os.environ.get(_STARTED_ENV) == (job_id := JobEnvironment().job_id)
        if not self._is_copy:
            os.environ[_STARTED_ENV] = job_id
            _set_environment(order, on_slurm=self._job is not None)
        self._config = Config()
        self._set_submitits_handlers = JobEnvironment._handle_signals
        self._window: Window | None = None
        self._ending: Ending | None = None
        self._idle = 0
        """Requeues in a row that came outside a guard, with no step saved in between."""
        self.has_state = True
        """Whether the callable's `checkpoint()` has anything to add to a guard's save."""
        self.is_failure: Callable[[Any], bool] = lambda _value: False
        """For a callable that returns its error."""

    def run(self, folder: str) -> None:
        Task.deferred = self if self._order.deferred else None
        attempt.on_open.append(self._guard_opened)
        attempt.on_stop.append(self._guard_stops)
        attempt.observers.append(self._guard_ended)
        # submitit calls this between unpickling the job and running it.
        setattr(JobEnvironment, "_handle_signals", lambda *parts: self._loaded(*parts))  # noqa: B010
        submission.process_job(folder)

    def _loaded(self, env: JobEnvironment, paths: utils.JobPaths, delayed: utils.DelayedSubmission) -> None:
        self._env, self._paths, self._delayed = env, paths, delayed
        self._leads = env.global_rank == 0 and not self._is_copy
        self._memo = paths.submitted_pickle.with_name(f"{env.job_id}_preempt.json")
        call = delayed.result
        vars(delayed)["result"] = lambda: self._call(call)
        if self._is_copy:
            return
        # An earlier attempt may have failed over its own requeue, or been killed in the middle of a save.
        paths.result_pickle.unlink(missing_ok=True)
        for path in (paths.result_pickle, paths.submitted_pickle) if self._leads else (paths.result_pickle,):
            Path(f"{path}.save_tmp").unlink(missing_ok=True)

    def begin(self, config: Config) -> None:
        """Apply the mode. The user's code is about to run."""
        self._config, Task.deferred = config, None
        if config.mode in ("managed", "submitit"):
            self._set_submitits_handlers(self._env, self._paths, self._delayed)
        for signum in catcher.meanings(config.signal):
            if signal.getsignal(signum) is self._hold:
                signal.signal(signum, signal.SIG_DFL)
        memo = read_json(self._memo) if run_dir.restart_number(self._job) else None
        self._idle = memo["idle"] if memo else 0
        if config.mode == "managed":
            self._window = Window(config, self._delayed, leads=self._leads, come_back=self._come_back)
            self._window.guarded = memo is not None
        apply_mode(config)
        for early in dict.fromkeys(self._early):
            if callable(signal.getsignal(early)):
                signal.raise_signal(early)
            elif self._leads:  # Its owner is not there yet, and nothing is lost by starting again.
                self._come_back(early)

    # The guard.

    def _guard_opened(self, _attempt: attempt.Attempt) -> None:
        if self._window is not None and os.getpid() == self._pid:
            if not self._window.guarded:
                self._remember()
            self._window.guard_opened()

    def _guard_stops(self, stopping: attempt.Attempt) -> None:
        if os.getpid() == self._pid and not self._checkpoint():
            stopping.hear(Notice(Cause.REQUESTED, "checkpoint() returned None", requeue=False))

    def _guard_ended(self, ending: Ending, hard: bool) -> None:
        if os.getpid() != self._pid:
            return
        self._ending = ending
        if ending.progress.progressed and self._idle:
            self._idle = 0
            self._remember()
        if hard and not self._comes_back(ending.code, ask=False):
            self._report_stop(None)

    def _come_back(self, signum: int) -> NoReturn:
        """Stop over a signal that found no guard."""
        config, job = self._config, self._job
        self._close_window()
        catcher.absorb_sigterm()
        self._idle += 1
        self._remember()
        notice = catcher.notice_for(signum, catcher.meanings(config.signal)[signum])
        notice = dataclasses.replace(notice, requeue=config.mode != "managed" or self._checkpoint())
        case = Case(
            notice, None, config.requeue, config.max_requeues, run_dir.restart_number(job), self._idle
        )
        self._ending = settle(job, None, lambda: conclude(job, case, Progress()), supervised=False)
        raise Aborted(self._ending.code, f"{notice.what} came outside a guard")

    def _remember(self) -> None:
        """Tell later attempts that this job has a guard."""
        try:
            if self._leads:
                write_json(self._memo, {"idle": self._idle})
        except OSError as error:
            log.warning("%s cannot be written: %s", self._memo, error.strerror)

    def _checkpoint(self) -> bool:
        """Replace the pickled job with what its `checkpoint()` returns. False if that declines to go on."""
        delayed = self._delayed
        names = ("__submitit_checkpoint__", "checkpoint")
        if not (
            self._leads and self.has_state and any(callable(getattr(delayed.function, n, 0)) for n in names)
        ):
            return True
        try:
            successor = delayed._checkpoint_function()
            if successor is None:
                log.info("checkpoint() returned None, so the job is not requeued")
                return False
            successor.set_timeout(delayed._timeout_min, delayed._timeout_countdown)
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
                self._close_window()
        except BaseException as error:
            if os.getpid() == self._pid:
                self._leave_over(error)
            raise
        failed = self.is_failure(value)
        if self._is_copy:  # The result is the task's own to write.
            raise SystemExit(FAILED if failed else 0)
        # Outside `managed`, a handler may have requeued the job and then let the function return.
        if self._comes_back(None, ask=failed or (self._leads and self._config.mode != "managed")):
            raise SystemExit(AGAIN)
        if failed:
            _dump(("success", value), self._paths.result_pickle)
            raise SystemExit(FAILED)
        return value

    def _leave_over(self, error: BaseException) -> None:
        """Any result ends the job for the caller, and submitit writes one for each `Exception`."""
        stopped = isinstance(error, Preempted | Aborted)
        code = error.code if isinstance(error, SystemExit) else None
        comes_back = self._comes_back(code, ask=stopped or isinstance(error, Exception))
        if stopped and not comes_back:
            self._report_stop(error)
        elif (comes_back or self._is_copy) and not isinstance(error, SystemExit):
            traceback.print_exception(error)
            raise SystemExit(AGAIN if comes_back else FAILED)

    def _comes_back(self, code: object, *, ask: bool) -> bool:
        ending = self._ending if self._ending is not None and self._ending.code != 0 else None
        if self._job is None:  # The local controller starts it again.
            code = ending.code if ending else code
            return code == AGAIN and self._config.requeue and (ending is None or ending.case.may_requeue)
        if ending is not None and (ending.comes_back or self._config.mode == "managed"):
            return ending.comes_back
        return ask and self._job.query().standing is JobState.REQUEUED

    def _report_stop(self, error: BaseException | None) -> None:
        ending = self._ending
        if self._is_copy:
            return
        if ending is not None and ending.unsettled and ending.standing is JobState.UNKNOWN:
            return  # Slurm may yet requeue it. The caller can ask, and we cannot.
        lines = [describe(self._job, ending), ending.detail] if ending and ending.code else [str(error)]
        _dump(("error", "\n".join(f"preempt: {line}" for line in lines if line)), self._paths.result_pickle)

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.closed = True


def _set_environment(order: Order, *, on_slurm: bool) -> None:
    # These describe the process that submitted us. The local controller has set the last two anew.
    inherited = [channel.ENV, run_dir.SCOPE_ENV, run_dir.PART_ENV, run_dir.SWEEP_ENV, run_dir.CWD_ENV]
    for name in [*inherited, run_dir.ROOT_ENV, run_dir.RESTARTS_ENV] if on_slurm else inherited:
        os.environ.pop(name, None)
    options = dict(order.options)
    if order.array:
        options["dir"] = os.path.join(options["dir"], os.environ["SLURM_ARRAY_TASK_ID"])
    os.environ.update(as_attached(options))
    os.environ[run_dir.LABEL_ENV] = order.label


def _dump(value: object, path: Path) -> None:
    """submitit's way removes the old file first, so a kill in between would leave none."""
    staged = Path(f"{path}.save_tmp")
    try:
        utils.cloudpickle_dump(value, staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
