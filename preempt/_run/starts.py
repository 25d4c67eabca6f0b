"""What each start of a job did, as empty files in the job's folder, for the starts after it.

A run's record knows only what happened inside its guard. These marks tell the rest: whether starts keep
ending with nothing new saved, and whether one has been completed. Any number of nodes write them, and all
is in their names, so that one listing reads them. A mark that cannot be written or read only errs toward
running the job again.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from preempt._log import log
from preempt._run import chain, run_dir
from preempt._run.files import once
from preempt._scheduler import Job
from preempt._threads import Timebox

_REQUEUED, _STALLED, _DONE, _TRAINED = "requeued", "stalled", "done", "trained"
# These differ from one start to the next, and do not make a command another one.
_VOLATILE = re.compile(
    r"^(_|SLURM|SRUN|PMI|OMPI|MASTER_|XDG_|KRB5|SSH_|DBUS_|SHLVL|OLDPWD)|HOST|TMP|_PORT|_ADDR|DEVICE"
)
_disk = Timebox()


def _folder(job: Job | None) -> Path | None:
    return root / ".starts" if (root := run_dir.job_folder(job)) else None


def _names(folder: Path) -> set[str]:
    return set(_disk.run(lambda: os.listdir(folder)) or ())


def _mark(folder: Path, name: str) -> bool:
    """Returns False if the mark was there already."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note_requeue(job: Job | None, *, stalled: bool) -> None:
    """This start is cut short. It has `stalled` if it counts toward the cap on starts that save nothing."""
    if folder := _folder(job):
        name = f"{run_dir.restart_number(job)}.{_STALLED if stalled else _REQUEUED}"
        _disk.run(lambda: _mark(folder, name))


def stalls(job: Job | None) -> int:
    """How many starts in a row before this one have stalled."""
    restart, folder = run_dir.restart_number(job), _folder(job)
    names = _names(folder) if folder and restart else set()
    return next(count for count in itertools.count() if f"{restart - count - 1}.{_STALLED}" not in names)


def was_cut_short(job: Job) -> bool:
    """Whether the start before this one was."""
    folder, last = _folder(job), run_dir.restart_number(job) - 1
    return bool(folder and {f"{last}.{_STALLED}", f"{last}.{_REQUEUED}"} & _names(folder))


class CommandMarks:
    """One task's run of a supervised command. A script may run the same one several times."""

    def __init__(self, job: Job, task: int, argv: Sequence[str]) -> None:
        self._job, self._task, self.folder = job, task, run_dir.slurm_folder(job) / ".starts"
        settings = sorted(
            f"{name}={value}" for name, value in os.environ.items() if not _VOLATILE.search(name)
        )
        self._start, self._is_link = job.restarts, chain.is_link(job)
        if self._is_link:  # Each has the environment of its own submission.
            self._start, self.folder, settings = (
                run_dir.restart_number(job),
                chain.folder(job) / ".starts",
                [],
            )
        key = run_dir.tag(*argv, *settings)

        def begin() -> str:
            turns = (f"{key}-{turn}" for turn in itertools.count())
            return next(each for each in turns if _mark(self.folder, f"{self._start}.{each}.{task}"))

        self._which = _disk.run(begin)
        self._name = f"{self._start}.{self._which}.{task}"

    def note_success(self, *, trained: bool) -> None:
        """It has exited 0. It has `trained` if a guard in it has finished."""
        if self._which is not None:
            _disk.run(lambda: _mark(self.folder, f"{self._name}.{_TRAINED if trained else _DONE}"))

    def skips(self) -> bool:
        """Whether the command must not run again. If so, the first task says it."""
        completed = self.was_completed()
        if completed and self._is_link:
            trained = (path.stat().st_mtime for path in self.folder.glob(f"*.{self._which}.*.{_TRAINED}"))
            chain.refuse_if_fresh(self._job, max(trained))
            if self._task == 0:
                log.info(
                    "the chain has finished, so this link skips its command. Its runs are in %s",
                    self.folder.parent,
                )
        elif completed and self._task == 0:
            text = "job %s has finished already, so this command is skipped. To run it again, remove %s"
            log.info(text, self._job.id, self.folder)
        return completed

    def was_completed(self) -> bool:
        """Whether it has trained to its end in an earlier start in which nothing was cut short."""
        names = _names(self.folder) if self._start else set()
        earlier = {name for name in names if int(name.partition(".")[0]) < self._start}
        # The names of what was cut short have no successor: a requeue's, and a command's that only began.
        open_ends = (
            name
            for name in earlier
            if not name.endswith((_DONE, _TRAINED))
            and not {f"{name}.{_DONE}", f"{name}.{_TRAINED}"} & earlier
        )
        cut_short = {name.partition(".")[0] for name in open_ends}
        parts = (name.split(".") for name in earlier if name.endswith(_TRAINED))
        completed = {which for start, which, *_ in parts if start not in cut_short}
        if not completed:
            return False
        # All tasks of a step must agree, or some would wait for the others for ever.
        marker = run_dir.requeue_marker(self._job, f"skip-{self._job.step}") if self._job.step else None
        return bool(once(marker, lambda: {"skip": self._which in completed})["skip"])
