"""Finds the Slurm job that this process belongs to, and lets all of its tasks share one query about it.

This is the only module through which the core of the library reaches `_job/slurm/`.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any

from preempt._base.launch_context import RunContext, slurm_variables
from preempt._base.scheduler import Job, JobInfo, JobState
from preempt._job.slurm.job import Allocation
from preempt._job.state import identity
from preempt._job.state.file_names import tag
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once

_SAME_MOMENT_S = 3.0
"""For this long, the job's state as one task has learned it is good enough for the other tasks."""


def current_job() -> Job | None:
    """Return the Slurm job of this process. The result is None outside Slurm, and in a dry run.

    A job inherits the variables of the job that submits it. Where that could mislead us, we ask Slurm. One
    task asks for all tasks of its step, and the processes that they start inherit the answer.
    """
    context = RunContext.current()
    if context.dry_run:
        return None
    from_variables = Allocation.from_environment(slurm_variables())
    if from_variables is None or not from_variables.is_in_doubt:
        return from_variables

    facts = context.job_facts
    if facts is None:
        facts = _ask_for_facts(from_variables)
        os.environ.update(context.to_env(job_facts=facts))
    return dataclasses.replace(from_variables, **facts)


@functools.cache
def _ask_for_facts(job: Allocation) -> dict[str, Any]:
    """Like `job.ask_for_facts`, but only one process of the step calls Slurm."""
    is_alone = job.tasks == 1 and "WORLD_SIZE" not in os.environ
    if is_alone:
        return job.ask_for_facts()
    # If the restart count is inherited, two starts can look like the same one, and the second would read the
    # first one's answer. So the question includes values that differ, such as the port of their srun.
    slurm = slurm_variables()
    launch = tag(
        slurm.get("SLURM_JOB_START_TIME", ""),
        slurm.get("SLURM_SRUN_COMM_PORT", ""),
        os.environ.get("TORCHELASTIC_RUN_ID", ""),
    )
    question = f"which job {job.own_id} is, in step {job.step} ({launch})"
    return dict(answer_once(Journal(job), question, job.ask_for_facts))


def question_of_step(job: Job, topic: str) -> str:
    """Return a `question` for `answer_once` that is the same in all tasks of this step, and nowhere else."""
    command = RunContext.current().command
    start = identity.this_start(job).number
    return f"{topic}, for command {command} in step {job.step} of start {start}"


def shared_query(job: Job, topic: str, since: float = 0.0, patience_s: float = 0.0) -> JobInfo:
    """Like `job.query`, for a moment at which all tasks want to know. One of them asks for all.

    Tasks share an answer if they give the same `topic` within a few seconds. No task has to take part.
    """

    def ask() -> dict[str, Any]:
        return vars(job.query(since, patience_s))

    question = question_of_step(job, f"the job's state {topic}")
    answer = answer_once(Journal(job), question, ask, fresh_s=_SAME_MOMENT_S)
    return JobInfo(**{**answer, "state": JobState(answer["state"])})
