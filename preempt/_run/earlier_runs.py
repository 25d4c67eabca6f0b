"""The runs that a job has left so far, read from their folders, and the one that a training should take."""

from __future__ import annotations

import dataclasses
import itertools
import re
from pathlib import Path

from preempt._run import finished_marker, matching, record, run_dir, run_dir_checks
from preempt._run.matching import EarlierRun, RunState
from preempt._run.origin import Facts, Kind, RunOrigin
from preempt._run.run_dir import RunDir
from preempt._run.start import Start
from preempt._scheduler import Job


class Series:
    """The runs of one command in one job, whose derived names differ only in their numbers."""

    def __init__(self, position: RunDir, job: Job | None) -> None:
        self._position, self._job = position, job
        self.runs: list[EarlierRun] = []
        """Those that this start of the job may yet come to, oldest first."""
        self._has_skipped = False
        start = run_dir.this_start(job)
        if not position.series or (start.is_first and not position.dir.exists()):
            return
        folders = [each for each in position.dir.parent.glob("*") if re.fullmatch(position.series, each.name)]
        for run, is_taken in _read(folders, start):
            if is_taken and (run.name != position.dir.name or run.state is RunState.FINISHED):
                if run.origin.position not in ("", run.name) and Kind.TRIAL not in run.origin.first:
                    self._has_skipped = True  # The script has passed over the finished runs before this one.
                    self.runs = [each for each in self.runs if each.state is RunState.WAITING]
            else:
                self.runs.append(run)

    @property
    def is_in_doubt(self) -> bool:
        """Whether any but the run at the position could be meant, or that one could be over."""
        return self._has_skipped or any(
            run.name != self._position.dir.name or run.state is not RunState.WAITING for run in self.runs
        )

    def choose(self, facts: Facts, *, abandon: bool) -> tuple[RunDir, str]:
        """The folder for the training with these facts, and any doubt about it."""
        position = self._position.dir
        is_new = not self._has_skipped and all(run.name != position.name for run in self.runs)
        if is_new and not (self.runs and Kind.TRIAL in facts):
            return self._position, ""
        waiting = run_dir_checks.waiting_runs(position.parent.glob("*"), self._job)
        found = matching.match(facts, position.name, self.runs, job_waits=any(waiting), abandon=abandon)
        if found.name is None:
            stem = re.sub(r"-run\d+$", "", position.name)
            names = itertools.chain([position.name], (f"{stem}-run{n}" for n in itertools.count(2)))
            folder = next(itertools.filterfalse(run_dir_checks.holds_a_run, map(position.with_name, names)))
            doubt = found.doubt and f"{found.doubt}. So it starts from zero, in {folder}"
        else:
            folder = position.with_name(found.name)
            doubt = found.doubt and f"this training is taken for the one in {folder}, but {found.doubt}"
        return dataclasses.replace(self._position, dir=folder, resume_with=str(folder)), doubt


def better_fit(folder: Path, facts: Facts, method: str, job: Job | None) -> Path | None:
    """Among the numbered folders that a callback's trainings get in one `dir`, a better one than `folder`."""
    stem = re.sub(r"-\d+$", "", folder.name)
    numbered = [*folder.glob(f"{method}-*"), *folder.parent.glob("*-*")]
    folders = [each for each in numbered if re.fullmatch(rf"({method}|{re.escape(stem)})-\d+", each.name)]
    start, here = run_dir.this_start(job), EarlierRun(folder.name, RunState.FINISHED, RunOrigin.read(folder))
    for other in folders if here.origin.seen else ():
        for run, is_taken in _read([other], start):
            if not is_taken and other != folder and matching.fits_better(facts, run, here):
                return other
    return None


def _read(folders: list[Path], start: Start) -> list[tuple[EarlierRun, bool]]:
    """This job's runs, oldest first, each with whether this start has come to it."""
    found = []
    for folder in folders:
        events = record.read(folder)
        if starts := [each for each in events if each["event"] == "start" and each.get("key") == start.key]:
            origin, marked = RunOrigin.read(folder), finished_marker.read(folder)
            is_taken = start.includes(marked[0] if marked else Start(start.key, origin.start))
            has_failed = is_taken and events[-1].get("outcome") == "failed"
            state = RunState.FINISHED if marked else RunState.FAILED if has_failed else RunState.WAITING
            found.append((starts[0]["at"], EarlierRun(folder.name, state, origin), is_taken))
    return [(run, is_taken) for _, run, is_taken in sorted(found, key=lambda row: row[0])]
