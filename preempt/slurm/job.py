"""The job that this process belongs to, and Slurm's view of it."""

from __future__ import annotations

import dataclasses
import enum
import os
import time
from collections.abc import Mapping
from pathlib import Path

from preempt.config import DRILL_ENV
from preempt.slurm.client import run_command

# `scontrol show job` would do, except that it prints job names and comments unescaped.
_FIELDS = "JobId:|,State:|,EndTime:|,PreemptTime:|,RestartCnt:|,Requeue:|,BatchFlag:|,Reason:|"
_ALIVE = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING")
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")


class JobState(str, enum.Enum):
    """What is happening to the job. Of a heterogeneous job's components, the first one here counts."""

    REQUEUED = "requeued"
    TIME_LIMIT = "time limit"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    """In grace time."""
    RUNNING = "running"
    UNKNOWN = "unknown"
    """Slurm cannot be asked."""
    NO_SLURM = "no slurm"


BEING_KILLED = (JobState.REQUEUED, JobState.TIME_LIMIT, JobState.CANCELLED)
"""Slurm has sent its SIGTERM, and SIGKILL follows after KillWait."""


@dataclasses.dataclass(frozen=True)
class JobInfo:
    standing: JobState
    end_time: float | None = None
    batch: bool | None = None
    requeueable: bool | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    id: str
    """The id under which this job, and nothing else, is queried and requeued."""
    name: str
    submit_dir: Path
    restarts: int
    nodes: str

    @classmethod
    def current(cls, env: Mapping[str, str] = os.environ) -> Job | None:
        job_id = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
        if not job_id or env.get(DRILL_ENV):  # A drill must never requeue the job that it runs in.
            return None
        if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
            # The bare job id would do, except that one task shares it with the whole array.
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        restarts = env.get("SLURM_RESTART_COUNT", "")
        return cls(
            id=env.get("SLURM_JOB_ID_HET_GROUP_0") or env.get("SLURM_HET_JOB_ID") or job_id,
            name=env.get("SLURM_JOB_NAME_HET_GROUP_0") or env.get("SLURM_JOB_NAME") or "job",
            submit_dir=Path(env.get("SLURM_SUBMIT_DIR") or Path.cwd()),
            restarts=int(restarts) if restarts.isdigit() else 0,
            nodes=env.get("SLURM_JOB_NODELIST", ""),
        )

    def is_batch(self) -> bool:
        """Whether sbatch started this job, rather than salloc or a bare srun. May ask Slurm."""
        if os.environ.get("ENVIRONMENT") == "BATCH" or self.restarts:
            return True
        batch = self.query().batch
        return self.name not in ("interactive", "bash") if batch is None else batch

    def query(self, since: float = 0.0) -> JobInfo:
        """Query Slurm. A preemption well before `since`, a time, is history and not counted."""
        for pause_s in (0.5, 0.0):
            reply = run_command(["squeue", "-h", "-t", "all", "-j", self.id, "-O", _FIELDS], timeout_s=5)
            if reply.ok or reply.missing or "Invalid job id" in reply.err:
                break
            time.sleep(pause_s)
        return parse_squeue(reply.out if reply.ok else "", self.restarts, since)


def parse_squeue(text: str, restarts: int, since: float = 0.0) -> JobInfo:
    """Read squeue's rows, one for each component of the job, as seen by attempt number `restarts`."""
    rows = [
        [field.strip() for field in line.split("|")] for line in text.splitlines() if line.count("|") >= 8
    ]
    if not rows:
        return JobInfo(JobState.UNKNOWN)
    standings = {_standing(row, restarts, since) for row in rows}
    return JobInfo(
        standing=next(standing for standing in JobState if standing in standings),
        end_time=min((float(row[2]) for row in rows if row[2].isdigit()), default=None),
        batch=any(row[6] != "0" for row in rows),
        requeueable=all(row[5] != "0" for row in rows),
    )


def _standing(row: list[str], restarts: int, since: float) -> JobState:
    _, state, _, preempt_time, restart_count, _, _, reason = row[:8]
    if state in _QUEUED or (restart_count.isdigit() and int(restart_count) > restarts):
        return JobState.REQUEUED
    if state in _ALIVE:
        # Gang scheduling leaves PreemptTime set for good. Grace begins with its signal, give or take clocks.
        preempted = preempt_time.isdigit() and int(preempt_time) >= since - 120
        return JobState.PREEMPTED if preempted else JobState.RUNNING
    return JobState.TIME_LIMIT if state == "TIMEOUT" or reason == "TimeLimit" else JobState.CANCELLED
