"""Stands in for Slurm under the local executor: `python -m ...controller ORDER FOLDER`.

submitit's own controller starts a job six times at most, knows only its own signal and exit code, and
gives a cancelled job one second.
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
from preempt._job.state import run_dir
from preempt._job.state.job_history import fold
from preempt._job.state.journal import Journal
from preempt.config import signal_number
from preempt.integrations._submitit.order import Order, resolved

_KILL_WAIT_S = 30.0


class Controller(local.Controller):
    def __init__(self, order: Order, folder: Path) -> None:
        super().__init__(folder)
        self.pid = str(os.getpid())  # submitit expects a shell above us, which we have replaced.
        self._config = resolved(order.options)
        self._warning = signal_number(self._config.signal)
        self._cancelled = False
        self._kill_at = math.inf
        context, root = RunContext.current(), str(run_dir.new_folder(order.label))
        # Inside an allocation, a guard would requeue the job that submitted us, and all its other work.
        for name in ("SLURM_JOB_ID", "SLURM_JOBID"):
            os.environ.pop(name, None)
        os.environ.update(context.to_env(root=root, slurm={}, link="", retries_left=0))
        for signum in {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, self._warning}:
            signal.signal(signum, self._on_signal)

    def run(self, max_retry: int = 0) -> None:
        for restarts in range(self._config.max_requeues + 1):
            os.environ.update(RunContext.current().to_env(restarts=restarts))
            self._kill_at = time.monotonic() + self.timeout_s
            try:
                self.start_tasks()
                if restarts:
                    print(f"preempt: started again (restart {restarts})", file=self.stderrs[0], flush=True)
                self._supervise()
                again = (
                    any(map(self._asks_again, range(self.ntasks))) or self._ran_out_of_time_outside_a_guard()
                )
            finally:
                self.kill_tasks()
            if self._cancelled or not again:
                return

    def _supervise(self) -> None:
        warn_at = self._kill_at - self.signal_delay_s
        while time.monotonic() < self._kill_at and any(task.poll() is None for task in self.tasks):
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                self._forward_signal(self._warning)
            if self._asks_again(0):  # submitit's handler ends task 0 alone.
                self._kill_soon()
            time.sleep(0.04)

    def _asks_again(self, task: int) -> bool:
        code = self.tasks[task].poll()
        if code == AGAIN and self._config.requeue:  # A guard with `requeue` off has left a result.
            return not JobPaths(self.folder, self.pid, task).result_pickle.exists()
        return code == local.LOCAL_REQUEUE_RETURN_CODE

    def _ran_out_of_time_outside_a_guard(self) -> bool:
        """Such a job is started again, as a supervisor would do it on Slurm, unless that gains nothing."""
        journal, start = Journal(None), run_dir.this_start(None)
        history = fold(journal.read())
        if self.tasks[0].poll() is not None or not (self._config.requeue and history.has_had_a_guard):
            return False
        journal.add("cut short", stalled=True)
        return history.stalls_before(start) + 1 < MAX_STALLS

    def _on_signal(self, signum: int, _frame: FrameType | None) -> None:
        if signum in (signal.SIGINT, signal.SIGTERM) and signum != self._warning:
            self._cancelled = True
            self._kill_soon()
        self._forward_signal(signal.Signals(signum))

    def _kill_soon(self) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + min(_KILL_WAIT_S, self._config.lead_s))


if __name__ == "__main__":
    Controller(Order(**json.loads(sys.argv[1])), Path(sys.argv[2])).run()
