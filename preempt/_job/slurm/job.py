"""The job that this process belongs to, and what Slurm says of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from preempt._base import process_info
from preempt._base.scheduler import USUAL_KILL_WAIT_S, Job, JobInfo, JobState, JobSubmission, RequeueResult
from preempt._job.slurm import next_start
from preempt._job.slurm.client import cluster_settings, is_out_of_reach, prepare, run_command
from preempt._job.slurm.requeue import NO_REQUEUE, NOT_BATCH, requeue_job

# `scontrol show job` would do, except that it prints job names and comments unescaped.
_FIELDS = "JobId:|,State:|,EndTime:|,PreemptTime:|,RestartCnt:|,Requeue:|,BatchFlag:|,Reason:|"
_ALIVE = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING")
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")


@dataclasses.dataclass(frozen=True)
class Allocation(Job):
    """A Slurm job."""

    own_id: str = ""
    """`SLURM_JOB_ID`, which no job inherits. In an array, `id` differs from it."""
    batch: bool | None = None
    """None if the environment does not tell."""
    step_node_list: str = ""

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> Allocation | None:
        """The job as its variables describe it. See `is_in_doubt`."""
        job_id = own_id = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
        if not job_id or not own_id:
            return None
        name = env.get("SLURM_JOB_NAME")
        if own_id in (value for key, value in env.items() if key.startswith("SLURM_JOB_ID_HET_GROUP_")):
            job_id, name = env["SLURM_JOB_ID_HET_GROUP_0"], env.get("SLURM_JOB_NAME_HET_GROUP_0", name)
        elif env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
            # The bare job id would do, except that one task shares it with the whole array.
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        restarts, end_time = env.get("SLURM_RESTART_COUNT", ""), env.get("SLURM_JOB_END_TIME", "")
        of_step = {} if _is_in_the_batch_script(env.get("SLURM_TASK_PID", ""), own_id) else env
        tasks = of_step.get("SLURM_STEP_NUM_TASKS", "")
        return cls(
            id=job_id,
            name=name or "job",
            submit_dir=Path(env.get("SLURM_SUBMIT_DIR") or Path.cwd()),
            restarts=int(restarts) if restarts.isdigit() else 0,
            nodes=env.get("SLURM_JOB_NODELIST", ""),
            first_end_time=float(end_time) if end_time.isdigit() else None,
            step=of_step.get("SLURM_STEP_ID", ""),
            tasks=int(tasks) if tasks.isdigit() else 1,
            own_id=own_id,
            batch=True if env.get("ENVIRONMENT") == "BATCH" else None,
            step_node_list=of_step.get("SLURM_STEP_NODELIST", ""),
        )

    @property
    def is_in_doubt(self) -> bool:
        """Whether the variables may be those of the job that submitted this one, or leave something open."""
        return self.id != self.own_id or self.restarts > 0 or self.batch is None

    def ask_for_facts(self) -> dict[str, Any]:
        """The true values of the fields that may be in doubt. Nothing if Slurm cannot be asked."""
        fields = "JobId:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,RestartCnt:|,BatchFlag:|"
        command = ["squeue", "-h", "-t", "all", "-j", self.own_id, "-O", fields]
        if (reply := run_command(command)).silent:  # The controller is busy just as a large array starts.
            reply = run_command(command)
        for row in reply.out.splitlines():  # One task of an array gets the rows of all.
            match [field.strip() for field in row.split("|")]:
                case [self.own_id, array, task, leader, restarts, batch, ""] if restarts.isdigit():
                    single_id = leader if leader.isdigit() and int(leader) else self.own_id
                    return {
                        "id": f"{array}_{task}" if task.isdigit() else single_id,
                        # Slurm raises its count as it preempts, when this start may only just have begun.
                        "restarts": min(int(restarts), self.restarts),
                        "batch": batch != "0" or single_id != self.own_id,
                    }
        return {}

    def prepare(self) -> int | None:
        return prepare()

    def is_batch(self) -> bool:
        if self.batch is None:
            return self.restarts > 0 or self.name not in ("interactive", "bash")
        return self.batch

    def step_nodes(self) -> list[str]:
        return next_start.hosts(self.step_node_list)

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
        fields = "SubmitTime:|,AllocNodes:|,AllocSID:|,EndTime:|,State:|,PreemptTime:|"
        reply = run_command(["squeue", "-h", "-t", "all", "-j", other or self.id, "-O", fields])
        match [field.strip() for field in reply.out.partition("\n")[0].split("|")]:
            case [at, host, session, end, state, preempted_at, ""] if at.isdigit():
                has_completed = state == "COMPLETED" and not preempted_at.isdigit()
                ended_at = float(end) if end.isdigit() else None
                return JobSubmission(float(at), f"{host}|{session}", ended_at, has_completed)
        return None

    def kill_wait_s(self) -> float:
        seconds = re.match(r"\d+", cluster_settings().get("KillWait", ""))
        return float(seconds[0]) if seconds else USUAL_KILL_WAIT_S


@functools.cache
def _is_in_the_batch_script(task_pid: str, job_id: str) -> bool:
    """There, the variables of a step can only be those of the task that submitted this job."""
    with contextlib.suppress(OSError, ValueError):
        slurmstepd = process_info.stat(int(task_pid))[3]
        return f"[{job_id}.batch" in Path(f"/proc/{slurmstepd}/cmdline").read_text(errors="replace")
    return False


def parse_squeue(text: str, restarts: int, since: float = 0.0) -> JobInfo:
    """Read squeue's rows, one for each component of the job, as seen by attempt number `restarts`."""
    if not (rows := _rows(text)):
        return JobInfo(JobState.UNKNOWN)
    states = {_state(row, restarts, since) for row in rows}
    batch, requeueable = any(row[6] != "0" for row in rows), all(row[5] != "0" for row in rows)
    return JobInfo(
        state=next(state for state in JobState if state in states),
        end_time=min((float(row[2]) for row in rows if row[2].isdigit()), default=None),
        refusal=NOT_BATCH if not batch else "" if requeueable else NO_REQUEUE,
        was_preempted=any(row[1] == "PREEMPTED" or row[3].isdigit() for row in rows),
    )


def _rows(text: str) -> list[list[str]]:
    lines = (line for line in text.splitlines() if line.count("|") >= 8)
    return [[field.strip() for field in line.split("|")] for line in lines]


def _end_of_grace(text: str) -> float | None:
    """For a job with no time limit squeue shows no end, even in grace time. Its partition may tell."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    shown = run_command(["scontrol", "--all", "-o", "show", "partition", partition]).out if partition else ""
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
