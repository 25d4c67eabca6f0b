"""What the entries of a job's journal mean. `fold` turns them into the job's history, and reads no disk.

A run's record knows only what happened inside its guard. The history tells the rest.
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
    dir: Path
    script: str
    holds_work: bool
    """The guard saves this run's work in `dir`. A script that saves by itself can do without the folder."""
    failed: bool = False


@dataclasses.dataclass
class Link:
    """One start of one job of a chain."""

    name: str
    job_id: str
    place: int
    began_at: float
    has_worked: bool = False
    """A link that ends at once says nothing about how far the chain has come."""
    was_refused: bool = False
    """Nor does a new submission of a finished chain."""
    was_cut_short: bool = False
    has_completed: bool = False
    """Slurm has confirmed that its whole script ended well."""
    succeeded: set[str] = dataclasses.field(default_factory=set)
    """Digests of the commands that have ended with 0."""
    open_commands: set[str] = dataclasses.field(default_factory=set)
    """The supervised commands that have begun, and have not ended with 0."""
    trained_at: float | None = None
    """When the last command in which a guard finished has ended."""

    @property
    def is_whole(self) -> bool:
        return not self.was_cut_short and not self.open_commands


@dataclasses.dataclass
class JobHistory:
    unfinished_runs: dict[str, UnfinishedRun] = dataclasses.field(default_factory=dict)
    all_runs: set[str] = dataclasses.field(default_factory=set)
    has_had_a_guard: bool = False
    live_trainings: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """The attempts that a requeue must wait for, by their tokens."""
    stalled: dict[str, bool] = dataclasses.field(default_factory=dict)
    """For each start of a command that was cut short, oldest first: whether it has saved nothing new."""
    faults: dict[str, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    """For each start of a command, the nodes whose hardware has failed."""
    silences: dict[str, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    """The same for the nodes whose rank or task has vanished or fallen silent."""
    deaths: dict[str, set[str]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    """The same for the nodes on which a supervisor has seen a rank die."""
    requeue_was_declined: bool = False
    links: dict[str, Link] = dataclasses.field(default_factory=dict)
    """Those of a chain, oldest first."""
    chain_name: str | None = None
    submitter: str | None = None
    """The host and the session from which a person has last submitted the chain."""
    stop_for_good: Entry | None = None

    def stalls_before(self, now: start.Start) -> int:
        """How many starts in a row, up to the one before `now`, have saved no new step."""
        count, later = 0, now.number
        for number in reversed(self.stalled):
            is_later = start.slurm_count(number) > start.slurm_count(now.number)  # Links may overlap.
            if is_later or not start.repeats(now.number, number):
                continue
            # A start that Slurm has killed leaves no entry, and may well have saved.
            is_a_gap = start.slurm_count(later) - start.slurm_count(number) > 1
            if is_a_gap or not self.stalled[number]:
                break
            count, later = count + 1, number
        return count

    def faulty_nodes(self, now: start.Start) -> list[str]:
        deaths = self.deaths[now.of_command]
        # Deaths on several nodes at once point at the network, or at the script.
        lone_death = deaths if len(deaths) == 1 else set()
        return sorted(self.faults[now.of_command] | self.silences[now.of_command] | lone_death)


def fold(entries: Iterable[Entry]) -> JobHistory:
    history = JobHistory()
    ordered = sorted(entries, key=lambda entry: (start.slurm_count(entry["start"]), entry["at"]))
    for entry in ordered:
        _add_to_runs(history, entry)
        _add_to_endings(history, entry)
        _add_to_chain(history, entry)
    # Another node may have written this, and its clock may be behind.
    for entry in ordered:
        if entry["event"] == "training left":
            history.live_trainings.pop(entry.get("token", ""), None)
    return history


def _add_to_runs(history: JobHistory, entry: Entry) -> None:
    runs = history.unfinished_runs
    match entry:
        case {"event": "training", "token": token, "dir": _, "attempt": _, "process": _}:
            history.live_trainings[token], history.has_had_a_guard = entry, True
        case {"event": "run", "dir": folder, "script": script, "holds_work": holds_work}:
            runs[folder], history.has_had_a_guard = UnfinishedRun(Path(folder), script, holds_work), True
            history.all_runs.add(folder)
        case {"event": "run failed", "dir": folder} if folder in runs:
            runs[folder].failed = True
        case {"event": "run finished", "dir": folder}:
            runs.pop(folder, None)


def _add_to_endings(history: JobHistory, entry: Entry) -> None:
    command = start.Start(None, entry["start"]).of_command
    match entry:
        case {"event": "cut short", "stalled": stalled}:
            history.stalled[command] = stalled
        case {"event": "faulty node", "node": node}:
            history.faults[command].add(node)
        case {"event": "silent node", "node": node}:
            history.silences[command].add(node)
        case {"event": "death", "node": node}:
            history.deaths[command].add(node)
        case {"event": "requeue declined"}:
            history.requeue_was_declined = True


def _add_to_chain(history: JobHistory, entry: Entry) -> None:
    match entry:
        case {"event": "link", "id": job_id, "name": name}:
            place = start.slurm_count(entry["start"])
            history.links.setdefault(entry["job"], Link(entry["job"], job_id, place, entry["at"]))
            history.chain_name = name
        case {"event": "submitted", "by": submitter}:
            history.submitter, history.stop_for_good = submitter, None
        case {"event": "stopped for good", "id": _}:
            history.stop_for_good = entry
        case {"event": "link completed", "link": name} if name in history.links:
            history.links[name].has_completed = True
    if link := history.links.get(entry["job"]):
        _add_to_link(link, entry)


def _add_to_link(link: Link, entry: Entry) -> None:
    match entry:
        case {"event": "training"}:
            link.has_worked = True
        case {"event": "cut short" | "stopped for good"}:
            link.has_worked = link.was_cut_short = True
        case {"event": "link refused"}:
            link.was_refused = True
        case {"event": "command", "token": token}:
            link.has_worked = True
            link.open_commands.add(token)
        case {"event": "command succeeded", "token": token, "words": words, "trained": trained}:
            link.succeeded.add(words)
            link.open_commands.discard(token)
            link.trained_at = entry["at"] if trained else link.trained_at
