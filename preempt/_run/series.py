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
from collections.abc import Iterator
from pathlib import Path

from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job
from preempt._job.state import run_dir
from preempt._job.state.job_history import JobHistory, fold
from preempt._job.state.journal import Journal
from preempt._job.state.run_dir import RunDir
from preempt._job.state.start import Start
from preempt._run import refusals, steady, texts
from preempt._run.earlier_run import EarlierRun
from preempt._run.fingerprint import SEED, SIZE, Fingerprint
from preempt.config import Config
from preempt.errors import PreemptError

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
        self._waiting = [run for run in self._runs if run.waits_for(self._start)]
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
        refusals.of_a_siblings_run(run, training, self._job, self._config)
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
        return any(run is not None and run.waits_for(self._start) for run in runs)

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
        if not position.is_derived and not self._start.is_first and not position.dir.exists():
            yield from self._under_an_earlier_name()

    def _under_an_earlier_name(self) -> list[Path]:
        """The job's runs whose path differs from this one only in a date, a node's name or the like."""
        names = steady.earlier_names_of(str(self._position.dir))
        if names is None:
            return []
        folders = self._history().all_runs - {str(self._position.dir)}
        return [Path(folder) for folder in folders if names.fullmatch(steady.part_of(folder))]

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
        is_in_the_users_dir = position.stem is not None and run.dir.parent == position.stem.parent
        if position.is_derived or not (is_in_the_users_dir or run.dir == position.first):
            return self._start.follows(run.start)
        has_the_users_name = run.dir != position.first and not run.is_numbered
        if has_the_users_name:  # It may be this folder under an earlier name.
            return self._start.follows(run.start) and not re.fullmatch(position.pattern, run.dir.name)
        return not self._is_of_this_process(run)

    def _goes_by_order(self, run: EarlierRun) -> bool:
        """The same for a run that has no fingerprint, and is not at the position."""
        has_identity = bool(run.fingerprint.identity)
        return run.waits_for(self._start) and (has_identity or not self._position.dir.exists())

    def _is_of_this_process(self, run: EarlierRun) -> bool:
        return bool(run.latest["at"] >= run_dir.first_guard_at())

    # Which one is meant.

    def _may_take(self, run: EarlierRun, training: Fingerprint) -> bool:
        then = run.fingerprint
        if self._position.stem is not None and bool(then.trial) != bool(training.trial):
            # Release 0.1 did not note for which trial a run was.
            return not (then.ranks or then.trial) and self._all == self._waiting == [run]
        if any(then.identity_changes(training)):
            return False
        if self._start.follows(run.start) and then.has_other_hyperparameters(training):
            return False
        # Several commands with one `dir` go on with one run, so there only the script can begin another.
        is_in_a_dir = not self._position.is_derived and run.dir == self._position.dir
        changes = then.argument_changes(training, only_the_scripts=is_in_a_dir)
        return not (any(changes) and self._needs_equal_arguments(run))

    def _needs_equal_arguments(self, run: EarlierRun) -> bool:
        """Whether the training could be one that the job has never begun.

        While an interrupted run waits, the script has yet to come back to it, and begins nothing new.
        """
        if self._position.stem is None and run.dir == self._position.dir:  # The user has named this very run.
            return False
        if self._start.follows(run.start):
            return self._config.abandon_unfinished or not self.job_waits()
        # A new job may change the arguments of its trainings, but it comes to them in the same order.
        later_runs = (other for other in self._all if other.began_at > run.began_at)
        return self._position.is_derived or any(map(self._is_of_this_process, later_runs))

    def _nearest(self, training: Fingerprint, runs: list[EarlierRun]) -> EarlierRun | None:
        if len(runs) < 2:
            return next(iter(runs), None)
        in_common = training.context_in_common(run.fingerprint for run in runs)
        most = max(map(len, in_common))
        nearest = [(run, names) for run, names in zip(runs, in_common, strict=True) if len(names) == most]
        first, its_names = nearest[0]
        for other, names in nearest[1:]:
            if names != its_names:
                raise refusals.doubt(first.dir, its_names - names, other.dir, names - its_names)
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
        if here is not None and not self._position.is_derived:
            is_over_for_this_job = here.is_finished and self._start.follows(here.start)
            if not (here.holds_work or is_over_for_this_job):
                return here.dir
        if here is not None and not self._may_pass_over(here, training):
            return self._take_or_refuse(here, training)
        if here is not None:
            self.remark = (
                f"{here.dir} holds another training ({refusals.changes(here.fingerprint, training)})"
            )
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
        is_ours = self._start.follows(run.start) or any(map(self._is_of_this_process, self._all))
        return is_ours and self._position.stem is not None and self._config.on_change != "continue"

    def _take_or_refuse(self, run: EarlierRun, training: Fingerprint) -> Path:
        then = run.fingerprint
        found = list(then.identity_changes(training))
        # A model that does not fit is refused when it is loaded, with the names of its tensors.
        is_left_to_loading = bool(found) and all(each.startswith(SIZE) for each in found)
        # A helper that we cannot see may draw a new seed on each start.
        has_drawn_its_seed = (
            self._all == self._waiting == [run]
            and bool(found)
            and all(each.startswith(SEED) for each in found)
            and not any(then.argument_changes(training))
        )
        if is_left_to_loading or has_drawn_its_seed or self._config.on_change == "continue":
            return run.dir
        raise refusals.another_training(run.dir, then, training, is_interrupted=run in self._waiting)

    def _at(self, folder: Path) -> RunDir:
        if folder == self._position.dir:
            return self._position
        return dataclasses.replace(self._position, dir=folder, resume_with=str(folder))

    def refuse_to_start_over(self, where: RunDir) -> None:
        known = {run.dir for run in self._all}
        if run_dir.restart_number(self._job) and where.dir not in known:
            refusals.of_lost_runs(where, known, self._history(), self._start, self._config)
