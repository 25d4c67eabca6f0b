"""Which scheduler's job this process belongs to."""

from __future__ import annotations

from preempt._context import RunContext
from preempt._scheduler import Job
from preempt.slurm.job import Allocation


def current_job() -> Job | None:
    return None if RunContext.current().dry_run else Allocation.from_environment()
