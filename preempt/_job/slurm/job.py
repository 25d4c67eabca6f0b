"""The Slurm job that this process belongs to: what its variables say, and what `squeue` says.

A signal does not tell why it was sent. A SIGTERM may mean a preemption, the time limit or `scancel`, and only
the first two should lead to a requeue. So we ask `squeue`, and turn its answer into a `JobState`.

We use `squeue` and not `scontrol show job`, because the latter prints job names and comments unescaped, so
that its output cannot be parsed safely.
"""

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
from typing import Any, NamedTuple

from preempt._base import process_info
from preempt._base.scheduler import USUAL_KILL_WAIT_S, Job, JobInfo, JobState, JobSubmission, RequeueResult
from preempt._job.slurm import client, next_start
from preempt._job.slurm.client import Reply, cluster_settings, has_never_answered, run_command
from preempt._job.slurm.requeue import NO_REQUEUE, NOT_BATCH, requeue_job

# The columns that we ask `squeue` for. ":|" prints a whole field, and ends it with "|".
_STATE_COLUMNS = "JobId:|,State:|,EndTime:|,PreemptTime:|,RestartCnt:|,Requeue:|,BatchFlag:|,Reason:|"
_IDENTITY_COLUMNS = "JobId:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,RestartCnt:|,BatchFlag:|"
_SUBMISSION_COLUMNS = "SubmitTime:|,AllocNodes:|,AllocSID:|,EndTime:|,State:|,PreemptTime:|"

_ALIVE_STATES = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "RESIZING", "CONFIGURING")
_QUEUED_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")
_CLOCK_SKEW_S = 120
"""How far we allow the clocks of the controller and of this node to differ."""


