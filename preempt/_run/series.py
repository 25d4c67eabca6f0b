"""Decides which run belongs to a training. This is the one place where fingerprints decide about folders.

A script may run several trainings, such as one for each fold. After a requeue it starts from its top again,
and each training has to find its own run. The options and the order of the trainings *suggest* one folder.
But that is only a guess, since a script may skip what it has done, and a sweeper may pick other trials.

So we look at the whole *series*, which is all the runs that the training could mean. In the job's folder,
these are the unnamed runs of the same script. In the user's `dir`, they are that folder and the numbered
folders that later trainings were given. `Series.choose` then goes through these steps:

1. It leaves out the runs that an earlier training of this start has taken. The rest are the *candidates*.
2. It keeps the candidates whose fingerprint matches the training.
3. If there are several, it takes the one with the nearest context.
4. If there is none, the training gets a new folder. But it is refused if it would leave an interrupted run of
   its job behind, or if the user has pointed it at the run of another training.

Two methods of `Start` come up often. `start.follows(run.start)` means that the run is from an earlier start
of this same job. `start.includes(run.start)` means that it is from the present start.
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
from preempt._job.state import identity
from preempt._job.state.job_history import JobHistory, fold
from preempt._job.state.journal import Journal
from preempt._job.state.start import Start
from preempt._run import refusals, run_dir, steady, texts
from preempt._run.earlier_run import EarlierRun
from preempt._run.fingerprint import SEED, SIZE, Fingerprint
from preempt._run.run_dir import RunDir
from preempt.config import Config
from preempt.errors import PreemptError

_finished_runs: dict[tuple[Start, str], EarlierRun] = {}
"""A cache. Without it, a job with many trainings would read all of their folders for each training."""


def forget(folder: Path, job: Job | None) -> None:
    """Drop a run from the cache, because it is about to change."""
    _finished_runs.pop((identity.this_start(job), os.path.abspath(folder)), None)


def predict_folder(config: Config, job: Job | None) -> Path | None:
    """Return the likely folder of a program's first training, when only its command line is known yet.

    The result is None if the folder will get a random name.
    """
    first_name = run_dir.derived_name(f"{RunContext.current().scope}0")
    suggested = run_dir.locate(config, job, first_name)
    if suggested is None:
        return None
    if suggested.dir.exists():
        return suggested.dir
    training = Fingerprint(arguments=texts.of_command_line(sys.argv[1:]), ranks=1)
    return Series(suggested, config, job).guess(training).dir


class Series:
    """The runs that a training could mean, as they were when this object was made."""

    def __init__(self, suggested: RunDir, config: Config, job: Job | None) -> None:
        self._suggested = suggested
        self._config = config
        self._job = job
        self._start = identity.this_start(job)
        self._is_one_fixed_folder = suggested.stem is None
        """Whether the user has named one run, so that no other folder can take its place."""
        self._all = self._read_runs()
        """All runs of the series, oldest first."""
        self._candidates = [run for run in self._all if self._is_a_candidate(run)]
        self._interrupted = [run for run in self._candidates if run.was_interrupted_before(self._start)]
        """The candidates that an earlier start of this job has left unfinished."""
        self.why_passed_over = ""
        """Why `choose` has not taken the run in the suggested folder, if it has begun a new one instead."""

    def choose(self, training: Fingerprint) -> RunDir:
        """Return the folder for the training with this fingerprint. Raise `PreemptError` if none fits."""
        matches = [run for run in self._candidates if self._matches(run, training)]
        run = self._nearest(training, matches)
        if run is None:
            return self._as_run_dir(self._folder_without_a_match(training))
        if run.is_finished and not self._is_still_a_candidate(run):
            self._candidates.remove(run)
            return self.choose(training)
        refusals.refuse_a_siblings_run(run, training, self._job, self._config)
        return self._as_run_dir(run.dir)

    def guess(self, training: Fingerprint) -> RunDir:
        """Like `choose`, for a training of which only the context is known yet. This never refuses."""
        try:
            return self.choose(training)
        except PreemptError:
            return self._suggested  # The training's identity may still settle the question.

    def is_certain(self, guess: RunDir, *, is_a_trial: bool) -> bool:
        """Whether `choose` will return `guess` or refuse, whatever the training's fingerprint is.

        That is so if there is no candidate, or if the only one is an interrupted run that has to go on.
        """
        if not self._candidates:
            return True
        if is_a_trial or self._config.abandon_unfinished:
            return False
        guess_is_the_only_candidate = [run.dir for run in self._candidates] == [guess.dir]
        return guess_is_the_only_candidate and self._candidates == self._interrupted

    def refuse_to_start_over(self, where: RunDir) -> None:
        """Raise `PreemptError` if a requeued job has lost its run, and would begin a new one in `where`."""
        known_folders = {run.dir for run in self._all}
        is_requeued = identity.restart_number(self._job) > 0
        if is_requeued and where.dir not in known_folders:
            refusals.refuse_to_lose_a_run(where, known_folders, self._history(), self._start, self._config)

    def job_has_interrupted_run(self) -> bool:
        """Whether an earlier start of the job has left a run unfinished, in this series or elsewhere."""
        return bool(self._interrupted) or self._journal_has_interrupted_run

    @functools.cached_property
    def _journal_has_interrupted_run(self) -> bool:
        for note in self._history().unfinished_runs.values():
            run = EarlierRun.read(note.dir)
            if run is not None and run.was_interrupted_before(self._start):
                return True
        return False

    def indistinguishable_run(self, training: Fingerprint) -> Path | None:
        """Return a finished run of this start that a later start could not tell from `training`, if any."""
        for run in self._all:
            is_of_an_earlier_training = self._start.includes(run.start) and run not in self._candidates
            if not (is_of_an_earlier_training and run.is_finished and run.fingerprint.ranks):
                continue
            if not _can_be_told_apart(run.fingerprint, training):
                return run.dir
        return None

    # Which runs there are.

    def _read_runs(self) -> list[EarlierRun]:
        runs = [run for run in map(self._read_run, self._folders()) if run is not None]
        return sorted(runs, key=lambda run: run.began_at)

    def _folders(self) -> Iterator[Path]:
        """Yield the folders that may hold a run of the series."""
        suggested = self._suggested
        yield suggested.dir
        if suggested.stem is not None and suggested.stem.parent.is_dir():
            parent = suggested.stem.parent
            pattern = re.compile(suggested.pattern)
            others = {suggested.first or suggested.dir}
            others.update(parent / name for name in os.listdir(parent) if pattern.fullmatch(name))
            yield from others - {suggested.dir}
        if suggested.is_derived or self._start.is_first:
            return
        if not suggested.dir.exists():
            yield from self._folders_under_an_earlier_name()

    def _folders_under_an_earlier_name(self) -> list[Path]:
        """Return the job's runs whose path differs from the suggested one only in a date or the like."""
        earlier_names = steady.earlier_names_of(str(self._suggested.dir))
        if earlier_names is None:
            return []
        folders = self._history().all_runs - {str(self._suggested.dir)}
        return [Path(folder) for folder in folders if earlier_names.fullmatch(steady.part_of(folder))]

    def _history(self) -> JobHistory:
        return fold(Journal(self._job).read())

    def _read_run(self, folder: Path) -> EarlierRun | None:
        key = self._start, os.path.abspath(folder)
        run = _finished_runs.get(key) or EarlierRun.read(folder)
        if run is None:
            return None
        if run.is_finished and folder != self._suggested.dir:
            _finished_runs[key] = run
        return run

    # Step 1: which of them are candidates.

    def _is_a_candidate(self, run: EarlierRun) -> bool:
        """Whether the training could mean this run, as no earlier training of this start has taken it."""
        suggested = self._suggested
        is_from_an_earlier_start = self._start.follows(run.start)
        if run.dir == suggested.dir:
            if not suggested.is_derived or is_from_an_earlier_start:
                return True
            return not run.is_finished  # This start may be running a command again that has failed.
        if not run.fingerprint.ranks:
            return self._is_a_candidate_without_fingerprint(run)
        if suggested.is_derived:
            return is_from_an_earlier_start

        # The user has given a `dir` or a `name`.
        if run.dir == suggested.first:
            return not self._is_of_this_process(run)
        is_among_the_numbered = suggested.stem is not None and run.dir.parent == suggested.stem.parent
        if not is_among_the_numbered:
            return is_from_an_earlier_start
        if run.is_numbered:
            return not self._is_of_this_process(run)
        # The user has named this run. It may be the suggested folder under an earlier name. But if its name
        # only looks like one of our numbered folders, it is the run of another training.
        return is_from_an_earlier_start and not re.fullmatch(suggested.pattern, run.dir.name)

    def _is_a_candidate_without_fingerprint(self, run: EarlierRun) -> bool:
        """Decide for a run that has no full fingerprint, and that is not in the suggested folder."""
        if not run.was_interrupted_before(self._start):
            return False
        # If it has no identity to compare either, we go by the order for as long as that leads to a folder.
        return bool(run.fingerprint.identity) or not self._suggested.dir.exists()

    def _is_still_a_candidate(self, run: EarlierRun) -> bool:
        """Read a finished run again, since another of the job's processes may have taken it meanwhile."""
        forget(run.dir, self._job)
        fresh = self._read_run(run.dir)
        return fresh is not None and self._is_a_candidate(fresh)

    def _is_of_this_process(self, run: EarlierRun) -> bool:
        """Whether an earlier training of this very program has opened the run."""
        return bool(run.latest["at"] >= run_dir.first_guard_at())

    def _is_the_only_run_and_interrupted(self, run: EarlierRun) -> bool:
        return self._all == [run] and self._interrupted == [run]

    # Step 2: which candidates match.

    def _matches(self, run: EarlierRun, training: Fingerprint) -> bool:
        stored = run.fingerprint
        only_one_is_a_trial = bool(stored.trial) != bool(training.trial)
        if only_one_is_a_trial and not self._is_one_fixed_folder:
            # Release 0.1 did not note for which trial a run was. So a trial may take a run that has no
            # fingerprint at all, if nothing else could be meant.
            has_a_fingerprint = bool(stored.ranks or stored.trial)
            return not has_a_fingerprint and self._is_the_only_run_and_interrupted(run)
        if any(stored.identity_changes(training)):
            return False
        if self._start.follows(run.start) and stored.has_other_hyperparameters(training):
            return False
        # Several commands with one `dir` go on with one run. So in that folder, only an argument that the
        # script itself has changed can mean that it begins another training.
        is_the_users_folder = not self._suggested.is_derived and run.dir == self._suggested.dir
        if not any(stored.argument_changes(training, only_the_scripts=is_the_users_folder)):
            return True
        return not self._needs_equal_arguments(run)

    def _needs_equal_arguments(self, run: EarlierRun) -> bool:
        """Whether other arguments mean another training, and not this run's training with new settings."""
        if self._is_one_fixed_folder and run.dir == self._suggested.dir:
            return False
        if self._start.follows(run.start):
            # While the job has an interrupted run, its script has yet to come back to that run. Until then it
            # only repeats its trainings, and begins no new one.
            return self._config.abandon_unfinished or not self.job_has_interrupted_run()
        if self._suggested.is_derived:
            return True
        # A new job may change the arguments of its trainings, but it comes to them in the same order. So this
        # is another training if the program has already opened a later run.
        later_runs = [other for other in self._all if other.began_at > run.began_at]
        return any(self._is_of_this_process(other) for other in later_runs)

    # Step 3: which match is nearest.

    def _nearest(self, training: Fingerprint, matches: list[EarlierRun]) -> EarlierRun | None:
        """Return the match that shares the most values of its context with the training.

        The result is None if the training is a new one. This raises if two matches are equally likely.
        """
        if not matches:
            return None
        if len(matches) == 1:
            return matches[0]
        in_common = training.context_in_common(run.fingerprint for run in matches)
        shared = dict(zip(matches, in_common, strict=True))
        most = max(len(names) for names in in_common)
        nearest = [run for run in matches if len(shared[run]) == most]

        first = nearest[0]
        for other in nearest[1:]:
            if shared[other] != shared[first]:
                raise refusals.two_runs_match(
                    first.dir, shared[first] - shared[other], other.dir, shared[other] - shared[first]
                )
            runs_differ = any(first.fingerprint.argument_changes(other.fingerprint))
            if runs_differ and any(first.fingerprint.argument_changes(training)):
                return None  # The two runs differ in an argument, and this training has a third value.

        def tie_breaker(run: EarlierRun) -> tuple[bool, bool]:
            """Prefer a run with the same initial weights, and then the run in the suggested folder."""
            return run.fingerprint.has_loaded_weights(training), run.dir != self._suggested.dir

        return min(nearest, key=tie_breaker)

    # Step 4: what to do if nothing matches.

    def _folder_without_a_match(self, training: Fingerprint) -> Path:
        for run in self._interrupted:
            if run.holds_work and self._must_go_on(run, training):
                return self._take_or_refuse(run, training)

        occupant = self._candidate_in_suggested_folder()
        if occupant is not None:
            if self._may_reuse(occupant):
                return occupant.dir
            if not self._may_pass_over(occupant, training):
                return self._take_or_refuse(occupant, training)
            changes = refusals.changes(occupant.fingerprint, training)
            self.why_passed_over = f"{occupant.dir} holds another training ({changes})"
        return self._first_free_folder()

    def _must_go_on(self, run: EarlierRun, training: Fingerprint) -> bool:
        """Whether the job would lose this interrupted run if the training began a new one."""
        if self._config.abandon_unfinished:
            return False
        parameters = run.fingerprint.trial
        if not training.trial:
            return not parameters
        # A sweeper may pick any trial. An interrupted one has to go on only if it is picked again.
        return bool(parameters) and not any(Fingerprint(parameters).identity_changes(training))

    def _candidate_in_suggested_folder(self) -> EarlierRun | None:
        for run in self._candidates:
            if run.dir == self._suggested.dir:
                return run
        return None

    def _may_reuse(self, occupant: EarlierRun) -> bool:
        """Whether the run in the user's folder has nothing to lose, so that any training may have it."""
        if self._suggested.is_derived or occupant.holds_work:
            return False
        was_finished_by_this_job = occupant.is_finished and self._start.follows(occupant.start)
        return not was_finished_by_this_job

    def _may_pass_over(self, occupant: EarlierRun, training: Fingerprint) -> bool:
        """Whether the training may begin a new run beside the one in the suggested folder."""
        if self._is_one_fixed_folder:
            return False
        if self._suggested.is_derived or training.trial:
            return True
        if self._config.on_change == "continue":
            return False
        # In the user's `dir`, only a later training of the same job or program gets a numbered folder.
        return self._start.follows(occupant.start) or any(self._is_of_this_process(run) for run in self._all)

    def _take_or_refuse(self, run: EarlierRun, training: Fingerprint) -> Path:
        """Raise because the training has come to a run that it does not match, unless there is an excuse."""
        stored = run.fingerprint
        if self._config.on_change == "continue":
            return run.dir
        changes = list(stored.identity_changes(training))
        # A model that does not fit is refused when it is loaded, and that error names its tensors.
        if _are_all_about(SIZE, changes):
            return run.dir
        # A function that we cannot see into may draw a new seed on each start.
        only_the_seed_differs = _are_all_about(SEED, changes) and not any(stored.argument_changes(training))
        if only_the_seed_differs and self._is_the_only_run_and_interrupted(run):
            return run.dir
        raise refusals.another_training(run.dir, stored, training, is_interrupted=run in self._interrupted)

    def _first_free_folder(self) -> Path:
        used = {run.dir for run in self._all}
        folders = itertools.chain([self._suggested.dir], self._suggested.in_order())
        return next(folder for folder in folders if folder not in used)

    def _as_run_dir(self, folder: Path) -> RunDir:
        if folder == self._suggested.dir:
            return self._suggested
        return dataclasses.replace(self._suggested, dir=folder, resume_with=str(folder))


def _can_be_told_apart(stored: Fingerprint, training: Fingerprint) -> bool:
    if any(stored.argument_changes(training)) or any(stored.identity_changes(training)):
        return True
    return stored.has_other_variables(training) or stored.has_loaded_weights(training)


def _are_all_about(name: str, changes: list[str]) -> bool:
    """Whether there are changes, and the phrase of each begins with `name`."""
    return bool(changes) and all(change.startswith(name) for change in changes)
