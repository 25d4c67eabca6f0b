"""What the entries of a job's journal mean. `fold` goes through them, and builds the job's history.

A run's record knows only what has happened inside its guard. The history tells the rest: which runs are
unfinished, whether the job keeps ending without progress, which nodes have failed, and how far a chain has
come. Nothing here reads the disk. An entry of an unknown kind, or one that lacks a field, is skipped.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from preempt._job.state import start
from preempt._job.state.journal import Entry


@dataclasses.dataclass
class UnfinishedRun:
    """A run that the job has begun, and that a later start must find again."""

    dir: Path
    script: str
    holds_work: bool
    """The guard saves this run's work in `dir`. A script that saves by itself can do without the folder."""
    failed: bool = False
    """Its latest attempt has ended with an error."""


@dataclasses.dataclass
class Link:
    """One start of one job of a chain."""

    name: str
    """The job's id and restart count, as `identity.start_name` gives them."""
    job_id: str
    place: int
    """How many links came before this one."""
    began_at: float
    has_worked: bool = False
    """The link has run a command or a training. One that ends at once says nothing about the chain."""
    was_refused: bool = False
    """The link was a new submission of a finished chain. That says nothing about the chain either."""
    was_stopped: bool = False
    """The link has ended before its work was done, either to be continued or for good."""
    has_completed: bool = False
    """Slurm has confirmed that the link's whole batch script has ended with 0."""
    succeeded: set[str] = dataclasses.field(default_factory=set)
    """The digests of the commands that have ended with 0."""
    open_commands: set[str] = dataclasses.field(default_factory=set)
    """The names of the supervised commands that have begun, and have not ended with 0."""
    trained_at: float | None = None
    """When the last command ended in which a guard has finished its training."""

    @property
    def ran_to_its_end(self) -> bool:
        """Whether, as far as the journal shows, nothing has stopped the link and no command has failed."""
        return not self.was_stopped and not self.open_commands


def _nodes_by_start() -> dict[str, set[str]]:
    return collections.defaultdict(set)


@dataclasses.dataclass
class JobHistory:
    """All that the journal says about a job. A "start of a command" is a value of `Start.of_command`."""

    unfinished_runs: dict[str, UnfinishedRun] = dataclasses.field(default_factory=dict)
    """The runs that have begun and not finished, by their folders."""
    all_runs: set[str] = dataclasses.field(default_factory=set)
    """The folders of all runs that have begun."""
    has_had_a_guard: bool = False
    live_trainings: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """The attempts that a requeue must wait for, by their tokens."""
    stalled: dict[str, bool] = dataclasses.field(default_factory=dict)
    """For each start of a command that has ended with 75, oldest first: whether it has saved nothing new."""
    faults: dict[str, set[str]] = dataclasses.field(default_factory=_nodes_by_start)
    """For each start of a command, the nodes whose hardware has failed."""
    silences: dict[str, set[str]] = dataclasses.field(default_factory=_nodes_by_start)
    """For each start of a command, the nodes whose rank or task has vanished or fallen silent."""
    deaths: dict[str, set[str]] = dataclasses.field(default_factory=_nodes_by_start)
    """For each start of a command, the nodes on which a supervisor has seen a rank die."""
    requeue_was_declined: bool = False
    """A submitit task has said that the job must not be requeued."""
    links: dict[str, Link] = dataclasses.field(default_factory=dict)
    """The links of a chain by their names, oldest first."""
    chain_name: str | None = None
    """The job name that the links have."""
    submitter: str | None = None
    """The host and the session from which a person has last submitted the chain."""
    stop_for_good: Entry | None = None
    """The entry of the link that has stopped the chain, unless a person has submitted the chain since."""

    def stalls_before(self, now: start.Start) -> int:
        """Return how many starts in a row, up to the one before `now`, have saved no new step."""
        count = 0
        next_number = now.number
        for number in reversed(self.stalled):
            if start.slurm_count(number) > start.slurm_count(now.number):
                continue  # The links of a chain may overlap, so a later one may have ended already.
            if not start.repeats(now.number, number):
                continue  # This was another command of the job.
            # A start that Slurm has killed leaves no entry, and it may well have saved.
            a_start_is_missing = start.slurm_count(next_number) - start.slurm_count(number) > 1
            if a_start_is_missing or not self.stalled[number]:
                break
            count += 1
            next_number = number
        return count

    def faulty_nodes(self, now: start.Start) -> list[str]:
        """Return the nodes that the job should avoid after the failure of the start `now`."""
        nodes = self.faults[now.of_command] | self.silences[now.of_command]
        deaths = self.deaths[now.of_command]
        if len(deaths) == 1:  # Deaths on several nodes at once point at the network, or at the script.
            nodes |= deaths
        return sorted(nodes)


