"""Judges a selftest by the traces and records that its runs have left."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from preempt._base import storage_errors
from preempt._run import history, record
from preempt._run.attempts import AttemptSummary
from preempt._tools.drill import orders
from preempt._tools.drill.compare import Reference
from preempt._tools.drill.trace import TraceReader, only
from preempt._tools.selftest.report import Check
from preempt._tools.selftest.training import RUN, STEPS


class Evidence:
    """What one run has written so far."""

    def __init__(self, folder: Path) -> None:
        run_dir = folder / orders.JOB / RUN
        self.trace = TraceReader(folder).poll()
        self.ranks = only("rank", self.trace)
        self.record = record.read(run_dir) if storage_errors.exists(run_dir / record.FILE) else []
        self.attempts = history.summarize(run_dir, self.record).attempts

    def saves(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in only("save", self.record) if event["kind"] == kind]

    @property
    def stopped(self) -> AttemptSummary | None:
        """The attempt that got the planned stop. A real preemption may have come before it."""
        numbers = {event["attempt"] for event in only("fired", self.trace)}
        return next((attempt for attempt in self.attempts if attempt.number in numbers), None)

    @property
    def restarted(self) -> AttemptSummary | None:
        stopped = self.stopped
        return next((each for each in self.attempts if stopped and each.number > stopped.number), None)


def stop_and_resume(name: str, reference: Evidence, run: Evidence) -> Check:
    def failed(detail: str) -> Check:
        return Check(name, "failed", detail)

    if not only("final", reference.trace):
        return failed("the training failed with nothing disturbing it")
    if (stopped := run.stopped) is None:
        return failed("the training never came to the step of the signal")
    (fired,) = only("fired", run.trace)
    story = f"{fired['signal']} to rank {fired['rank']} at step {fired['step']}"
    if not stopped.saved_step or (name == "warning" and stopped.saved_step < fired["step"]):
        return failed(f"{story}, with no checkpoint to go on from")
    if (restarted := run.restarted) is None:
        return failed(f"{story}; the job {stopped.reason}, and did not come back")
    if (restarted.first_step or 0) < stopped.saved_step:
        return failed(f"{story}; step {stopped.saved_step} was saved, but the job did not resume from it")
    story += f"; resumed at {restarted.first_step}"
    if len({(rank["device"], rank["size"]) for rank in run.ranks} - _hardware(reference)):
        return Check(name, "skipped", f"{story} on other hardware, so the bits were not compared")
    expected = Reference(reference.trace, ())
    if mismatch := expected.first_mismatch(expected.attempts(run.trace)):
        key = mismatch.changes[0].key if mismatch.changes else "the number of steps"
        when = "after" if mismatch.attempt.number else "even before"
        return failed(f"{story}, but {key} differs at step {mismatch.row['step']}, {when} the stop")
    if len(only("final", run.trace)) < fired["size"]:
        return failed(f"{story}, but did not finish")
    return Check(name, "passed", f"{story}; all {STEPS} steps are exact")


def _hardware(run: Evidence) -> set[tuple[str, int]]:
    return {(rank["device"], rank["size"]) for rank in run.ranks}


def cancel(run: Evidence, state: str, *, was_sent: bool) -> Check:
    if not was_sent:
        return Check("cancel", "failed", "the job ended before it could be cancelled")
    last = run.attempts[-1]
    if state not in ("CANCELLED", "gone") or last.requeued:
        return Check("cancel", "failed", f"after scancel the job {last.reason}, and is {state}")
    if not any(save["attempt"] == last.number for save in run.saves("stop")):
        return Check("cancel", "failed", "the job stayed cancelled, but had no time to save. See KillWait")
    return Check("cancel", "passed", f"saved step {last.saved_step}, and stayed cancelled")


def shared_folder(runs: list[Evidence], scratch: Path, *, has_output: bool) -> Check:
    """A guard resumes only once every rank has read what rank 0 wrote, and has written beside it."""
    hosts = sorted({rank["host"] for run in runs if only("resume", run.record) for rank in run.ranks})
    if hosts:
        nodes = f"{', '.join(hosts)} and this host" if len(hosts) > 1 else f"{hosts[0]}, the only node tried"
        return Check("shared folder", "passed", f"written and read on {nodes}")
    with contextlib.suppress(StopIteration):
        ranks = next(run.ranks for run in runs if run.ranks)
        has_output = len(ranks) >= ranks[0]["size"]
    if has_output:
        return Check("shared folder", "skipped", "no training got that far")
    fix = "Set --scratch to a folder on a file system that all nodes share"
    return Check("shared folder", "failed", f"not every node has written in {scratch.parent}. {fix}")


def gpus(runs: list[Evidence], *, wanted: bool) -> Check:
    ranks = [rank for run in runs for rank in run.ranks]
    on_gpus = [rank for run in runs if run.attempts for rank in run.ranks if rank["backend"] == "nccl"]
    if on_gpus:
        size, names = on_gpus[0]["size"], ", ".join(sorted({rank["device"] for rank in on_gpus}))
        return Check("GPUs", "passed", f"NCCL with {size} rank{'s' * (size != 1)}, on {names}")
    if not ranks or any(rank["backend"] == "nccl" for rank in ranks):
        return Check("GPUs", "skipped", "no training got that far")
    if wanted:
        torch = ranks[0]["versions"]["torch"]
        return Check("GPUs", "failed", f"the jobs had GPUs, but torch {torch} sees none, so they ran on CPUs")
    return Check("GPUs", "skipped", "there were none, so the ranks ran on CPUs with Gloo")
