"""Finds runs in a folder, and reads each one's record as its history. `preempt status` shows the result.

The record does not say whether its last attempt is still running, since a killed process writes no end.
So we also look at the heartbeat in the run's lock file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from preempt._base.json_files import read_json
from preempt._base.log import log
from preempt._base.waits import waits
from preempt._run import lock, record
from preempt._run.advice import Advice, best_advice
from preempt._run.attempts import AttemptSummary, count_in, count_kept_steps, number_in, summarize_attempt
from preempt.errors import PreemptError

_DEPTH = 6  # A Hydra sweep has runs at multirun/DATE/TIME/NUMBER/preempt/NAME.
_HIDDEN_OR_CHECKPOINT = re.compile(r"\.|step-\d")


@dataclasses.dataclass(frozen=True)
class History:
    """What has happened to one run. `preempt status --json` prints these fields."""

    dir: Path
    run_id: str | None
    state: str
    """The outcome of the last attempt, or "requeued", or "empty" if there was no attempt."""
    step: int
    saved_step: int | None
    lost_steps: int
    wall_s: float
    """The time from the first launch to the end of the last attempt."""
    queue_s: float
    kept_s: float
    """The time spent on steps that were not lost."""
    kept_share: float | None
    attempts: list[AttemptSummary]
    startup_s: float = 0.0
    advice: Advice | None = None
    found: list[str] = dataclasses.field(default_factory=list)
    """What the checkpoints hold beside the objects that were given to `resume()`."""


def find(folder: Path) -> list[Path]:
    """Return the runs at or below `folder`. Numbers in their names are sorted as numbers."""
    unreadable: list[OSError] = []
    runs = []
    for parent, subfolders, files in os.walk(folder, onerror=unreadable.append, followlinks=True):
        here = Path(parent)
        if record.FILE in files:
            runs.append(here)
        if len(here.relative_to(folder).parts) >= _DEPTH:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not _HIDDEN_OR_CHECKPOINT.match(name)]

    if not runs:
        raise PreemptError(_why_no_run_was_found(folder, unreadable))
    for error in unreadable:
        log.warning("%s cannot be read (%s), so any runs in it are not shown", error.filename, error.strerror)
    return sorted(_without_links(runs), key=_with_padded_numbers)


def _why_no_run_was_found(folder: Path, unreadable: list[OSError]) -> str:
    if not unreadable:
        return (
            f"{folder} holds no run: there is no {record.FILE} in or below it. "
            "A job names its run folder in its first line of output."
        )
    error = unreadable[0]
    if isinstance(error, FileNotFoundError):
        return f"{error.filename} does not exist. Name the folder of a run, a job or a sweep."
    if isinstance(error, NotADirectoryError):
        return f"{error.filename} is not a folder. Name the folder of a run, a job or a sweep."
    return (
        f"{error.filename} cannot be read: {error.strerror}. So it is not known whether it holds a run. "
        "Run this command as a user who may read that folder."
    )


def _without_links(runs: list[Path]) -> list[Path]:
    """Name each run once. A link such as `latest` gives way to the folder that it points at."""
    by_real_path: dict[Path, Path] = {}
    for run in runs:
        real_path = run.resolve()
        if real_path not in by_real_path or run.absolute() == real_path:
            by_real_path[real_path] = run
    return list(by_real_path.values())


def _with_padded_numbers(run: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(run))


def read_all(runs: Iterable[Path]) -> list[History]:
    with ThreadPoolExecutor(64) as pool:  # Each may wait for a heartbeat.
        return list(pool.map(read, runs))


def read(run_dir: Path) -> History:
    """Return a run's history. This may wait a few seconds, to tell a running attempt from a killed one."""
    before = summarize(run_dir, record.read(run_dir))
    if before.state != "killed":
        return before
    was_alive = is_alive(run_dir)
    events = record.read(run_dir)  # The run may have ended, or started again, while we looked.
    has_started_again = len(summarize(run_dir, events).attempts) > len(before.attempts)
    running_at = None
    if was_alive or has_started_again:
        running_at = time.time()
    return summarize(run_dir, events, read_json(lock.path(run_dir)), running_at)


