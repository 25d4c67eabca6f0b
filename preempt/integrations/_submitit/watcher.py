"""How the caller learns that an attached Slurm job has ended without a result."""

from __future__ import annotations

import time

from submitit.core.core import R
from submitit.slurm import slurm

from preempt._job.slurm.client import run_command
from preempt.integrations._submitit import private

_GONE = "ENDED"
_FINAL = {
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
    """Asks `squeue` first.

    submitit asks only `sacct`, which many clusters lack. It also waits for ever on a job that a
    preemption has cancelled, and gives up on one that is suspended, held or being signalled.
    """

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode=mode).split()[0] in _FINAL  # sacct says "CANCELLED by 1000".

    def update(self) -> None:
        wanted, sacct = private.watched_jobs(self)
        if sacct is None:
            return
        ids = ",".join(sorted({job_id.partition("_")[0] for job_id in wanted}))
        queue = run_command(
            ["squeue", "-hra", "-t", "all", "-j", ids, "-O", "JobArrayID:|,State:|,NodeList:|"]
        )
        rows = [[field.strip() for field in line.split("|")] for line in queue.out.splitlines()]
        found = {row[0]: dict(zip(_COLUMNS, row, strict=False)) for row in rows}
        if missing := wanted - found.keys():
            answered = queue.ok or "Invalid job id" in queue.err
            past = self.read_info(run_command(sacct, timeout_s=30).out)
            for job_id in missing:
                # To sacct, a job is also PREEMPTED for a while when it is about to come back.
                if job_id in past and (answered or past[job_id]["State"] != "PREEMPTED"):
                    found[job_id] = past[job_id]
                elif answered:
                    found[job_id] = {"JobID": job_id, "State": _GONE, "NodeList": ""}
        private.update_watcher(self, found, time.time())


class SlurmJob(slurm.SlurmJob[R]):
    watcher = Watcher(delay_s=60)
