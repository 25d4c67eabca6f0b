"""Judges a selftest by the traces and records that its runs have left.

Each check gives a row of the report.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._run import history, record
from preempt._run.attempts import AttemptSummary
from preempt._tools.drill import instructions
from preempt._tools.drill.compare import Mismatch, ReferenceRun
from preempt._tools.drill.trace import Event, TraceReader, of_kind
from preempt._tools.selftest.jobs import GONE
from preempt._tools.selftest.report import Check
from preempt._tools.selftest.training import RUN, STEPS


class SelftestRun:
    """What one of the selftest's runs has written so far. The files are read once, when this is made."""

    def __init__(self, folder: Path) -> None:
        run_dir = folder / instructions.JOB_FOLDER / RUN
        self.trace = TraceReader(folder).poll()
        self.ranks = of_kind("rank", self.trace)
        """One event for each start of each rank, with its host, device, backend and versions."""
        self.record = []
        if storage_errors.exists(run_dir / record.FILE):
            self.record = record.read(run_dir)
        self.attempts = history.summarize(run_dir, self.record).attempts

    def saves(self, kind: str) -> list[dict[str, Any]]:
        """Return the record's events for the saves of one kind, such as "asked" or "stop"."""
        return [event for event in of_kind("save", self.record) if event["kind"] == kind]

    @property
    def hardware(self) -> set[tuple[str, int]]:
        """The devices and world sizes with which the run has trained."""
        return {(rank["device"], rank["size"]) for rank in self.ranks}

    @property
    def stopped(self) -> AttemptSummary | None:
        """The attempt that got the planned stop. A real preemption may have ended an attempt before it."""
        numbers = {event["attempt"] for event in of_kind("fired", self.trace)}
        for attempt in self.attempts:
            if attempt.number in numbers:
                return attempt
        return None

    @property
    def restarted(self) -> AttemptSummary | None:
        """The first attempt after the planned stop."""
        stopped = self.stopped
        if stopped is None:
            return None
        for attempt in self.attempts:
            if attempt.number > stopped.number:
                return attempt
        return None


def stop_and_resume(name: str, reference: SelftestRun, run: SelftestRun) -> Check:
    """Check that the run was stopped, came back, resumed from its checkpoint, and equals the reference."""

    def failed(detail: str) -> Check:
        return Check(name, "failed", detail)

    if not of_kind("final", reference.trace):
        return failed("the training failed with nothing disturbing it")
    stopped = run.stopped
    if stopped is None:
        return failed("the training never came to the step of the signal")

    (fired,) = of_kind("fired", run.trace)
    summary = f"{fired['signal']} to rank {fired['rank']} at step {fired['step']}"
    saved_step = stopped.saved_step or 0
    # A killed job goes back to its last periodic save, but a warned job must save the step that it is in.
    warning_was_not_saved = name == "warning" and saved_step < fired["step"]
    if not saved_step or warning_was_not_saved:
        return failed(f"{summary}, with no checkpoint to go on from")
    restarted = run.restarted
    if restarted is None:
        return failed(f"{summary}; the job {stopped.reason}, and did not come back")
    if (restarted.first_step or 0) < saved_step:
        return failed(f"{summary}; step {saved_step} was saved, but the job did not resume from it")

    summary += f"; resumed at {restarted.first_step}"
    if not run.hardware.issubset(reference.hardware):
        return Check(name, "skipped", f"{summary} on other hardware, so the bits were not compared")
    expected = ReferenceRun(reference.trace, ignore=())
    mismatch = expected.first_mismatch(expected.attempts(run.trace))
    if mismatch is not None:
        return failed(f"{summary}, but {_describe(mismatch)}")
    if len(of_kind("final", run.trace)) < fired["size"]:
        return failed(f"{summary}, but did not finish")
    return Check(name, "passed", f"{summary}; all {STEPS} steps are exact")


def _describe(mismatch: Mismatch) -> str:
    """Say which value differs at which step, and whether that was before or after the stop."""
    key = mismatch.changes[0].key if mismatch.changes else "the number of steps"
    when = "after" if mismatch.attempt.number else "even before"
    return f"{key} differs at step {mismatch.row['step']}, {when} the stop"


def cancel(run: SelftestRun, state: str, *, was_sent: bool) -> Check:
    """Check that the job saved after `scancel`, and did not requeue itself. `state` is Slurm's."""
    if not was_sent:
        return Check("cancel", "failed", "the job ended before it could be cancelled")
    last = run.attempts[-1]
    if state not in ("CANCELLED", GONE) or last.requeued:
        return Check("cancel", "failed", f"after scancel the job {last.reason}, and is {state}")
    if not any(save["attempt"] == last.number for save in run.saves("stop")):
        detail = "the job stayed cancelled, but had no time to save. Slurm's KillWait may be too short"
        return Check("cancel", "failed", detail)
    return Check("cancel", "passed", f"saved step {last.saved_step}, and stayed cancelled")


def shared_folder(runs: list[SelftestRun], scratch: Path, *, logs_look_shared: bool) -> Check:
    """Check that all nodes see the scratch folder.

    A resume proves this. A guard resumes only once every rank has read what rank 0 wrote, and has written
    beside it. If no run has come that far, we look for signs that a node could not write there.
    `logs_look_shared` is false if a job has ended, and yet no job's log has appeared in the folder.
    """
    name = "shared folder"
    hosts: set[str] = set()
    for run in runs:
        if of_kind("resume", run.record):
            hosts.update(rank["host"] for rank in run.ranks)
    if len(hosts) > 1:
        return Check(name, "passed", f"written and read on {', '.join(sorted(hosts))} and this host")
    if hosts:
        return Check(name, "passed", f"written and read on {hosts.pop()}, the only node tried")

    looks_shared = logs_look_shared
    started = [run for run in runs if run.ranks]
    if started:  # Each rank writes to the trace as it starts, so a missing rank could not write.
        ranks = started[0].ranks
        looks_shared = len(ranks) >= ranks[0]["size"]
    if looks_shared:
        return Check(name, "skipped", "no training got that far")
    fix = "Set --scratch to a folder on a file system that all nodes share"
    return Check(name, "failed", f"not every node has written in {scratch.parent}. {fix}")


def gpus(runs: list[SelftestRun], *, wanted: bool) -> Check:
    """Check that the ranks have trained with NCCL. `wanted` says whether the jobs had GPUs."""
    all_ranks: list[Event] = []
    trained_on_gpus: list[Event] = []
    for run in runs:
        all_ranks += run.ranks
        if run.attempts:
            trained_on_gpus += [rank for rank in run.ranks if rank["backend"] == "nccl"]

    if trained_on_gpus:
        size = trained_on_gpus[0]["size"]
        ranks = "1 rank" if size == 1 else f"{size} ranks"
        devices = ", ".join(sorted({rank["device"] for rank in trained_on_gpus}))
        return Check("GPUs", "passed", f"NCCL with {ranks}, on {devices}")
    found_a_gpu = any(rank["backend"] == "nccl" for rank in all_ranks)
    if found_a_gpu or not all_ranks:
        return Check("GPUs", "skipped", "no training got that far")
    if wanted:
        torch = all_ranks[0]["versions"]["torch"]
        return Check("GPUs", "failed", f"the jobs had GPUs, but torch {torch} sees none, so they ran on CPUs")
    return Check("GPUs", "skipped", "there were none, so the ranks ran on CPUs with Gloo")
