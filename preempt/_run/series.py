"""Which run belongs to a training: the one place where fingerprints decide about folders.

A series is the runs that a training could mean. In the job's folder, these are all unnamed runs of its
script. In the user's `dir`, they are that folder and the numbered ones that later trainings were given. The
order of the trainings suggests one folder, the *position*. That is only a guess, since a script may skip what
it has done, and a sweeper may pick other trials.

So a training takes the run with an equal identity and the nearest context. If there is none, it gets a new
folder, unless it would then leave an interrupted run of its job behind.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from preempt._context import RunContext
from preempt._log import log
from preempt._run import finished_marker, record, run_dir, texts
from preempt._run.fingerprint import SEED, SIZE, Fingerprint
from preempt._run.job_history import JobHistory, fold
from preempt._run.journal import Journal
from preempt._run.run_dir import IDENTITY, RunDir
from preempt._run.start import Start
from preempt._scheduler import Job
from preempt.config import Config
from preempt.errors import PreemptError

WAYS_OUT = "Give this training another dir or name. To go on from that run anyway, set on_change='continue'."
_TIME_STAMP = re.compile(r"\d\d[-:_]\d\d[-:_]\d\d|\d{8}")


@dataclasses.dataclass(frozen=True, eq=False)
class EarlierRun:
    dir: Path
    fingerprint: Fingerprint
    is_numbered: bool
    """We have made up its name, for a later training in one `dir`."""
    began_at: float
    latest: dict[str, Any]
    """The event with which its latest attempt began."""
    start: Start
    """The start of the job to which that attempt belongs."""
    is_finished: bool
    was_given_up: bool
    """It has failed, and the script or its user has moved on."""
    holds_work: bool

    @classmethod
    def read(cls, folder: Path) -> EarlierRun | None:
        stored, events = IDENTITY.read(folder), record.read(folder)
        starts = [event for event in events if event["event"] == "start"] or [{"at": 0.0}]
        has_checkpoints = any(folder.glob("step-*")) or any(folder.glob("rank-0/step-*"))
        if stored is None and not events:
            return None
        stored = stored or {}
        saves_itself = any(event["event"] == "own_save" or event.get("self_saved") for event in events)
        return cls(
            dir=folder,
            fingerprint=Fingerprint.read(stored),
            is_numbered=stored.get("numbered", False),
            began_at=starts[0]["at"],
            latest=starts[-1],
            start=Start(starts[-1].get("key"), starts[-1].get("start", "0")),
            is_finished=finished_marker.read(folder) is not None,
            was_given_up=_was_given_up(events),
            holds_work=has_checkpoints or saves_itself,
        )


def _was_given_up(events: list[dict[str, Any]]) -> bool:
    last = events[-1] if events else {}
    if last.get("outcome") != "failed" or last["comes_back"]:
        return False
    # An attempt that was refused, or has failed at once, leaves an interrupted run as it was.
    was_stopped = any(event["event"] == "stop" for event in events)
    return bool(last.get("progressed")) or not was_stopped


_finished_runs: dict[tuple[Start, str], EarlierRun] = {}
"""A job with many trainings would else read each of their folders for each training."""


def forget(folder: Path, job: Job | None) -> None:
    """The run in this folder is about to change."""
    _finished_runs.pop((run_dir.this_start(job), os.path.abspath(folder)), None)


def foresee(config: Config, job: Job | None) -> Path | None:
    """The likely folder of a program's first training, before anything but its command line is known."""
    position = run_dir.locate(config, job, run_dir.derived_name(f"{RunContext.current().scope}0"))
    if position is None:
        return None
    if position.dir.exists():
        return position.dir
    training = Fingerprint(arguments=texts.of_command_line(sys.argv[1:]), ranks=1)
    return Series(position, config, job).guess(training).dir


