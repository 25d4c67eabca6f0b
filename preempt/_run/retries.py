"""What the starts of a job leave each other about `preempt run --retry`, as empty files in the job's folder.

All is in their names, so that one listing reads them.
"""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote, unquote

from preempt._run import run_dir
from preempt._scheduler import Job
from preempt._threads import Timebox

_disk = Timebox()


class Marks:
    """One folder of marks. A mark that cannot be written or read is left out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, *parts: object) -> None:
        def touch() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "@".join(quote(str(part), safe="") for part in parts)).touch()

        _disk.run(touch)

    def read(self, kind: str) -> list[list[str]]:
        """The other parts of each mark whose first part is `kind`."""
        rows = (name.split("@") for name in _disk.run(lambda: os.listdir(self.folder)) or ())
        return [[unquote(part) for part in rest] for first, *rest in rows if first == kind]


def _of_job(job: Job) -> Marks:
    return Marks((run_dir.job_folder(job) or run_dir.slurm_folder(job)) / ".retries")


def of_round(job: Job) -> Marks:
    """Where the tasks of this step meet, once this run of their command has ended."""
    return Marks(_of_job(job).folder / f"{job.id}-{job.step}-{run_dir.start_tag(job)}")


def note_retry(job: Job) -> None:
    _of_job(job).add("retried", f"{job.id}.{job.restarts}", run_dir.restart_number(job))


def in_earlier_starts(job: Job) -> int:
    """With these, a run's restart number never goes down."""
    return sum(start != f"{job.id}.{job.restarts}" for start, _ in _of_job(job).read("retried"))


def note_faulty_node(job: Job, node: str) -> None:
    """For whoever requeues the job, which may be a supervisor on another node."""
    _of_job(job).add("fault", job.id, run_dir.start_tag(job), node)


def note_death(job: Job, node: str) -> None:
    """A supervisor sees its rank die well before ranks on other nodes can tell which one is missing."""
    _of_job(job).add("death", job.id, run_dir.start_tag(job), node)


def faulty_nodes(job: Job) -> list[str]:
    this = [job.id, run_dir.start_tag(job)]
    faults, deaths = (
        {node for *start, node in _of_job(job).read(kind) if start == this} for kind in ("fault", "death")
    )
    # Deaths on several nodes at once point at the network, or at the script.
    return sorted(faults | deaths if len(deaths) == 1 else faults)