@dataclasses.dataclass(frozen=True)
class Allocation(Job):
    """A Slurm job. `Job` describes the fields and methods that have no docstring here."""

    own_id: str = ""
    """`SLURM_JOB_ID`, which Slurm sets anew for every job. In an array, `id` differs from it."""
    batch: bool | None = None
    """Whether the job was submitted with `sbatch`. None if the environment does not tell."""
    step_node_list: str = ""
    """The nodes of this step, in Slurm's short form, such as "n[1-4]"."""

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> Allocation | None:
        """Return the job as its variables describe it, or None outside a job. See `is_in_doubt`."""
        own_id = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
        if not own_id:
            return None
        job_id, name = _id_and_name(env, own_id)
        step_env = env
        if _is_in_the_batch_script(env.get("SLURM_TASK_PID", ""), own_id):
            # The batch script is no step. Any variables of a step come from the task that submitted this job.
            step_env = {}
        return cls(
            id=job_id,
            name=name or "job",
            submit_dir=Path(env.get("SLURM_SUBMIT_DIR") or Path.cwd()),
            restarts=_count(env.get("SLURM_RESTART_COUNT", ""), default=0),
            nodes=env.get("SLURM_JOB_NODELIST", ""),
            first_end_time=_timestamp(env.get("SLURM_JOB_END_TIME", "")),
            step=step_env.get("SLURM_STEP_ID", ""),
            tasks=_count(step_env.get("SLURM_STEP_NUM_TASKS", ""), default=1),
            own_id=own_id,
            batch=True if env.get("ENVIRONMENT") == "BATCH" else None,
            step_node_list=step_env.get("SLURM_STEP_NODELIST", ""),
        )

    @property
    def is_in_doubt(self) -> bool:
        """Whether the variables may mislead, so that `ask_for_facts` is needed.

        A job inherits the variables of the job that submits it. An array's id or a restart count may thus be
        those of the other job. Or the variables may not say whether this is a batch job.
        """
        may_be_inherited = self.id != self.own_id or self.restarts > 0
        return may_be_inherited or self.batch is None

    def ask_for_facts(self) -> dict[str, Any]:
        """Return the true values of the fields `id`, `restarts` and `batch`, or {} if Slurm does not tell."""
        reply = _squeue(self.own_id, _IDENTITY_COLUMNS)
        if reply.silent:  # The controller is busy just as a large array starts.
            reply = _squeue(self.own_id, _IDENTITY_COLUMNS)

        # One task of an array has the id of the whole array, and so gets the rows of all tasks.
        for line in reply.out.splitlines():
            match _fields(line):
                case [self.own_id, array_id, task, het_leader, restarts, batch_flag, ""] if (
                    restarts.isdigit()
                ):
                    # A heterogeneous job goes by the id of its first component.
                    plain_id = het_leader if _count(het_leader, default=0) else self.own_id
                    is_a_later_component = plain_id != self.own_id
                    return {
                        "id": f"{array_id}_{task}" if task.isdigit() else plain_id,
                        # Slurm raises its count as it preempts, and that can happen right after this start.
                        "restarts": min(int(restarts), self.restarts),
                        "batch": batch_flag != "0" or is_a_later_component,
                    }
        return {}

    def prepare(self) -> int | None:
        return client.prepare()

    def is_batch(self) -> bool:
        if self.batch is not None:
            return self.batch
        # Slurm could not be asked, so we guess. These are the usual names of interactive jobs.
        return self.restarts > 0 or self.name not in ("interactive", "bash")

    def step_nodes(self) -> list[str]:
        return next_start.hosts(self.step_node_list)

    def query(self, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
        reply = self._ask_for_state(patience_s)
        if not reply.ok:
            return JobInfo(JobState.UNKNOWN, silent=reply.silent)
        info = parse_squeue(reply.out, self.restarts, since)
        if info.state is JobState.PREEMPTED and info.end_time is None:
            return dataclasses.replace(info, end_time=_end_of_grace_time(reply.out))
        return info

    def _ask_for_state(self, patience_s: float) -> Reply:
        """Run `squeue`. Try again once after any error, and for `patience_s` if the controller is silent."""
        patient_until = time.monotonic() + _useful_patience_s(patience_s)
        for tries in itertools.count(1):
            reply = run_command(_squeue_command(self.id, _STATE_COLUMNS), timeout_s=5)
            is_hopeless = reply.missing or "Invalid job id" in reply.err
            if reply.ok or is_hopeless:
                break
            may_answer_later = reply.silent and time.monotonic() < patient_until
            if tries >= 2 and not may_answer_later:
                break
            time.sleep(min(0.5 * tries, 5))
        return reply

    def requeue(self, state: JobState, patience_s: float = 0.0) -> RequeueResult:
        return requeue_job(self, state, _useful_patience_s(patience_s))

    def exclude(self, nodes: Sequence[str]) -> str:
        return next_start.exclude(self.id, self.nodes, nodes)

    def restore_time_limit(self) -> str:
        return next_start.restore_time_limit(self.id)

    def submission(self, other: str = "") -> JobSubmission | None:
        reply = _squeue(other or self.id, _SUBMISSION_COLUMNS)
        first_line = reply.out.partition("\n")[0]
        match _fields(first_line):
            case [submit_time, host, session, end_time, state, preempt_time, ""] if submit_time.isdigit():
                return JobSubmission(
                    at=float(submit_time),
                    by=f"{host}|{session}",
                    ended_at=_timestamp(end_time),
                    has_completed=state == "COMPLETED" and not preempt_time.isdigit(),
                )
        return None

    def kill_wait_s(self) -> float:
        seconds = re.match(r"\d+", cluster_settings().get("KillWait", ""))
        return float(seconds[0]) if seconds else USUAL_KILL_WAIT_S


# Reading the environment


def _id_and_name(env: Mapping[str, str], own_id: str) -> tuple[str, str | None]:
    """Return the id under which this job, and nothing else, is queried and requeued, and the job's name."""
    name = env.get("SLURM_JOB_NAME")
    component_ids = [value for key, value in env.items() if key.startswith("SLURM_JOB_ID_HET_GROUP_")]
    if own_id in component_ids:  # A heterogeneous job goes by its first component.
        return env["SLURM_JOB_ID_HET_GROUP_0"], env.get("SLURM_JOB_NAME_HET_GROUP_0", name)
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        # The bare job id would do, except that one array task shares it with the whole array.
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}", name
    return own_id, name


