"""Which Slurm job this process belongs to, and the questions that all of the job's tasks have about it."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any

from preempt._base.launch_context import RunContext, slurm_variables
from preempt._base.scheduler import Job, JobInfo, JobState
from preempt._job.slurm.job import Allocation
from preempt._job.state import run_dir
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once

_SAME_MOMENT_S = 3.0


def current_job() -> Job | None:
    """A job inherits the variables of the job that submits it. Where that could mislead, Slurm is asked.

    It is asked once for all tasks of a step, and the processes that they start inherit the answer.
    """
    context = RunContext.current()
    claimed = None if context.dry_run else Allocation.from_environment(slurm_variables())
    if claimed is None or not claimed.is_in_doubt:
        return claimed
    facts = context.job_facts
    if facts is None:
        facts = _confirm(claimed)
        os.environ.update(context.to_env(job_facts=facts))
    return dataclasses.replace(claimed, **facts)


@functools.cache
def _confirm(claimed: Allocation) -> dict[str, Any]:
    if claimed.tasks == 1 and "WORLD_SIZE" not in os.environ:
        return claimed.ask_for_facts()
    # With an inherited restart count, two starts can claim to be the same one. Their srun's port differs.
    slurm = slurm_variables()
    launch = [slurm.get(name, "") for name in ("SLURM_JOB_START_TIME", "SLURM_SRUN_COMM_PORT")]
    launch.append(os.environ.get("TORCHELASTIC_RUN_ID", ""))
    question = f"which job {claimed.own_id} is, in step {claimed.step} ({run_dir.tag(*launch)})"
    return dict(answer_once(Journal(claimed), question, claimed.ask_for_facts))


def question_of_step(job: Job, topic: str) -> str:
    """Names a question that the tasks of one step share, for `answer_once`."""
    command, start = RunContext.current().command, run_dir.this_start(job).number
    return f"{topic}, for command {command} in step {job.step} of start {start}"


def shared_query(job: Job, topic: str, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
    """As `job.query`, for a moment at which all tasks want to know. One of them asks for all."""

    def ask() -> dict[str, Any]:
        return vars(job.query(since, patience_s))

    question = question_of_step(job, f"the job's state {topic}")
    answer = answer_once(Journal(job), question, ask, fresh_s=_SAME_MOMENT_S)
    return JobInfo(**{**answer, "state": JobState(answer["state"])})
