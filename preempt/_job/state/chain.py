"""Chains: several jobs that follow one another, and count as the starts of one job.

Some clusters forbid requeues, so users submit several jobs in a row instead. The jobs of one user, with one
name and one submit folder, form a *chain*, and each of them is a *link*. The chain's folder stands in for the
job's folder, and a link's place in the chain stands in for its restart count. All other code then treats the
next link just like a requeued job, and the links share one journal.

The hard part is what a link should do once the chain has finished or was cancelled. A link that was already
waiting in the queue should end quietly. But a job that a person has submitted since then is meant to train.
`_is_a_new_submission` tells the two apart.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from preempt._base import this_rank
from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job, JobSubmission
from preempt._job.state import identity
from preempt._job.state.file_names import tag, tidy
from preempt._job.state.job import current_job
from preempt._job.state.job_history import JobHistory, Link, fold
from preempt._job.state.journal import Journal
from preempt._job.state.turns import answer_once
from preempt.errors import PreemptError

_LINKS_OF_0_2 = ".links"
"""Release 0.2 kept a file for each link in this folder. Its runs name those links, so ours follow them."""
_SCRIPT_TAIL_S = 60.0
"""How long we assume that a link's script has gone on after its command, if Slurm no longer knows."""


def is_link(job: Job | None) -> bool:
    """Whether this process has joined a chain, or has been started by one that has."""
    return job is not None and RunContext.current().link == identity.start_name(job)


# Joining


def join() -> None:
    """Make this process, and those that it starts, a link of its job's chain.

    Every task calls this. A second call does nothing, and so does a call outside a batch job. Raises
    `PreemptError` if the chain's folder cannot be written.
    """
    job = current_job()
    if job is None or is_link(job) or not job.is_batch():
        return
    try:
        folder = _choose_folder(job)
    except OSError as error:
        raise _unwritable_error(job.submit_dir / identity.RUNS) from error

    links = _switch_to_folder(job, folder).links
    name = identity.start_name(job)
    place = _place_of(name, links, folder)
    os.environ.update(RunContext.current().to_env(place=place, link=name))

    if name not in links and this_rank.likely_rank() == 0:
        was_written = _journal(job).add("link", id=job.id, name=job.name)
        if not was_written:
            raise _unwritable_error(folder)
        if place == 0:
            _note_submitter(job)


def _choose_folder(job: Job) -> Path:
    """Make and return the chain's folder.

    That is `<name>-chain`, unless it could belong to another user, or to another job name that gives the
    same file name. In that case the folder's name ends with a digest of the job's name and the user.
    """
    plain = job.submit_dir / identity.RUNS / f"{identity.folder_prefix(job.name)}chain"
    with_digest = plain.with_name(f"{plain.name}-{tag(job.name, str(os.getuid()))}")
    if not with_digest.is_dir() and _take_plain_folder(job, plain):
        return plain
    with_digest.mkdir(parents=True, exist_ok=True)
    return with_digest


def _take_plain_folder(job: Job, folder: Path) -> bool:
    """Make the folder with no digest if this chain may have it, and return whether it is this chain's."""
    name_is_unchanged = tidy(job.name) == job.name
    if not name_is_unchanged and not (folder / _LINKS_OF_0_2).is_dir():
        return False
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        return False
    return _switch_to_folder(job, folder).chain_name in (None, job.name)


def _switch_to_folder(job: Job, folder: Path) -> JobHistory:
    """Use `folder` as the job's folder from now on, and return the history in its journal."""
    os.environ.update(RunContext.current().to_env(root=str(folder)))
    return _history(job)


def _place_of(name: str, links: dict[str, Link], folder: Path) -> int:
    """Return how many links come before the one called `name`."""
    if name in links:  # Rank 0, or an earlier command of this job, has joined already.
        return links[name].place
    if links:
        return max(link.place for link in links.values()) + 1
    return len(list(folder.glob(f"{_LINKS_OF_0_2}/[0-9]*")))


def _unwritable_error(folder: Path) -> PreemptError:
    return PreemptError(
        f"a chain keeps its journal in {folder}, which cannot be written. Submit from a folder that can."
    )


# Whether this link has anything to do


