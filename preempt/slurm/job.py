"""The job that this process belongs to, and what Slurm says of it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from preempt._scheduler import Job, JobInfo, JobState, JobSubmission, RequeueResult
from preempt.slurm import next_start
from preempt.slurm.client import cluster_settings, is_out_of_reach, prepare, run_command
from preempt.slurm.requeue import NO_REQUEUE, NOT_BATCH, requeue_job

# `scontrol show job` would do, except that it prints job names and comments unescaped.
_FIELDS = "JobId:|,State:|,EndTime:|,PreemptTime:|,RestartCnt:|,Requeue:|,BatchFlag:|,Reason:|"
_ALIVE = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING")
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")


class Allocation(Job):
    """A Slurm job."""

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> Allocation | None:
        job_id = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
        if not job_id:
            return None
        if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
            # The bare job id would do, except that one task shares it with the whole array.
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        restarts, end_time = env.get("SLURM_RESTART_COUNT", ""), env.get("SLURM_JOB_END_TIME", "")
        return cls(
            id=env.get("SLURM_JOB_ID_HET_GROUP_0") or env.get("SLURM_HET_JOB_ID") or job_id,
            name=env.get("SLURM_JOB_NAME_HET_GROUP_0") or env.get("SLURM_JOB_NAME") or "job",
            submit_dir=Path(env.get("SLURM_SUBMIT_DIR") or Path.cwd()),
            restarts=int(restarts) if restarts.isdigit() else 0,
            nodes=env.get("SLURM_JOB_NODELIST", ""),
            first_end_time=float(end_time) if end_time.isdigit() else None,
            step=env.get("SLURM_STEP_ID", ""),
            tasks=int(tasks) if (tasks := env.get("SLURM_STEP_NUM_TASKS", "")).isdigit() else 1,
        )

    def prepare(self) -> int | None:
        return prepare()

    def is_batch(self) -> bool:
        """Whether sbatch started this job, rather than salloc or a bare srun. May ask Slurm."""
        if os.environ.get("ENVIRONMENT") == "BATCH" or self.restarts:
            return True
        batch = self.query().batch
        return self.name not in ("interactive", "bash") if batch is None else batch

    def query(self, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
        until = time.monotonic() + (0 if is_out_of_reach() else patience_s)
        for tries in itertools.count(1):
            reply = run_command(["squeue", "-h", "-t", "all", "-j", self.id, "-O", _FIELDS], timeout_s=5)
            final = reply.ok or reply.missing or "Invalid job id" in reply.err
            if final or (tries >= 2 and not (reply.silent and time.monotonic() < until)):
                break
            time.sleep(min(0.5 * tries, 5))
        if not reply.ok:
            return JobInfo(JobState.UNKNOWN, silent=reply.silent)
        info = parse_squeue(reply.out, self.restarts, since)
        if info.state is JobState.PREEMPTED and info.end_time is None:
            return dataclasses.replace(info, end_time=_end_of_grace(reply.out))
        return info

    def requeue(self, state: JobState, patience_s: float = 0.0) -> RequeueResult:
        return requeue_job(self, state, 0 if is_out_of_reach() else patience_s)

    def exclude(self, nodes: Sequence[str]) -> str:
        return next_start.exclude(self.id, self.nodes, nodes)

    def restore_time_limit(self) -> str:
        return next_start.restore_time_limit(self.id)

    def submission(self, other: str = "") -> JobSubmission | None:
        fields = "SubmitTime:|,AllocNodes:|,AllocSID:|,EndTime:|"
        reply = run_command(["squeue", "-h", "-t", "all", "-j", other or self.id, "-O", fields])
        if not (row := re.match(r"(\d+) *\|(.*\|.*)\|(\d*).*\|", reply.out)):
            return None
        return JobSubmission(float(row[1]), row[2], float(row[3]) if row[3] else None)

    def kill_wait_s(self) -> float:
        seconds = re.match(r"\d+", cluster_settings().get("KillWait", ""))
        return float(seconds[0]) if seconds else 30.0


def parse_squeue(text: str, restarts: int, since: float = 0.0) -> JobInfo:
    """Read squeue's rows, one for each component of the job, as seen by attempt number `restarts`."""
    if not (rows := _rows(text)):
        return JobInfo(JobState.UNKNOWN)
    states = {_state(row, restarts, since) for row in rows}
    batch, requeueable = any(row[6] != "0" for row in rows), all(row[5] != "0" for row in rows)
    return JobInfo(
        state=next(state for state in JobState if state in states),
        end_time=min((float(row[2]) for row in rows if row[2].isdigit()), default=None),
        batch=batch,
        refusal=NOT_BATCH if not batch else "" if requeueable else NO_REQUEUE,
        was_preempted=any(row[1] == "PREEMPTED" or row[3].isdigit() for row in rows),
    )


def _rows(text: str) -> list[list[str]]:
    lines = (line for line in text.splitlines() if line.count("|") >= 8)
    return [[field.strip() for field in line.split("|")] for line in lines]


def _end_of_grace(text: str) -> float | None:
    """For a job with no time limit squeue shows no end, even in grace time. Its partition may tell."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    shown = run_command(["scontrol", "-o", "show", "partition", partition]).out if partition else ""
    grace_s = re.search(r" GraceTime=([1-9]\d*)", shown)
    return min(int(row[3]) for row in _rows(text) if row[3].isdigit()) + int(grace_s[1]) if grace_s else None


def _state(row: list[str], restarts: int, since: float) -> JobState:
    _, state, _, preempt_time, restart_count, _, _, reason = row[:8]
    if state in _QUEUED or (restart_count.isdigit() and int(restart_count) > restarts):
        return JobState.REQUEUED
    if state in _ALIVE:
        # Gang scheduling leaves PreemptTime set for good. Grace begins with its signal, give or take clocks.
        preempted = preempt_time.isdigit() and int(preempt_time) >= since - 120
        return JobState.PREEMPTED if preempted else JobState.RUNNING
    return JobState.TIME_LIMIT if state == "TIMEOUT" or reason == "TimeLimit" else JobState.CANCELLED
