"""The run's folder as one rank sees it. Only rank 0 holds the folder and writes to it.

The folder is settled in up to three stages:

1. Before the ranks have met, the script may already ask for `guard.dir` or `guard.run_id`. It gets a preview.
2. When the ranks meet, rank 0 calls `open`. That takes the folder, if there is no doubt which one is meant.
3. A folder that holds a run may be another training's. It is then taken only by `claim`, in `resume()`, when
   this training's fingerprint is known. So a refusal leaves the other run exactly as it was.

After `open` and `claim`, every rank gives rank 0's result to `adopt`.
"""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
import shlex
from pathlib import Path
from typing import Any

from preempt._base import process_info, this_rank
from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.notice import Notice
from preempt._base.scheduler import Job
from preempt._ranks import store
from preempt._run import containers, record, run_dir, series
from preempt._run.fingerprint import Fingerprint
from preempt._run.run import Run, RunInfo
from preempt.config import VARIABLE, Config
from preempt.errors import PreemptError

_NOT_TOLD_YET = (
    "rank 0 picks the run's folder and id, and has not told this rank yet. "
    "Call guard.resume() first, or enter the guard after init_process_group."
)


class RunFolder:
    """Finds the folder of one guard's run, and on rank 0 holds it until the guard closes."""

    def __init__(self, config: Config, job: Job | None, at_entry: Fingerprint) -> None:
        self._config = config
        self._job = job
        self._ordinal = run_dir.next_ordinal()
        """This guard's number among the guards of the program."""
        self.at_entry = at_entry
        """The part of the training's fingerprint that is known when its guard is entered."""
        run_dir.first_guard_at()  # The first call notes the time.
        self._name = run_dir.derived_name(self._ordinal)
        """The folder's name, unless the user has given one."""
        self._suggested: run_dir.RunDir | None = None
        """The folder that the options and the order of the trainings suggest. See `series.py`."""
        if config.dir:
            # Resolve a relative `dir` now, before the script can change its working folder.
            self._suggested = self._locate()
        self._preview: RunInfo | None = None
        self._world_size = 1
        self.agreed: RunInfo | None = None
        """What rank 0 has found in the folder, once it has taken the folder and told the other ranks."""
        self._series: series.Series | None = None
        """On rank 0, the runs among which this one was picked."""
        self.held: Run | None = None
        """On rank 0, the run, from when it is taken until the guard closes."""

    # On any rank, at any time.

    def path(self) -> Path:
        """Return the run's folder, which exists afterwards. Until the run is taken, this is a guess."""
        if self.agreed is not None:
            return Path(self.agreed.dir)
        folder = self._guess_path()
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _guess_path(self) -> Path:
        rank_0_has_guessed = self._preview is not None and self._preview.is_a_guess
        if rank_0_has_guessed:
            return Path(self.info().dir)
        suggested = self._suggested or self._locate()
        if suggested is None:  # The folder gets a random name, which rank 0 has to pick for all ranks.
            return Path(self.info().dir)
        return self._first_guess(suggested).dir

    def info(self) -> RunInfo:
        """Return what rank 0 has found in the folder. Until the run is taken, this is a preview.

        Other ranks wait for rank 0's preview in the group's store, and raise `PreemptError` if none comes.
        """
        if self.agreed is not None:
            return self.agreed
        group_store = store.of_group() if this_rank.is_up() else None
        # The store outlives a guard, and under torchrun the workers too. So the key has the count of both.
        key = f"preempt/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._ordinal}"
        if this_rank.likely_rank() != 0:
            if self._preview is None:
                self._preview = self._wait_for_preview(group_store, key)
            return self._preview
        if self._preview is None:
            where = self._first_guess(self._suggest())
            self._preview = RunInfo.read(where, self._job, record.read(where.dir), None)
        if group_store is not None:
            group_store.set(key, json.dumps(vars(self._preview)))
        return self._preview

    def _wait_for_preview(self, group_store: store.Store | None, key: str) -> RunInfo:
        if group_store is None:
            raise PreemptError(_NOT_TOLD_YET)
        try:
            group_store.wait([key], datetime.timedelta(seconds=self._config.peer_timeout_s))
        except RuntimeError:
            raise PreemptError(_NOT_TOLD_YET) from None
        return RunInfo(**json.loads(group_store.get(key)))

    def adopt(self, info: RunInfo) -> None:
        """Take over the result of rank 0's `open` or `claim`."""
        if info.is_a_guess:
            self._preview = info
        else:
            self.agreed = info

    def how_to_resume(self) -> str:
        """Return advice that completes the sentence "To resume, ..."."""
        folder = self.agreed.resume_with if self.agreed else ""
        context = RunContext.current()
        if context.sweep and not context.subfolder:
            return f"run this job of the sweep alone, with dir={folder!r}"
        is_the_first_training = not self._ordinal.strip("0.")
        if is_the_first_training:
            return f"run it again with PREEMPT_DIR={shlex.quote(folder)}"
        # The variable would give the folder to the script's earlier trainings too.
        return f"give this training dir={folder!r}"

    # Taking the run, on rank 0.

    def open(self, size: int) -> RunInfo:
        """Take the run if it is certain which one is meant. Otherwise return a guess, and wait for `claim`.

        `size` is the number of ranks.
        """
        self._world_size = size
        if not this_rank.is_up() and this_rank.task():
            # Without a process group, the tasks of one srun each train a model of their own.
            self._name += f"-task{this_rank.task()}"
        suggested = self._suggest()
        self._warn_of_an_unset_variable()
        containers.refuse_a_temporary_disk(suggested, self._job)
        self._series = series.Series(suggested, self._config, self._job)
        where = self._series.guess(self.at_entry)
        if self._series.is_certain(where, is_a_trial=bool(self.at_entry.trial)):
            return self._take(where)
        run_id = self._preview.run_id if self._preview else None
        guess = RunInfo.read(where, self._job, record.read(where.dir), run_id)
        return dataclasses.replace(guess, is_a_guess=True)

    def claim(self, training: Fingerprint) -> RunInfo:
        """Take the run of the training with this fingerprint, or raise `PreemptError`. Call `open` first."""
        if self.held is None:
            # Read the runs again, since the job's other processes may have taken some since `open`.
            self._series = series.Series(self._suggest(), self._config, self._job)
        assert self._series is not None
        # This may refuse the training, so we call it even if `open` has taken the run already.
        where = self._series.choose(training)
        if self.held is not None:
            return self.held.info
        if self._series.why_passed_over:
            log.info("%s, so this one begins in %s", self._series.why_passed_over, where.dir)
        elif str(where.dir) != self.info().dir:
            log.info("this training's run folder is %s; guard.dir and guard.run_id change with it", where.dir)
        return self._take(where)

    def _take(self, where: run_dir.RunDir) -> RunInfo:
        """Lock the folder, and begin an attempt in its record."""
        assert self._series is not None
        self._series.refuse_to_start_over(where)
        series.forget(where.dir, self._job)
        run_id = None
        if self._preview is not None and self._preview.dir == str(where.dir):
            run_id = self._preview.run_id  # The script may have given this id to a tracker already.
        self.held = Run(where, self._job, self._world_size, process_info.host(), run_id, self._config)
        return self.held.info

    def _warn_of_an_unset_variable(self) -> None:
        """Warn if `dir` still has something like `$SCRATCH` in it, which is probably a mistake."""
        if not self._config.dir:
            return
        for part in self._config.dir.parts:
            variable = VARIABLE.match(part)
            if variable:
                log.warning(
                    "%s in dir is taken as it is, since it is not set or a folder has that very name: "
                    "checkpoints go to %s",
                    variable[0],
                    self._suggest().dir,
                )

    # The job's other runs, on rank 0 and after `open`.

    def job_has_interrupted_run(self) -> bool:
        """Whether an earlier start of the job has left a run unfinished."""
        assert self._series is not None
        return self._series.job_has_interrupted_run()

    def indistinguishable_run(self, training: Fingerprint) -> Path | None:
        """Return a finished run of this start that a later start could not tell from `training`, if any."""
        assert self._series is not None
        return self._series.indistinguishable_run(training)

    @property
    def is_numbered(self) -> bool:
        """Whether the training has a numbered folder, because the one that the user gave was in use."""
        suggested = self._suggest()
        folder = self.path()
        if suggested.is_derived or suggested.stem is None:
            return False
        return str(folder).startswith(str(suggested.stem))

    # Writing to the run. Any rank may call these, and they do nothing on a rank that does not hold it.

    def record(self, event: str, **fields: Any) -> None:
        if self.held is not None:
            self.held.record.add(event, **fields)

    def answer_saves(self, notice: Notice, **answer: Any) -> None:
        """Answer the `preempt save` commands that have led to `notice`."""
        if self.held is not None:
            self.held.mailbox.answer_saves(notice.requests, **answer)

    def mark_finished(self, step: int) -> None:
        if self.held is not None:
            self.held.mark_finished(step)

    def close(self, step: int, *, comes_back: bool) -> None:
        """Let go of the run. See `Run.close`."""
        held = self.held
        self.held = None
        if held is not None:
            held.close(step, comes_back=comes_back)

    # Where to look.

    def _locate(self) -> run_dir.RunDir | None:
        """Return the suggested folder, if every rank can work it out alone."""
        return run_dir.locate(self._config, self._job, self._name, is_a_trial=bool(self.at_entry.trial))

    def _suggest(self) -> run_dir.RunDir:
        """Return the suggested folder, and make up a name if need be. It stays the same from then on."""
        if self._suggested is None:
            self._suggested = self._locate() or run_dir.invent(self._config)
        return self._suggested

    def _first_guess(self, suggested: run_dir.RunDir) -> run_dir.RunDir:
        """Return the folder that fits what was known of the training when its guard was entered."""
        return series.Series(suggested, self._config, self._job).guess(self.at_entry)