def stays_stopped(job: Job) -> str | None:
    """If an earlier link has stopped the chain for good, return the message with which this link ends.

    The result is None if the link should run. That includes a job that a person has submitted after the stop.
    All tasks that call this get the same answer.
    """
    history = _history(job)
    stop = history.stop_for_good
    if stop is None or stop["id"] == job.id:
        return None

    def goes_on() -> bool:
        is_new = _is_a_new_submission(job, history, stop["at"])
        if is_new:
            _note_submitter(job)  # This entry lifts the stop for the later links too.
        return is_new

    if answer_once(_journal(job), "whether the stopped chain goes on", goes_on):
        return None
    return f"job {stop['id']} has stopped the chain for good, so this link ends. To go on, submit a new job"


def has_finished(job: Job, command_digest: str) -> bool:
    """Whether it is certain that a command has nothing to do, so that this link can skip it.

    An earlier link must have run the same command, and must have trained to the end. Slurm must also confirm
    that this earlier link has completed its whole script. If it has not, the rest of the script must still
    run, and may need the files that the commands leave on the node's own disk.

    All tasks that call this get the same answer. Raises `PreemptError` if a person has submitted this job
    after the chain had finished.
    """
    history = _history(job)
    last = _last_link_that_worked(job, history)
    if last is None or last.trained_at is None:
        return False
    if not last.ran_to_its_end or command_digest not in last.succeeded:
        return False
    trained_at = last.trained_at

    def ask_slurm() -> dict[str, Any]:
        is_new = _is_a_new_submission(job, history, trained_at)
        if not last.has_completed:
            last_submission = _submission(job, last.job_id)
            if last_submission is None or not last_submission.has_completed:
                return {"finished": False}
            _journal(job).add("link completed", link=last.name)  # Slurm soon forgets a job that has ended.
        return {"finished": True, "new": is_new}

    answer = answer_once(_journal(job), "whether the chain has finished", ask_slurm)
    if answer.get("new"):
        raise _already_finished_error(job)
    return bool(answer["finished"])


def refuse_new_submission(job: Job, finished_at: float) -> None:
    """Raise `PreemptError` if a person has submitted this job after its run had finished.

    Rank 0 of a guard calls this when it finds a finished run. Without the error, a new experiment under an
    old job name would train nothing, and would still look like a success.
    """
    history = _history(job)
    last = _last_link_that_worked(job, history)
    if last is not None and not last.ran_to_its_end:
        return  # The chain has other work left.
    if _is_a_new_submission(job, history, finished_at):
        _journal(job).add("link refused")
        raise _already_finished_error(job)


def _is_a_new_submission(job: Job, history: JobHistory, ended_at: float) -> bool:
    """Whether a person has submitted this job after the chain's work had ended, at `ended_at`.

    That is not so for a job that was waiting by then, nor for one that a link's script has submitted.
    """
    submission = _submission(job)
    if submission is None or submission.at < int(ended_at):  # Slurm's times are whole seconds.
        return False
    if submission.by == history.submitter:
        return True  # It comes from the same shell as the first link.

    # It may come from the script of the link before, unless that script had ended by then.
    earlier_links = _earlier_links(job, history)
    if earlier_links:
        link_before = earlier_links[-1]
        its_submission = _submission(job, link_before.job_id)
        if its_submission is not None and its_submission.ended_at:
            return submission.at > its_submission.ended_at
        ended_at = max(ended_at, link_before.began_at)
    return submission.at > ended_at + _SCRIPT_TAIL_S


def _already_finished_error(job: Job) -> PreemptError:
    return PreemptError(
        f"a chain named {job.name!r} had finished before this job was submitted, so this one would train "
        f"nothing. Give it another --job-name, or move {identity.job_folder(job)} away."
    )


# The chain's journal, and Slurm


def _journal(job: Job) -> Journal:
    return Journal(job, is_patient=True)  # A link that missed an entry would take the wrong place.


def _history(job: Job) -> JobHistory:
    return fold(_journal(job).read())


def _earlier_links(job: Job, history: JobHistory) -> list[Link]:
    return [link for link in history.links.values() if link.place < identity.slurm_restarts(job)]


def _last_link_that_worked(job: Job, history: JobHistory) -> Link | None:
    for link in reversed(_earlier_links(job, history)):
        if link.has_worked and not link.was_refused:
            return link
    return None


@functools.cache
def _submission(job: Job, other: str = "") -> JobSubmission | None:
    """Like `job.submission`. It is cached because each finished training of a script wants to know."""
    return job.submission(other)


def _note_submitter(job: Job) -> None:
    """Write down that a person has submitted this job, and from where."""
    submission = _submission(job)
    _journal(job).add("submitted", by=submission.by if submission else None)
