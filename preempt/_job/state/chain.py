"""Jobs of one user that follow one another under one name and submit folder, as the starts of one run.

The chain's folder stands in for the job's, and a link's place in the chain for its restart count. All else
then treats the next link as it would a requeued job, and the links share one journal.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from preempt._base import this_rank
from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job, JobSubmission
from preempt._job.state import run_dir
from preempt._job.state.job import current_job
from preempt._job.state.job_history import JobHistory, Link, fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt.errors import PreemptError

_LINKS_OF_0_2 = ".links"
"""Release 0.2 kept a file for each link there. Its runs name those links, so ours must come after them."""
_SCRIPT_TAIL_S = 60.0
"""How long a link's script may go on after its command, if the scheduler no longer knows."""


def is_link(job: Job | None) -> bool:
    return job is not None and RunContext.current().link == run_dir.start_name(job)


def join() -> None:
    """Make this process, and those that it starts, a link of its job's chain. Once is enough."""
    job = current_job()
    if job is None or is_link(job) or not job.is_batch():
        return
    try:
        folder = _choose_folder(job)
    except OSError as error:
        raise _unwritable(job.submit_dir / run_dir.RUNS) from error
    links, name = _enter(job, folder).links, run_dir.start_name(job)
    if name in links:
        place = links[name].place
    elif links:
        place = max(link.place for link in links.values()) + 1
    else:
        place = len(list(folder.glob(f"{_LINKS_OF_0_2}/[0-9]*")))
    os.environ.update(RunContext.current().to_env(place=place, link=name))
    if name not in links and this_rank.likely_rank() == 0:
        if not _journal(job).add("link", id=job.id, name=job.name):
            raise _unwritable(folder)
        if place == 0:
            _note_submitter(job)


def _choose_folder(job: Job) -> Path:
    """`<name>-chain`, unless that could be another chain's. Then it has a digest of the name and the user."""
    plain = job.submit_dir / run_dir.RUNS / f"{run_dir.folder_prefix(job.name)}chain"
    own = plain.with_name(f"{plain.name}-{run_dir.tag(job.name, str(os.getuid()))}")
    if not own.is_dir() and (run_dir.tidy(job.name) == job.name or (plain / _LINKS_OF_0_2).is_dir()):
        plain.mkdir(parents=True, exist_ok=True)
        if plain.stat().st_uid == os.getuid() and _enter(job, plain).chain_name in (None, job.name):
            return plain
    own.mkdir(parents=True, exist_ok=True)
    return own


def _enter(job: Job, folder: Path) -> JobHistory:
    os.environ.update(RunContext.current().to_env(root=str(folder)))
    return _history(job)


def _unwritable(folder: Path) -> PreemptError:
    return PreemptError(
        f"a chain keeps its journal in {folder}, which cannot be written. Submit from a folder that can."
    )


def _journal(job: Job) -> Journal:
    return Journal(job, is_patient=True)  # A link that missed an entry would take the wrong place.


def _history(job: Job) -> JobHistory:
    return fold(_journal(job).read())


def _earlier_links(job: Job, history: JobHistory) -> list[Link]:
    return [link for link in history.links.values() if link.place < run_dir.slurm_restarts(job)]


def _last_at_work(job: Job, history: JobHistory) -> Link | None:
    at_work = [link for link in _earlier_links(job, history) if link.has_worked and not link.was_refused]
    return at_work[-1] if at_work else None


@functools.cache
def _submission(job: Job, other: str = "") -> JobSubmission | None:
    """Cached, because each of a script's finished trainings wants to know."""
    return job.submission(other)


def _note_submitter(job: Job) -> None:
    submission = _submission(job)
    _journal(job).add("submitted", by=submission and submission.by)


def _is_a_new_submission(job: Job, history: JobHistory, ended_at: float) -> bool:
    """Whether a person has submitted this job since the chain ended, and neither before nor a link did."""
    if (submission := _submission(job)) is None or submission.at < int(ended_at):
        return False
    if submission.by == history.submitter:
        return True
    for before in _earlier_links(job, history)[-1:]:
        if (of_before := _submission(job, before.job_id)) and of_before.ended_at:
            return submission.at > of_before.ended_at
        ended_at = max(ended_at, before.began_at)
    return submission.at > ended_at + _SCRIPT_TAIL_S


def stays_stopped(job: Job) -> str | None:
    """Why this link must end at once, if the chain was stopped for good. A new submission goes on with it."""
    history = _history(job)
    stop = history.stop_for_good
    if stop is None or stop["id"] == job.id:
        return None

    def goes_on() -> bool:
        if is_new := _is_a_new_submission(job, history, stop["at"]):
            _note_submitter(job)
        return is_new

    if answer_once(_journal(job), "whether the stopped chain goes on", goes_on):
        return None
    return f"job {stop['id']} has stopped the chain for good, so this link ends. To go on, submit anew"


def has_finished(job: Job, words: str) -> bool:
    """Whether it is certain that a command has nothing to do. Raises if a person has submitted the job since.

    `words` is the command's digest. The link before must have run it, and have trained to the end. Slurm must
    confirm that this link has completed, since the rest of a script that was cut short may need what
    the commands leave on the node's own disk.
    """
    history = _history(job)
    last = _last_at_work(job, history)
    if last is None or last.trained_at is None or not last.is_whole or words not in last.succeeded:
        return False
    trained_at = last.trained_at

    def judge() -> dict[str, Any]:
        is_new = _is_a_new_submission(job, history, trained_at)
        if not last.has_completed:
            if not ((of_last := _submission(job, last.job_id)) and of_last.has_completed):
                return {"finished": False}
            _journal(job).add("link completed", link=last.name)
        return {"finished": True, "new": is_new}

    answer = answer_once(_journal(job), "whether the chain has finished", judge)
    if answer.get("new"):
        raise _finished_before(job)
    return bool(answer["finished"])


def refuse_if_fresh(job: Job, finished_at: float) -> None:
    """For rank 0 of a guard whose run has finished. A new chain of that name would pass for finished."""
    history = _history(job)
    last = _last_at_work(job, history)
    if (last is None or last.is_whole) and _is_a_new_submission(job, history, finished_at):
        _journal(job).add("link refused")
        raise _finished_before(job)


def _finished_before(job: Job) -> PreemptError:
    return PreemptError(
        f"a chain named {job.name!r} had finished before this job was submitted, so this one would train "
        f"nothing. Give it another --job-name, or move {run_dir.job_folder(job)} away."
    )
