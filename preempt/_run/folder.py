"""The run's folder as one rank sees it. Rank 0 alone holds it and writes to it.

A folder that holds a run may be another training's. It is then taken only at `claim`, when this training's
fingerprint is known, so that a refusal leaves the run as it was.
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
from preempt._job.state import run_dir
from preempt._ranks import store
from preempt._run import containers, record, series
from preempt._run.fingerprint import Fingerprint
from preempt._run.run import Run, RunInfo
from preempt.config import VARIABLE, Config
from preempt.errors import PreemptError


class RunFolder:
    """A script may ask for the folder and the run's id before its ranks have met."""

    def __init__(self, config: Config, job: Job | None, at_entry: Fingerprint) -> None:
        """`at_entry` has what is known of the training as its guard is entered."""
        self._config, self._job, self._ordinal = config, job, run_dir.next_ordinal()
        self.at_entry = at_entry
        run_dir.first_guard_at()  # The first call notes the time.
        self._name = run_dir.derived_name(self._ordinal)
        # A relative `dir` is resolved now, before the script can change its working folder.
        self._located = self._locate() if config.dir else None
        self._preview: RunInfo | None = None
        self._size = 1
        self.agreed: RunInfo | None = None
        """What rank 0 found in the folder, once the ranks have met and it has taken that."""
        self._series: series.Series | None = None
        """On rank 0: the runs among which this one was picked."""
        self.held: Run | None = None
        """On rank 0, from then until the guard closes."""

    def path(self) -> Path:
        if self.agreed is not None:
            return Path(self.agreed.dir)
        where = None if self._preview and self._preview.is_a_guess else self._located or self._locate()
        folder = self._first_guess(where).dir if where else Path(self.info().dir)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def info(self) -> RunInfo:
        if self.agreed is not None:
            return self.agreed
        shared = store.of_group() if this_rank.is_up() else None
        key = f"preempt/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self._ordinal}"
        if this_rank.likely_rank() == 0:
            if self._preview is None:
                where = self._first_guess(self._choose())
                self._preview = RunInfo.read(where, self._job, record.read(where.dir), None)
            if shared is not None:
                shared.set(key, json.dumps(vars(self._preview)))
        elif self._preview is None:
            try:
                if shared is None:
                    raise RuntimeError
                shared.wait([key], datetime.timedelta(seconds=self._config.peer_timeout_s))
            except RuntimeError:
                raise PreemptError(
                    "rank 0 picks the run's folder and id, and has not told this rank yet. "
                    "Call guard.resume() first, or enter the guard after init_process_group."
                ) from None
            self._preview = RunInfo(**json.loads(shared.get(key)))
        return self._preview

    def open(self, size: int) -> RunInfo:
        """On rank 0: lock the folder and begin an attempt in its record, unless that waits for `claim`."""
        self._size = size
        if (
            not this_rank.is_up() and this_rank.task()
        ):  # The tasks of one srun each train a model of their own.
            self._name += f"-task{this_rank.task()}"
        where = self._choose()
        self._warn_of_a_variable()
        containers.refuse_a_temporary_disk(where, self._job)
        self._series = series.Series(where, self._config, self._job)
        where = self._series.guess(self.at_entry)
        if self._series.is_certain(where, is_a_trial=bool(self.at_entry.trial)):
            return self._take(where)
        run_id = self._preview.run_id if self._preview else None
        guess = RunInfo.read(where, self._job, record.read(where.dir), run_id)
        return dataclasses.replace(guess, is_a_guess=True)

    def claim(self, training: Fingerprint) -> RunInfo:
        """On rank 0, after `open`: take the run of the training with this fingerprint, or refuse."""
        if self.held is None:  # The job's other processes may have taken runs since `open`.
            self._series = series.Series(self._choose(), self._config, self._job)
        assert self._series is not None
        where = self._series.choose(training)
        if self.held is not None:
            return self.held.info
        if self._series.remark:
            log.info("%s, so this one begins in %s", self._series.remark, where.dir)
        elif str(where.dir) != self.info().dir:
            log.info("this training's run folder is %s; guard.dir and guard.run_id change with it", where.dir)
        return self._take(where)

    def job_waits(self) -> bool:
        """On rank 0: whether an earlier start of the job has left a run unfinished."""
        assert self._series is not None
        return self._series.job_waits()

    def twin_of(self, training: Fingerprint) -> Path | None:
        assert self._series is not None
        return self._series.twin_of(training)

    @property
    def is_numbered(self) -> bool:
        """Whether the training has a numbered folder, because the one that the user gave was in use."""
        position, folder = self._choose(), self.path()
        is_in_the_series = position.stem is not None and str(folder).startswith(str(position.stem))
        return is_in_the_series and not position.is_derived

    def _first_guess(self, position: run_dir.RunDir) -> run_dir.RunDir:
        return series.Series(position, self._config, self._job).guess(self.at_entry)

    def _take(self, where: run_dir.RunDir) -> RunInfo:
        assert self._series is not None
        self._series.refuse_to_start_over(where)
        series.forget(where.dir, self._job)
        run_id = self._preview.run_id if self._preview and self._preview.dir == str(where.dir) else None
        self.held = Run(where, self._job, self._size, process_info.host(), run_id)
        return self.held.info

    def _warn_of_a_variable(self) -> None:
        for part in self._config.dir.parts if self._config.dir else ():
            if found := VARIABLE.match(part):
                log.warning(
                    "%s in dir is taken as it is, since it is not set or a folder has that very name: "
                    "checkpoints go to %s",
                    *(found[0], self._choose().dir),
                )

    def adopt(self, info: RunInfo) -> None:
        if info.is_a_guess:
            self._preview = info
        else:
            self.agreed = info

    def record(self, event: str, **fields: Any) -> None:
        if self.held is not None:
            self.held.record.add(event, **fields)

    def answer_saves(self, notice: Notice, **answer: Any) -> None:
        if self.held is not None:
            self.held.mailbox.answer_saves(notice.requests, **answer)

    def mark_finished(self, step: int) -> None:
        if self.held is not None:
            self.held.mark_finished(step)

    def close(self, step: int, *, comes_back: bool) -> None:
        held, self.held = self.held, None
        if held is not None:
            held.close(step, comes_back=comes_back)

    def how_to_resume(self) -> str:
        folder, context = self.agreed.resume_with if self.agreed else "", RunContext.current()
        if context.sweep and not context.subfolder:
            return f"run this job of the sweep alone, with dir={folder!r}"
        if not self._ordinal.strip("0."):
            return f"run it again with PREEMPT_DIR={shlex.quote(folder)}"
        return f"give this training dir={folder!r}"  # The variable would give it to the earlier ones too.

    def _locate(self) -> run_dir.RunDir | None:
        return run_dir.locate(self._config, self._job, self._name, is_a_trial=bool(self.at_entry.trial))

    def _choose(self) -> run_dir.RunDir:
        self._located = self._located or self._locate() or run_dir.invent(self._config)
        return self._located