def fold(entries: Iterable[Entry]) -> JobHistory:
    """Build a job's history from the entries of its journal, which may come in any order."""
    history = JobHistory()
    ordered = sorted(entries, key=lambda entry: (start.slurm_count(entry["start"]), entry["at"]))
    for entry in ordered:
        _add_to_runs(history, entry)
        _add_to_endings(history, entry)
        _add_to_chain(history, entry)
    # These entries come last, because another node may have written them, and its clock may be behind.
    for entry in ordered:
        if entry["event"] == "training left":
            history.live_trainings.pop(entry.get("token", ""), None)
    return history


def _add_to_runs(history: JobHistory, entry: Entry) -> None:
    runs = history.unfinished_runs
    match entry:
        case {"event": "training", "token": token, "dir": _, "attempt": _, "process": _}:
            history.live_trainings[token] = entry
            history.has_had_a_guard = True
        case {"event": "run", "dir": folder, "script": script, "holds_work": holds_work}:
            runs[folder] = UnfinishedRun(Path(folder), script, holds_work)
            history.all_runs.add(folder)
            history.has_had_a_guard = True
        case {"event": "run failed", "dir": folder} if folder in runs:
            runs[folder].failed = True
        case {"event": "run finished", "dir": folder}:
            runs.pop(folder, None)


def _add_to_endings(history: JobHistory, entry: Entry) -> None:
    start_of_command = start.Start(None, entry["start"]).of_command
    match entry:
        case {"event": "cut short", "stalled": stalled}:  # The start has ended with 75, to be run again.
            history.stalled[start_of_command] = stalled
        case {"event": "faulty node", "node": node}:
            history.faults[start_of_command].add(node)
        case {"event": "silent node", "node": node}:
            history.silences[start_of_command].add(node)
        case {"event": "death", "node": node}:
            history.deaths[start_of_command].add(node)
        case {"event": "requeue declined"}:
            history.requeue_was_declined = True


def _add_to_chain(history: JobHistory, entry: Entry) -> None:
    link_name = entry["job"]
    match entry:
        case {"event": "link", "id": job_id, "name": job_name}:
            place = start.slurm_count(entry["start"])
            history.links.setdefault(link_name, Link(link_name, job_id, place, began_at=entry["at"]))
            history.chain_name = job_name
        case {"event": "submitted", "by": submitter}:
            history.submitter = submitter
            history.stop_for_good = None
        case {"event": "stopped for good", "id": _}:
            history.stop_for_good = entry
        case {"event": "link completed", "link": earlier_link} if earlier_link in history.links:
            history.links[earlier_link].has_completed = True
    if link_name in history.links:
        _add_to_link(history.links[link_name], entry)


def _add_to_link(link: Link, entry: Entry) -> None:
    """Note what an entry says about the link that has written it."""
    match entry:
        case {"event": "training"}:
            link.has_worked = True
        case {"event": "cut short" | "stopped for good"}:
            link.has_worked = True
            link.was_stopped = True
        case {"event": "link refused"}:
            link.was_refused = True
        case {"event": "command", "token": token}:
            link.has_worked = True
            link.open_commands.add(token)
        case {"event": "command succeeded", "token": token, "words": digest, "trained": trained}:
            link.succeeded.add(digest)
            link.open_commands.discard(token)
            if trained:
                link.trained_at = entry["at"]
