"""The command's side of `preempt save` and `preempt stop`.

It finds the running job, leaves a request in the run's folder (see `requests.py`), waits for the job's reply,
and turns that into a message for the user.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

from preempt._base.json_files import read_json
from preempt._base.outcome import AGAIN, Outcome
from preempt._base.scheduler import JobState
from preempt._base.waits import waits
from preempt._run import history, lock, requests
from preempt.errors import PreemptError


@dataclasses.dataclass(frozen=True)
class Answer:
    """What has come of a request."""

    run_dir: Path
    result: str
    """One of "done", "failed", "not_running" and "no_answer"."""
    message: str
    step: int | None = None
    checkpoint: str | None = None
    requeued: bool = False


def ask(folder: Path, action: str, *, requeue: bool, timeout_s: float) -> Answer:
    """Ask the one live run in or below `folder` to "save" or to "stop", and wait for its answer.

    Raises `PreemptError` if several runs are live there, or if the request cannot be written.
    """
    runs = history.read_all(history.find(folder))
    run = _live_run(folder, runs)
    if run is None:
        return _not_running(max(runs, key=_last_seen_at))
    attempt = run.attempts[-1]
    try:
        request = requests.send(run.dir, attempt.number, action, requeue=requeue)
    except OSError as error:
        raise PreemptError(
            f"the request cannot be written to {run.dir / requests.FOLDER}: {error.strerror}. "
            "Run this as the job's owner."
        ) from None
    try:
        reply, is_alive = _wait_for_reply(run.dir, attempt.number, request, timeout_s)
    finally:
        with contextlib.suppress(OSError):
            requests.withdraw(run.dir, request)

    job = f"job {attempt.job}" if attempt.job else "the job"
    if reply is not None:
        return _answer_from(reply, run.dir, job, stop=action == "stop", requeue=requeue)
    if not is_alive:
        return Answer(run.dir, "failed", f"{job} ended before it answered. See preempt status.")
    return Answer(
        run.dir,
        "no_answer",
        f"{job} has not answered in {timeout_s:g} s, so the request is withdrawn. If it has read the "
        f"request already, it will still {action} at its next safe point. To wait longer, raise --timeout.",
    )


def _live_run(folder: Path, runs: list[history.History]) -> history.History | None:
    """Return the running run that the user means. One in `folder` itself comes before those below it."""
    live = [run for run in runs if run.state == "running"]
    in_the_folder_itself = [run for run in live if run.dir == folder]
    if in_the_folder_itself:
        live = in_the_folder_itself
    if len(live) > 1:
        names = "".join(f"\n  {run.dir}" for run in live)
        raise PreemptError(f"{folder} holds {len(live)} running runs. Name one of them:{names}")
    return live[0] if live else None


def _last_seen_at(run: history.History) -> float:
    return run.attempts[-1].ended_at if run.attempts else 0


def _wait_for_reply(
    run_dir: Path, attempt: int, request: str, timeout_s: float
) -> tuple[dict[str, Any] | None, bool]:
    """Return the reply, if one came in time, and whether the attempt is still alive."""
    began_at = checked_at = time.monotonic()
    is_alive = True
    while True:
        # Look for the reply once more after the attempt has ended, since it may have answered just before.
        reply = requests.reply(run_dir, request)
        now = time.monotonic()
        if reply is not None or not is_alive or now - began_at > timeout_s:
            return reply, is_alive
        if now - checked_at > waits.lock_beat_s:
            is_alive = _is_alive(run_dir, attempt)
            checked_at = time.monotonic()
        time.sleep(0.05)
        # List the folder, or NFS would remember that the reply was missing.
        with contextlib.suppress(OSError):
            any((run_dir / requests.FOLDER).iterdir())


def _is_alive(run_dir: Path, attempt: int) -> bool:
    """Whether this attempt, and not a later one, still holds the run's lock."""
    heartbeat = read_json(lock.path(run_dir)) or {}
    return heartbeat.get("attempt", attempt) == attempt and history.is_alive(run_dir)


def _not_running(run: history.History) -> Answer:
    if not run.attempts:
        why = "it has not started"
    elif run.attempts[-1].requeued:
        job = run.attempts[-1].job
        why = f"job {job} was requeued at step {run.step}. If it still waits, scancel {job} ends it"
    else:
        why = f"it {run.attempts[-1].reason} at step {run.step}"
    return Answer(run.dir, "not_running", f"{run.dir} is not running: {why}", run.step)


def _answer_from(reply: dict[str, Any], run_dir: Path, job: str, *, stop: bool, requeue: bool) -> Answer:
    """Put the job's reply into words. `stop` and `requeue` say what the user has asked for."""
    step = reply.get("step")
    checkpoint = reply.get("checkpoint")
    if "error" in reply:
        return Answer(run_dir, "failed", f"{job} did not save: {reply['error']}", step)
    about_the_save = f"saved step {step} to {checkpoint}"
    if "outcome" not in reply:
        return Answer(run_dir, "done", f"{job} {about_the_save}, and goes on", step, checkpoint)

    # The attempt has ended.
    outcome = Outcome.from_json(reply["outcome"])
    has_failed = outcome.context.failure is not None
    has_saved = outcome.progress.saved_step == step and not has_failed
    if not has_saved:
        about_the_save = f"did not save step {step}"
        if outcome.detail:
            about_the_save += f" ({outcome.detail})"
    elif outcome.progress.self_saved:
        about_the_save = f"was told to save step {step} by itself"

    ending = _describe_ending(outcome, stop=stop, requeue=requeue)
    is_done = has_saved and ending.is_as_asked
    if stop and outcome.code == 0 and not has_failed:
        is_done = True  # A training that has finished needs no save in order to stop.
    message = f"{job} {about_the_save}, and {ending.text}"
    return Answer(run_dir, "done" if is_done else "failed", message, step, checkpoint, outcome.comes_back)


class _RequestEnding(NamedTuple):
    text: str
    """What has become of the job, as the end of a sentence."""
    is_as_asked: bool = True


def _describe_ending(outcome: Outcome, *, stop: bool, requeue: bool) -> _RequestEnding:
    if outcome.code == 0:
        return _RequestEnding("has finished")
    if outcome.comes_back:
        if stop and not requeue:
            return _RequestEnding(
                "was requeued by Slurm meanwhile. To end it, use scancel", is_as_asked=False
            )
        return _RequestEnding("is requeued")
    if not requeue:
        return _RequestEnding("has stopped")
    if outcome.unreachable:
        return _RequestEnding("has stopped. It cannot reach Slurm, so check squeue for the requeue")
    if outcome.state is JobState.NO_SLURM and outcome.code == AGAIN:
        return _RequestEnding(
            "has stopped with exit code 75. It is no Slurm job, so only its launcher can start it again"
        )
    if outcome.problem:
        why = outcome.problem
    elif outcome.code == AGAIN:
        why = "its option requeue is off"
    else:
        why = f"it {outcome.reason}"
    return _RequestEnding(f"has stopped, but is not requeued: {why}", is_as_asked=False)
