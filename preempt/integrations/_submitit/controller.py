"""Stands in for Slurm under the local executor: it warns, kills and restarts the tasks of one job.

Its arguments are a `JobSpec` and submitit's folder. It replaces submitit's own controller, which starts a job
six times at most, knows only its own signal and exit code, and gives a cancelled job one second to end.
"""

from __future__ import annotations

import json
import math
import os
import signal
import sys
import time
from pathlib import Path
from types import FrameType

from submitit.core.utils import JobPaths
from submitit.local import local

from preempt._base.launch_context import RunContext
from preempt._base.outcome import AGAIN
from preempt._job.ending.decision import MAX_STALLS
from preempt._job.state import identity
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt.config import signal_number
from preempt.integrations._submitit.job_spec import JobSpec, job_config

_KILL_WAIT_S = 30.0
"""The longest time that tasks get to end by themselves. It is the default of Slurm's `KillWait`."""
_POLL_S = 0.04


class Controller(local.Controller):
    """Runs one local job, over all of its starts."""

    def __init__(self, spec: JobSpec, folder: Path) -> None:
        super().__init__(folder)
        self.pid = str(os.getpid())  # submitit expects a shell above us, which we have replaced.
        self._config = job_config(spec.options)
        self._warning = signal_number(self._config.signal)
        self._is_cancelled = False
        self._kill_at = math.inf
        context = RunContext.current()
        root = str(identity.new_folder(spec.label))
        # Inside an allocation, a guard would requeue the job that submitted us, and all its other work.
        for name in ("SLURM_JOB_ID", "SLURM_JOBID"):
            os.environ.pop(name, None)
        os.environ.update(context.to_env(root=root, slurm={}, link="", retries_left=0))
        for signum in {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, self._warning}:
            signal.signal(signum, self._on_signal)

    def run(self, max_retry: int = 0) -> None:
        """Start the tasks until they no longer ask for it. `max_requeues` takes the place of `max_retry`."""
        for restarts in range(self._config.max_requeues + 1):
            os.environ.update(RunContext.current().to_env(restarts=restarts))
            self._kill_at = time.monotonic() + self.timeout_s
            try:
                self.start_tasks()
                if restarts:
                    print(f"preempt: started again (restart {restarts})", file=self.stderrs[0], flush=True)
                self._wait_for_tasks()
                is_asked = any(self._asks_for_restart(task) for task in range(self.ntasks))
                starts_again = is_asked or self._restarts_after_timeout()
            finally:
                self.kill_tasks()
            if self._is_cancelled or not starts_again:
                return

    def _wait_for_tasks(self) -> None:
        """Wait until the tasks have ended or their time is up, and send the warning ahead of that."""
        warn_at = self._kill_at - self.signal_delay_s
        while time.monotonic() < self._kill_at and any(task.poll() is None for task in self.tasks):
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                self._forward_signal(self._warning)
            if self._asks_for_restart(0):  # submitit's handler ends task 0 alone.
                self._kill_soon()
            time.sleep(_POLL_S)

    def _asks_for_restart(self, task: int) -> bool:
        """Return whether a task has exited with our code for a requeue, or with submitit's."""
        code = self.tasks[task].poll()
        if code == AGAIN and self._config.requeue:  # A guard with `requeue` off has left a result.
            return not JobPaths(self.folder, self.pid, task).result_pickle.exists()
        return code == local.LOCAL_REQUEUE_RETURN_CODE

    def _restarts_after_timeout(self) -> bool:
        """Return whether to restart a job that has run out of time outside its guard, and note the timeout.

        Like a supervisor on Slurm, we restart it unless its latest starts have gained nothing.
        """
        journal = Journal(None)
        start = identity.this_start(None)
        history = fold(journal.read())
        has_timed_out = self.tasks[0].poll() is None
        if not (has_timed_out and self._config.requeue and history.has_had_a_guard):
            return False
        journal.add("cut short", stalled=True)
        return history.stalls_before(start) + 1 < MAX_STALLS

    def _on_signal(self, signum: int, _frame: FrameType | None) -> None:
        """Pass a signal on to the tasks. SIGINT and SIGTERM also cancel the job."""
        if signum in (signal.SIGINT, signal.SIGTERM) and signum != self._warning:
            self._is_cancelled = True
            self._kill_soon()
        self._forward_signal(signal.Signals(signum))

    def _kill_soon(self) -> None:
        wait_s = min(_KILL_WAIT_S, self._config.lead_s)
        self._kill_at = min(self._kill_at, time.monotonic() + wait_s)


if __name__ == "__main__":
    Controller(JobSpec(**json.loads(sys.argv[1])), Path(sys.argv[2])).run()