@functools.cache
def _is_in_the_batch_script(task_pid: str, job_id: str) -> bool:
    """Whether this process belongs to the batch script itself, and not to a step that `srun` has started."""
    with contextlib.suppress(OSError, ValueError):
        # A task's parent is a slurmstepd, whose title names its step, as in "slurmstepd: [812.batch]".
        parent = process_info.stat(int(task_pid))[3]
        return f"[{job_id}.batch" in Path(f"/proc/{parent}/cmdline").read_text(errors="replace")
    return False


def _count(text: str, *, default: int) -> int:
    return int(text) if text.isdigit() else default


def _timestamp(text: str) -> float | None:
    """Return a time in seconds since 1970, or None where Slurm prints a word such as "N/A"."""
    return float(text) if text.isdigit() else None


# Asking squeue


class _SqueueRow(NamedTuple):
    """One line of `squeue` with `_STATE_COLUMNS`. A heterogeneous job has a line for each component."""

    job_id: str
    state: str
    end_time: str
    preempt_time: str
    restart_count: str
    requeue_flag: str
    batch_flag: str
    reason: str


def _squeue_command(job_id: str, columns: str) -> list[str]:
    return ["squeue", "-h", "-t", "all", "-j", job_id, "-O", columns]


def _squeue(job_id: str, columns: str) -> Reply:
    return run_command(_squeue_command(job_id, columns))


def _useful_patience_s(patience_s: float) -> float:
    """Do not wait for a controller that has never answered here. A container may have no way to it."""
    return 0 if has_never_answered() else patience_s


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.split("|")]


def _state_rows(text: str) -> list[_SqueueRow]:
    """Parse the output of `squeue`, and skip any other line, such as a site's banner."""
    columns = len(_SqueueRow._fields)
    return [_SqueueRow(*_fields(line)[:columns]) for line in text.splitlines() if line.count("|") >= columns]


def parse_squeue(text: str, restarts: int, since: float = 0.0) -> JobInfo:
    """Turn the output of `squeue` into what it means for the start that has the restart count `restarts`.

    A preemption well before the time `since` is not counted.
    """
    rows = _state_rows(text)
    if not rows:
        return JobInfo(JobState.UNKNOWN)

    refusal = ""
    if all(row.batch_flag == "0" for row in rows):
        refusal = NOT_BATCH
    elif any(row.requeue_flag == "0" for row in rows):
        refusal = NO_REQUEUE
    states = [_state_of(row, restarts, since) for row in rows]
    end_times = [float(row.end_time) for row in rows if row.end_time.isdigit()]
    return JobInfo(
        state=min(states, key=list(JobState).index),  # `JobState` lists the states by their priority.
        end_time=min(end_times, default=None),
        refusal=refusal,
        was_preempted=any(row.state == "PREEMPTED" or row.preempt_time.isdigit() for row in rows),
    )


def _state_of(row: _SqueueRow, restarts: int, since: float) -> JobState:
    if row.state in _QUEUED_STATES:
        return JobState.REQUEUED
    if row.restart_count.isdigit() and int(row.restart_count) > restarts:
        return JobState.REQUEUED  # Slurm already counts the next start, while it still ends this one.
    if row.state in _ALIVE_STATES:
        # Gang scheduling leaves PreemptTime set for good, so an old time means nothing. Grace time begins
        # with the signal that has made us ask.
        is_in_grace_time = row.preempt_time.isdigit() and int(row.preempt_time) >= since - _CLOCK_SKEW_S
        return JobState.PREEMPTED if is_in_grace_time else JobState.RUNNING
    if row.state == "TIMEOUT" or row.reason == "TimeLimit":
        return JobState.TIME_LIMIT
    return JobState.CANCELLED


def _end_of_grace_time(squeue_text: str) -> float | None:
    """Work out when a preempted job ends, from the `GraceTime` of its partition.

    For a job that has no time limit, `squeue` shows no end time, even in grace time.
    """
    partition = os.environ.get("SLURM_JOB_PARTITION")
    if not partition:
        return None
    shown = run_command(["scontrol", "--all", "-o", "show", "partition", partition]).out
    grace_s = re.search(r" GraceTime=([1-9]\d*)", shown)
    if not grace_s:
        return None
    preempt_times = [int(row.preempt_time) for row in _state_rows(squeue_text) if row.preempt_time.isdigit()]
    return min(preempt_times) + int(grace_s[1])
