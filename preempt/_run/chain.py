"""Jobs that follow one another under one name and submit folder, as the starts of one run.

The chain's folder stands in for the job's, and a link's place in the chain for its restart count. All else
then treats the next link as it would a requeued job. Each link leaves a file in `.links`, whose time gives
its place.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from preempt._context import RunContext
from preempt._run import run_dir
from preempt._run.files import once, read_json, write_json
from preempt._run.job import current_job
from preempt._scheduler import Job
from preempt._threads import Timebox
from preempt.errors import PreemptError

_STOPPED = ".stopped-for-good"
_SCRIPT_TAIL_S = 60.0
"""How long a link's script may go on after its command, if the scheduler no longer knows."""


def _name(job: Job) -> str:
    return f"{job.id}.{job.restarts}"


def folder(job: Job) -> Path:
    return job.submit_dir / run_dir.RUNS / f"{run_dir.folder_prefix(job.name)}chain"


def _links(job: Job) -> list[Path]:
    """Oldest first, up to this one."""
    found = sorted((path.stat().st_mtime_ns, path) for path in (folder(job) / ".links").iterdir())
    paths = [path for _, path in found]
    return paths[: paths.index(folder(job) / ".links" / _name(job)) + 1]


def is_link(job: Job | None) -> bool:
    return job is not None and RunContext.current().link == _name(job)


def join() -> None:
    """Make this process, and those that it starts, a link of its job's chain. Once is enough."""
    job, context = current_job(), RunContext.current()
    if job is None or is_link(job) or not job.is_batch():
        return
    try:
        (links := folder(job) / ".links").mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (links / _name(job)).touch(exist_ok=False)
        place = len(_links(job)) - 1
    except OSError as error:
        raise PreemptError(
            f"a chain keeps its links in {folder(job)}, which cannot be written: {error.strerror}. Submit "
            "from a folder that can."
        ) from None
    # The restart number adds the job's own count.
    os.environ.update(context.to_env(root=str(folder(job)), restarts=place - job.restarts, link=_name(job)))
    if not place:
        _once(job, "first", lambda: _note_submitter(job))


def _once(job: Job, question: str, work: Any) -> dict[str, Any]:
    """All ranks must come to one answer, and only one of them may ask the scheduler."""
    return once(run_dir.requeue_marker(job, f"chain-{question}"), work)


def _note_submitter(job: Job) -> dict[str, Any]:
    submission = job.submission()
    write_json(folder(job) / ".submitter", {"by": submission and submission.by})
    return {}


def note_stop(job: Job | None) -> None:
    if job is not None and is_link(job):
        Timebox().run(lambda: write_json(folder(job) / _STOPPED, {"job": job.id}))


def _began_after(job: Job, ended_at: float) -> bool:
    """Whether a person has submitted this job since the chain ended, and neither before nor a link did."""
    if (submission := job.submission()) is None or submission.at < int(ended_at):
        return False
    if submission.by == (read_json(folder(job) / ".submitter") or {}).get("by"):
        return True
    before = _links(job)[-2:][0]
    last = job.submission(before.name.rpartition(".")[0])
    return submission.at > (
        (last and last.ended_at) or max(ended_at, before.stat().st_mtime) + _SCRIPT_TAIL_S
    )


def stays_stopped(job: Job) -> str | None:
    """Why this link must end at once, if the chain was stopped for good. A new submission goes on with it."""
    path = folder(job) / _STOPPED

    def judge() -> dict[str, Any]:
        if not (stop := read_json(path)) or stop["job"] == job.id:
            return {}
        if not _began_after(job, path.stat().st_mtime):
            return stop
        _note_submitter(job)
        path.unlink()
        return {}

    if stop := _once(job, "stopped", judge):
        return f"job {stop['job']} has stopped the chain for good, so this link ends. To go on, submit anew"
    return None


def refuse_if_fresh(job: Job, finished_at: float) -> None:
    """The chain has finished. A new one under its name would pass for finished too."""

    def judge() -> dict[str, Any]:
        return {"fresh": _began_after(job, finished_at)}

    if _once(job, "fresh", judge)["fresh"]:
        raise PreemptError(
            f"a chain named {job.name!r} had finished before this job was submitted, so this one would train "
            f"nothing. Give it another --job-name, or move {folder(job)} away."
        )