class Series:
    """The runs as they were when this object was made."""

    def __init__(self, position: RunDir, config: Config, job: Job | None) -> None:
        self._position, self._config, self._job = position, config, job
        self._start = run_dir.this_start(job)
        self._all = sorted(filter(None, map(self._read, self._folders())), key=lambda run: run.began_at)
        self._runs = [run for run in self._all if self._is_on_offer(run)]
        self._waiting = [run for run in self._runs if self._is_waiting(run)]
        """The runs that an earlier start of this job has left unfinished."""
        self.remark = ""
        """Why `choose` has passed over the run at the position, if it has."""

    def is_certain(self, guess: RunDir, *, is_a_trial: bool) -> bool:
        """Whether no fingerprint can lead away from `guess`: there is no run, or one that must be taken."""
        if not self._runs:
            return True
        may_leave = is_a_trial or self._config.abandon_unfinished
        return (
            self._runs == self._waiting and [run.dir for run in self._runs] == [guess.dir] and not may_leave
        )

    def choose(self, training: Fingerprint) -> RunDir:
        """The folder for the training with this fingerprint. Raises if no folder would be right."""
        run = self._nearest(training, [run for run in self._runs if self._may_take(run, training)])
        if run is None:
            return self._at(self._without_a_match(training))
        if run.is_finished:  # Another of the job's processes may have taken it since we read it.
            forget(run.dir, self._job)
            now = self._read(run.dir)
            if now is None or not self._is_on_offer(now):
                self._runs.remove(run)
                return self.choose(training)
        self._refuse_a_siblings_run(run, training)
        return self._at(run.dir)

    def guess(self, training: Fingerprint) -> RunDir:
        """As `choose`, for a training of which only the context is known yet."""
        try:
            return self.choose(training)
        except PreemptError:  # Its identity may settle it.
            return self._position

    def job_waits(self) -> bool:
        """Whether the job has an interrupted run, in this series or elsewhere."""
        return bool(self._waiting) or self._waits_elsewhere

    @functools.cached_property
    def _waits_elsewhere(self) -> bool:
        runs = (EarlierRun.read(note.dir) for note in self._history().unfinished_runs.values())
        return any(run is not None and self._is_waiting(run) for run in runs)

    def twin_of(self, training: Fingerprint) -> Path | None:
        """A run of this start that a later start could not tell from this training."""
        for run in self._all:
            then = run.fingerprint
            is_of_this_start = self._start.includes(run.start) and run not in self._runs
            if not (run.is_finished and then.ranks and is_of_this_start):
                continue
            differences = itertools.chain(then.argument_changes(training), then.identity_changes(training))
            if any(differences) or then.has_other_variables(training) or then.has_loaded_weights(training):
                continue
            return run.dir
        return None

    # Which runs there are.

    def _folders(self) -> Iterator[Path]:
        position = self._position
        yield position.dir
        if position.stem is not None and position.stem.parent.is_dir():
            home = position.stem.parent
            names = filter(re.compile(position.pattern).fullmatch, os.listdir(home))
            others = {position.first or position.dir, *(home / name for name in names)}
            yield from others - {position.dir}
        if not position.in_job_folder and not self._start.is_first and not position.dir.exists():
            yield from self._under_an_earlier_name()

    def _under_an_earlier_name(self) -> list[Path]:
        """The job's runs whose `dir` differs from this one only in a date, a node's name or the like."""
        steady = texts.steady_part(str(self._position.dir))
        if steady == str(self._position.dir):
            return []
        folders = self._history().all_runs - {str(self._position.dir)}
        return [Path(folder) for folder in folders if texts.steady_part(folder) == steady]

    def _history(self) -> JobHistory:
        return fold(Journal(self._job).read())

    def _read(self, folder: Path) -> EarlierRun | None:
        key = self._start, os.path.abspath(folder)
        run = _finished_runs.get(key) or EarlierRun.read(folder)
        if run is not None and run.is_finished and folder != self._position.dir:
            _finished_runs[key] = run
        return run

    def _is_on_offer(self, run: EarlierRun) -> bool:
        """Whether the run may still be meant, since no earlier training of this start has taken it."""
        position = self._position
        if run.dir == position.dir:  # This start may run a command again that has failed.
            return not position.is_derived or self._start.follows(run.start) or not run.is_finished
        if not run.fingerprint.ranks:
            return self._goes_by_order(run)
        if position.is_derived:
            return self._start.follows(run.start)
        is_in_a_pattern = run.dir != position.first and re.fullmatch(position.pattern, run.dir.name)
        has_the_users_name = is_in_a_pattern and not run.is_numbered
        return not (has_the_users_name or self._is_of_this_process(run))

    def _goes_by_order(self, run: EarlierRun) -> bool:
        """The same for a run that has no fingerprint, and is not at the position."""
        has_identity = bool(run.fingerprint.identity)
        return self._is_waiting(run) and (has_identity or not self._position.dir.exists())

    def _is_of_this_process(self, run: EarlierRun) -> bool:
        return bool(run.latest["at"] >= run_dir.first_guard_at())

    def _is_waiting(self, run: EarlierRun) -> bool:
        return self._start.follows(run.start) and not (run.is_finished or run.was_given_up)

    # Which one is meant.

    def _may_take(self, run: EarlierRun, training: Fingerprint) -> bool:
        then = run.fingerprint
        if self._position.stem is not None and bool(then.trial) != bool(training.trial):
            # Release 0.1 did not note for which trial a run was.
            return not (then.ranks or then.trial) and self._all == self._waiting == [run]
        if any(then.identity_changes(training)):
            return False
        return not (any(then.argument_changes(training)) and self._needs_equal_arguments(run))

    def _needs_equal_arguments(self, run: EarlierRun) -> bool:
        """Whether the training could be one that the job has never begun.

        While an interrupted run waits, the script has yet to come back to it, and begins nothing new.
        """
        if self._position.stem is None:
            return False
        if self._start.follows(run.start):
            return self._config.abandon_unfinished or not self.job_waits()
        return self._position.is_derived

    def _nearest(self, training: Fingerprint, runs: list[EarlierRun]) -> EarlierRun | None:
        if len(runs) < 2:
            return next(iter(runs), None)
        in_common = training.context_in_common(run.fingerprint for run in runs)
        most = max(map(len, in_common))
        nearest = [(run, names) for run, names in zip(runs, in_common, strict=True) if len(names) == most]
        first, its_names = nearest[0]
        for other, names in nearest[1:]:
            if names != its_names:
                raise PreemptError(
                    f"this training has {_some(its_names - names)} in common with the run in {first.dir}, "
                    f"but {_some(names - its_names)} with the run in {other.dir}. Give each training a name "
                    "of its own. With the name of one of these two folders, it goes on with that run."
                )
            differences = first.fingerprint.argument_changes
            if any(differences(other.fingerprint)) and any(differences(training)):
                return None  # These runs differ in an argument, and this training has a third value.

        def doubts(run: EarlierRun) -> tuple[bool, bool]:
            return run.fingerprint.has_loaded_weights(training), run.dir != self._position.dir

        return min((run for run, _ in nearest), key=doubts)

    def _without_a_match(self, training: Fingerprint) -> Path:
        here = next((run for run in self._runs if run.dir == self._position.dir), None)
        for run in self._waiting:
            if run.holds_work and self._must_go_on(run, training):
                return self._take_or_refuse(run, training)
        if here is not None and not (here.holds_work or self._position.is_derived):
            return here.dir
        if here is not None and not self._may_pass_over(here, training):
            return self._take_or_refuse(here, training)
        if here is not None:
            self.remark = f"{here.dir} holds another training ({changes(here.fingerprint, training)})"
        used = {run.dir for run in self._all}
        folders = itertools.chain([self._position.dir], self._position.in_order())
        return next(folder for folder in folders if folder not in used)

    def _must_go_on(self, run: EarlierRun, training: Fingerprint) -> bool:
        """Whether the job would lose this interrupted run if the training began a new one."""
        if self._config.abandon_unfinished:
            return False
        if not training.trial:
            return not run.fingerprint.trial
        parameters = run.fingerprint.trial
        return bool(parameters) and not any(Fingerprint(parameters).identity_changes(training))

    def _may_pass_over(self, run: EarlierRun, training: Fingerprint) -> bool:
        """Whether the training may begin beside the run at its position."""
        if self._position.is_derived or training.trial:
            return self._position.stem is not None
        is_ours = self._start.follows(run.start) or self._is_of_this_process(run)
        return is_ours and self._position.stem is not None and self._config.on_change != "continue"

    def _take_or_refuse(self, run: EarlierRun, training: Fingerprint) -> Path:
        then = run.fingerprint
        found = list(then.identity_changes(training))
        # A model that does not fit is refused when it is loaded, with the names of its tensors.
        is_left_to_loading = bool(found) and all(each.startswith(SIZE) for each in found)
        if is_left_to_loading or self._config.on_change == "continue":
            return run.dir
        if run not in self._waiting:
            raise another_training(run.dir, then, training)
        raise PreemptError(
            f"this job has left a run unfinished in {run.dir}, but has come back with another training: "
            f"{changes(then, training)}.{_hint_of_seed(then, training)} To go on from that run anyway, set "
            "on_change='continue'. If the job is meant to begin other trainings, set abandon_unfinished=true."
        )

    def _refuse_a_siblings_run(self, run: EarlierRun, training: Fingerprint) -> None:
        """The jobs of a sweep or an array are meant to differ. Only equal tasks may share a run."""
        context, job = RunContext.current(), self._job
        if _are_siblings(context.sweep, run.latest.get("sweep") or "", "/"):
            raise PreemptError(
                f"{run.dir} holds the run of job {run_dir.number_in_sweep(run.latest['sweep'])} of this "
                "sweep, and this job would go on from its weights. Put the swept values in dir, or set it in "
                "the config as preempt.dir, which gives each job a subfolder."
            )
        task = run.latest.get("job") or ""
        if job is None or context.link or self._config.on_change == "continue":
            return
        change = next(run.fingerprint.argument_changes(training), None)
        if _are_siblings(job.id, task, "_") and change and run.holds_work:
            raise PreemptError(
                f"{run.dir} holds the run of array task {task}, and {change}. Put $SLURM_ARRAY_TASK_ID in "
                "dir. If the tasks are meant to continue one training, set chain=true."
            )

    def _at(self, folder: Path) -> RunDir:
        if folder == self._position.dir:
            return self._position
        return dataclasses.replace(self._position, dir=folder, resume_with=str(folder))

    # Runs that are elsewhere.

    def refuse_to_start_over(self, where: RunDir) -> None:
        """A requeued job that begins a new run must not have lost an interrupted one."""
        if not run_dir.restart_number(self._job) or any(run.dir == where.dir for run in self._all):
            return
        may_abandon = self._config.abandon_unfinished
        for note in self._history().unfinished_runs.values():
            # A script may remove the folder of a training that it has given up.
            is_wanted = note.script == run_dir.script() and not (may_abandon or note.failed)
            if not (note.holds_work and (is_wanted or note.dir == where.dir)):
                continue
            run = EarlierRun.read(note.dir)
            if run is None:
                raise PreemptError(
                    f"this job was requeued, but its run {note.dir} is gone, and it would train from zero. "
                    "The folder may be on a node's own disk, on a file system that is not mounted, or moved. "
                    "Put it back, or set dir to a folder that all nodes share. To start over, submit a new "
                    "job."
                )
            is_elsewhere = all(each.dir != run.dir for each in self._all)
            if is_elsewhere and self._is_waiting(run) and not run.fingerprint.trial:
                self._refuse_a_new_name(run, where)

    def _refuse_a_new_name(self, run: EarlierRun, where: RunDir) -> None:
        finding = f"this job was requeued, but its run {where.dir} is new, while {run.dir} is unfinished."
        if where.in_job_folder and run.dir.parent == where.dir.parent:
            raise PreemptError(
                f"{finding} Its name probably differs on each start, and it would train from zero. Give it a "
                f"fixed name, such as PREEMPT_NAME={run.dir.name} to go on with that run. If the job is "
                "meant to begin other trainings, set abandon_unfinished=true."
            )
        if (
            any(map(_TIME_STAMP.search, set(where.dir.parts) - set(run.dir.parts)))
            and not where.in_job_folder
        ):
            raise PreemptError(
                f"{finding} Its dir has the time in it, and it would train from zero. "
                "Leave dir unset, or give it a fixed one, such as that run's to go on with it."
            )
        if not where.in_job_folder:  # The job may only be taking its trainings in another order.
            log.warning("%s If they are one training, it now starts from zero: give it a fixed dir.", finding)


def another_training(folder: Path, then: Fingerprint, now: Fingerprint) -> PreemptError:
    return PreemptError(
        f"{folder} holds the run of another training: {changes(then, now)}.{_hint_of_seed(then, now)} "
        f"{WAYS_OUT}"
    )


def changes(then: Fingerprint, now: Fingerprint) -> str:
    found = list(then.identity_changes(now)) or list(then.argument_changes(now))
    return "; ".join(found[:3]) or "only one of the two is a sweeper's trial"


def _hint_of_seed(then: Fingerprint, now: Fingerprint) -> str:
    has_other_data = any(change.startswith("the data") for change in then.identity_changes(now))
    if not has_other_data or SEED in now.identity or then.initial_seed in (None, now.initial_seed):
        return ""
    return (
        " If the script makes or splits its data with torch's generator and sets no seed, begin it with "
        f"torch.manual_seed({then.initial_seed}), which is the seed that this run had."
    )


def _some(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:3])


def _are_siblings(one: str, other: str, separator: str) -> bool:
    return bool(one) and one != other and one.partition(separator)[0] == other.partition(separator)[0]
