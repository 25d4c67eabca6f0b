"""The asking side of `preempt save` and `preempt stop`."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from preempt._base.json_files import read_json
from preempt._base.outcome import AGAIN, Outcome
from preempt._base.scheduler import JobState
from preempt._base.waits import waits
from preempt._run import history, lock, requests
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class Answer:
    run_dir: Path
    result: str
    """done, failed, not_running or no_answer."""
    message: str
    step: int | None = None
    checkpoint: str | None = None
    requeued: bool = False


def ask(folder: Path, action: str, *, requeue: bool, timeout_s: float) -> Answer:
    """Ask the one live run in or below `folder` to "save" or "stop", and wait for its answer."""
    runs = history.read_all(history.find(folder))
    live = [run for run in runs if run.state == "running"]
    live = [run for run in live if run.dir == folder] or live
    if len(live) > 1:
        names = "".join(f"\n  {run.dir}" for run in live)
        raise PreemptError(f"{folder} holds {len(live)} running runs. Name one of them:{names}")
    if not live:
        return _not_running(max(runs, key=lambda run: run.attempts[-1].ended_at if run.attempts else 0))
    run_dir, attempt = live[0].dir, live[0].attempts[-1]
    try:
        request = requests.send(run_dir, attempt.number, action, requeue=requeue)
    except OSError as error:
        raise PreemptError(
            f"the request cannot be written to {run_dir / requests.FOLDER}: {error.strerror}. "
            "Run this as the job's owner."
        ) from None
    try:
        reply, alive = _wait(run_dir, attempt.number, request, timeout_s)
    finally:
        with contextlib.suppress(OSError):
            requests.withdraw(run_dir, request)
    job = f"job {attempt.job}" if attempt.job else "the job"
    if reply is not None:
        return _read(run_dir, job, reply, stop=action == "stop", requeue=requeue)
    if not alive:
        return Answer(run_dir, "failed", f"{job} ended before it answered. See preempt status.")
    return Answer(
        run_dir,
        "no_answer",
        f"{job} has not answered in {timeout_s:g} s, so the request is withdrawn. If it has read the "
        f"request already, it will still {action} at its next safe point. To wait longer, raise --timeout.",
    )


def _wait(run_dir: Path, attempt: int, request: str, timeout_s: float) -> tuple[dict[str, Any] | None, bool]:
    """The reply, if one came, and whether the attempt is still alive."""
    began = looked = time.monotonic()
    alive = True
    while (reply := requests.reply(run_dir, request)) is None and alive:
        now = time.monotonic()
        if now - began > timeout_s:
            break
        if now - looked > waits.lock_beat_s:
            holder = (read_json(lock.path(run_dir)) or {}).get("attempt", attempt)
            alive, looked = holder == attempt and history.is_alive(run_dir), time.monotonic()
        time.sleep(0.05)
        with contextlib.suppress(OSError):
            any((run_dir / requests.FOLDER).iterdir())  # Or NFS would remember that the answer was missing.
    return reply, alive


def _not_running(run: history.History) -> Answer:
    last = run.attempts[-1] if run.attempts else None
    if last is None:
        why = "it has not started"
    elif last.requeued:
        why = f"job {last.job} was requeued at step {run.step}. If it still waits, scancel {last.job} ends it"
    else:
        why = f"it {last.reason} at step {run.step}"
    return Answer(run.dir, "not_running", f"{run.dir} is not running: {why}", run.step)


def _read(run_dir: Path, job: str, reply: dict[str, Any], *, stop: bool, requeue: bool) -> Answer:
    step, checkpoint = reply.get("step"), reply.get("checkpoint")
    if "error" in reply:
        return Answer(run_dir, "failed", f"{job} did not save: {reply['error']}", step)
    saved = f"saved step {step} to {checkpoint}"
    if "outcome" not in reply:
        return Answer(run_dir, "done", f"{job} {saved}, and goes on", step, checkpoint)
    outcome = Outcome.from_json(reply["outcome"])
    failed, back = outcome.context.failure is not None, outcome.comes_back
    ok = outcome.progress.saved_step == step and not failed
    if not ok:
        saved = f"did not save step {step}" + (f" ({outcome.detail})" if outcome.detail else "")
    elif outcome.progress.self_saved:
        saved = f"was told to save step {step} by itself"
    if outcome.code == 0:
        ok, fate = ok or (stop and not failed), "has finished"
    elif back:
        fate = "is requeued"
        if stop and not requeue:
            ok, fate = False, "was requeued by Slurm meanwhile. To end it, use scancel"
    elif not requeue:
        fate = "has stopped"
    elif outcome.unreachable:
        fate = "has stopped. It cannot reach Slurm, so check squeue for the requeue"
    elif outcome.state is JobState.NO_SLURM and outcome.code == AGAIN:
        fate = "has stopped with exit code 75. It is no Slurm job, so only its launcher can start it again"
    else:
        why = outcome.problem or ("its option requeue is off" if outcome.code == AGAIN else "")
        ok, fate = False, f"has stopped, but is not requeued: {why or 'it ' + outcome.reason}"
    return Answer(run_dir, "done" if ok else "failed", f"{job} {saved}, and {fate}", step, checkpoint, back)
