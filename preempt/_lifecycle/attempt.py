"""What the parts of the lifecycle know, on one rank, about the attempt under way."""

from __future__ import annotations

import dataclasses
import os
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preempt import _process
from preempt._lifecycle import requeue
from preempt._lifecycle.decision import Case
from preempt._lifecycle.ending import Ending, Progress, carry_out, conclude, settle
from preempt._run import run_dir
from preempt._run.channel import Channel
from preempt._run.record import Record
from preempt._run.requests import Mailbox
from preempt._run.run import RunInfo, ending_marker
from preempt.config import Config
from preempt.notice import Cause, Failure, FailureKind, Notice, merge
from preempt.slurm.job import Job
from preempt.sync import group
from preempt.sync.agreement import Inbox
from preempt.sync.gate import Gate

observers: list[Callable[[Ending, bool], None]] = []
"""For adapters: told on every rank how each guard ends, and whether os._exit() follows."""
on_open: list[Callable[[Attempt], None]] = []
"""For adapters: a guard has opened in this process."""
on_stop: list[Callable[[Attempt], None]] = []
"""For adapters: called at an agreed stop, after the save and before the requeue."""


class Attempt:
    def __init__(self, config: Config, gate: Gate) -> None:
        self.config = config
        self.gate = gate
        self.inbox = Inbox(gate)
        self.job = Job.current()
        self.channel = Channel.inherited()
        self.host = _process.host()
        self.rank = group.likely_rank()
        self.size = 1
        self.plan: RunInfo | None = None
        self.mailbox: Mailbox | None = None
        self.stops: dict[Cause, Notice] = {}
        """The stops that this rank has heard of, agreed or not: the first of each cause."""
        self.ordinal = run_dir.next_ordinal()
        self.is_first_training = not self.ordinal.strip("0.")
        self.first_step = 0
        self.saved_step = 0
        self.checkpoint: Path | None = None
        self.self_saved = False
        self.saving = False
        self.save_s = 0.0
        self.finished = False
        self.settling = False
        self._early: Ending | None = None
        self._requeueing = threading.Lock()

    @property
    def managed(self) -> bool:
        return self.config.mode == "managed"

    @property
    def notice(self) -> Notice | None:
        return merge(list(self.stops.values()))

    def notify(self, notice: Notice) -> None:
        """A notice from this rank. Safe on any thread, and in a signal handler."""
        notice = dataclasses.replace(notice, at=notice.at or time.time(), rank=self.rank, host=self.host)
        self.hear(notice)
        self.inbox.put(notice)

    def hear(self, notice: Notice) -> None:
        if notice.cause is not None:
            self.stops[notice.cause] = merge([self.stops.get(notice.cause), notice]) or notice

    def record(self, event: str, **fields: Any) -> None:
        if self.rank == 0 and self.plan is not None:
            Record(Path(self.plan.dir), self.plan.attempt).add(event, **fields)

    def progress(self) -> Progress:
        saved_step = self.gate.steps if self.self_saved else self.saved_step
        return Progress(
            step=self.gate.steps,
            checkpoint=str(self.checkpoint) if self.checkpoint else None,
            saved_step=saved_step,
            progressed=saved_step > self.first_step,
            self_saved=self.self_saved,
            run_dir=self.plan.dir if self.plan else None,
            attempt=self.plan.attempt if self.plan else 0,
            resume_with=self._how_to_resume(),
        )

    def _how_to_resume(self) -> str:
        folder = self.plan.resume_with if self.plan else ""
        if run_dir.SWEEP_ENV in os.environ and run_dir.PART_ENV not in os.environ:
            return f"run this job of the sweep alone, with dir={folder!r}"
        if self.is_first_training:
            return f"run it again with PREEMPT_DIR={shlex.quote(folder)}"
        return f"give this training dir={folder!r}"  # The variable would give it to the earlier ones too.

    def conclude(self, notice: Notice | None, fault: Failure | None = None) -> Ending:
        """Ask Slurm, and decide. One rank does this for all."""
        trouble, progress = fault.trouble if fault else None, self.progress()
        if self.finished and trouble is not FailureKind.ABORTED:
            notice, trouble = None, FailureKind.FAILED  # There is nothing to come back for.
        case = Case(
            notice,
            trouble,
            # Outside `managed`, whoever owns the signals does the requeueing.
            may_requeue=self.config.requeue and (self.managed or notice is not None),
            max_requeues=self.config.max_requeues,
            requeues=self.plan.requeues if self.plan else run_dir.restart_number(self.job),
            stalls=0 if progress.progressed or self.plan is None else self.plan.stalls + 1,
        )
        with self._requeueing:
            if self._early is not None and self._early.comes_back:
                return dataclasses.replace(
                    self._early, case=case, progress=progress, detail=fault.text if fault else ""
                )
        return conclude(self.job, case, progress, fault.text if fault else "")

    def requeue_early(self) -> None:
        """Requeue in the middle of a save, because the job may be killed before it ends."""
        ending = self.conclude(self.notice)
        with self._requeueing:
            if self._early is None and not self.settling:
                self._early = carry_out(self.job, ending)

    def settle(self, decided: Callable[[], Ending]) -> Ending:
        """Requeue and announce, once among all the ranks and threads that call this."""

        def unless_requeued() -> Ending:
            ending = decided()
            with self._requeueing:
                self.settling = True
                if self._early is not None and self._early.comes_back:
                    return dataclasses.replace(ending, to_requeue=False, comes_back=True)
            return ending

        if self.plan is not None:
            marker: Path | None = ending_marker(Path(self.plan.dir), self.plan.attempt)
        else:
            marker = run_dir.requeue_marker(self.job, "ranks") if self.job and self.stops else None
        return settle(self.job, marker, unless_requeued, supervised=self.channel is not None)

    def publish(self, ending: Ending, *, hard: bool = False) -> None:
        """Tell those who wait for this rank's end: commands, the supervisor and adapters."""
        if self.mailbox is not None:
            self.mailbox.answer_all(
                step=ending.progress.step, checkpoint=ending.progress.checkpoint, ending=ending.to_json()
            )
        if self.channel is not None:
            if ending.is_a_stop or not requeue.was_promised():  # Else the supervisor has yet to do that.
                self.channel.report(ending.to_json(), is_a_stop=ending.is_a_stop)
            self.channel.leave()
        for observer in list(observers):
            observer(ending, hard)