def is_alive(run_dir: Path) -> bool:
    """Whether a process holds the run. Trying its lock would tell, but could turn away a job that starts."""
    beat = read_json(lock.path(run_dir)) or {}
    beat_at = number_in(beat, "at")
    pid = count_in(beat, "pid")
    if beat.get("released") or beat_at is None or not pid:
        return False
    if beat.get("host") != socket.gethostname():
        return lock.is_beating(run_dir)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        is_the_same_process = process.create_time() <= beat_at + 1  # A pid can be used again.
        if is_the_same_process and process.status() != psutil.STATUS_ZOMBIE:
            return True

    # A container may share our host's name, but not its pids. So we wait for the next heartbeat.
    until_next_beat_s = max(beat_at + 1.25 * waits.lock_beat_s - time.time(), 0)
    time.sleep(min(until_next_beat_s, 2 * waits.lock_beat_s))
    later = read_json(lock.path(run_dir)) or beat
    return later != beat and not later.get("released")


def summarize(
    run_dir: Path,
    events: list[dict[str, Any]],
    beat: Mapping[str, Any] | None = None,
    running_at: float | None = None,
) -> History:
    """Turn a record's events into a history.

    `beat` is the last heartbeat in the lock file. `running_at` is the time now, if the last attempt is alive.
    """
    by_attempt = _events_by_attempt(events)
    if beat:
        _add_heartbeat(by_attempt, beat, running_at)
    attempts = [summarize_attempt(number, by_attempt[number]) for number in sorted(by_attempt)]
    if not attempts:
        return History(run_dir, None, "empty", 0, None, 0, 0.0, 0.0, 0.0, None, [])

    last = attempts[-1]
    if running_at is not None and last.outcome == "killed":
        last.outcome = "running"
        last.reason = "is running"
    count_kept_steps(attempts)
    last_that_trained = last
    for attempt in attempts:
        if attempt.last_step is not None:
            last_that_trained = attempt
    wall_s = max(last.ended_at - attempts[0].launched_at, 0.0)
    kept_s = sum(attempt.kept_s for attempt in attempts)
    return History(
        dir=run_dir,
        run_id=_run_id_in(events),
        state="requeued" if last.requeued else last.outcome,
        step=last_that_trained.last_step or 0,
        saved_step=last_that_trained.saved_step or None,
        lost_steps=sum(attempt.lost_steps for attempt in attempts),
        wall_s=wall_s,
        queue_s=sum(attempt.queue_s or 0.0 for attempt in attempts),
        kept_s=kept_s,
        kept_share=min(kept_s / wall_s, 1.0) if wall_s else None,
        attempts=attempts,
        startup_s=sum(attempt.startup_s or 0.0 for attempt in attempts),
        advice=best_advice(attempts, wall_s),
        found=_found_names_in(events),
    )


def _events_by_attempt(events: list[dict[str, Any]]) -> dict[int, list[Mapping[str, Any]]]:
    by_attempt: dict[int, list[Mapping[str, Any]]] = {}
    for event in events:
        number = count_in(event, "attempt")
        if number is not None and number_in(event, "at") is not None:
            by_attempt.setdefault(number, []).append(event)
    return by_attempt


def _add_heartbeat(
    by_attempt: dict[int, list[Mapping[str, Any]]], beat: Mapping[str, Any], running_at: float | None
) -> None:
    """Add the heartbeat as the last event of its attempt, since it says how far that attempt has come."""
    number = count_in(beat, "attempt")
    if number in by_attempt and number_in(beat, "at") is not None:
        by_attempt[number].append({"event": "died", "at": running_at or beat["at"], "step": beat.get("step")})


def _run_id_in(events: list[dict[str, Any]]) -> str | None:
    for event in events:
        if event.get("run_id"):
            return str(event["run_id"])
    return None


def _found_names_in(events: list[dict[str, Any]]) -> list[str]:
    """Return the variables that any attempt has saved. A final save lacks those of an ended function."""
    names = [name for event in events if event.get("event") == "found" for name in event.get("names", [])]
    return list(dict.fromkeys(map(str, names)))
