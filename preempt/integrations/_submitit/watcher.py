"""Lets `job.result()` learn that an attached Slurm job has ended without a result.

submitit's own watcher asks only `sacct`, which many clusters lack. It also waits for ever on a job that a
preemption has cancelled, and gives up on one that is suspended, held or being signalled.
"""

from __future__ import annotations

import time

from submitit.core.core import R
from submitit.slurm import slurm

from preempt._job.slurm.client import run_command
from preempt.integrations._submitit import private

_GONE = "ENDED"
"""Our own state for a job that Slurm no longer knows."""
_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    _GONE,
}
_COLUMNS = ("JobID", "State", "NodeList")


class Watcher(slurm.SlurmInfoWatcher):
    """Asks `squeue` for the jobs' states, and `sacct` only for the jobs that `squeue` does not list."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        state = self.get_state(job_id, mode=mode).split()[0]  # sacct says "CANCELLED by 1000".
        return state in _FINAL_STATES

    def update(self) -> None:
        """Refresh the states of the unfinished jobs. A job keeps its old state if Slurm does not answer."""
        job_ids, sacct_command = private.watched_jobs(self)
        if sacct_command is None:
            return
        array_ids = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
        queue = run_command(
            ["squeue", "-hra", "-t", "all", "-j", array_ids, "-O", "JobArrayID:|,State:|,NodeList:|"]
        )
        found = {}
        for line in queue.out.splitlines():
            fields = [field.strip() for field in line.split("|")]
            found[fields[0]] = dict(zip(_COLUMNS, fields, strict=False))

        unlisted = job_ids - found.keys()
        if unlisted:
            squeue_has_answered = queue.ok or "Invalid job id" in queue.err
            accounting = self.read_info(run_command(sacct_command, timeout_s=30).out)
            for job_id in unlisted:
                row = accounting.get(job_id)
                if squeue_has_answered:  # So the job has left the queue.
                    found[job_id] = row or {"JobID": job_id, "State": _GONE, "NodeList": ""}
                elif row is not None and row["State"] != "PREEMPTED":
                    # To sacct, a job is also PREEMPTED for a while when it is about to come back.
                    found[job_id] = row
        private.update_watcher(self, found, time.time())


class SlurmJob(slurm.SlurmJob[R]):
    """The job that an attached executor returns. It differs from submitit's only in its watcher."""

    watcher = Watcher(delay_s=60)
