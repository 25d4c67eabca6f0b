"""A run's record, read as attempts: what each one did, kept and lost."""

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
from preempt._base.waits import waits
from preempt._run import lock, record
from preempt._run.advice import Advice, best_advice
from preempt._run.attempts import AttemptSummary, count_in, count_kept_steps, number_in, summarize_attempt
from preempt.errors import PreemptError

_DEPTH = 6  # A Hydra sweep has runs at multirun/DATE/TIME/NUMBER/preempt/NAME.


@dataclasses.dataclass(frozen=True)
class History:
    dir: Path
    run_id: str | None
    state: str
    """The last attempt's outcome, or requeued."""
    step: int
    saved_step: int | None
    lost_steps: int
    wall_s: float
    queue_s: float
    kept_s: float
    kept_share: float | None
    attempts: list[AttemptSummary]
    startup_s: float = 0.0
    advice: Advice | None = None
    found: list[str] = dataclasses.field(default_factory=list)
    """What the checkpoints hold beside the objects that were given to `resume()`."""


def find(folder: Path) -> list[Path]:
    """The runs at or below `folder`, in natural order."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise PreemptError(f"{folder} {problem}. Name the folder of a run, a job or a sweep.")
    runs = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        if record.FILE in files:
            runs.append(here)
        deeper = len(here.relative_to(folder).parts) < _DEPTH
        folders[:] = [name for name in folders if deeper and not re.match(r"\.|step-\d", name)]
    if not runs:
        raise PreemptError(
            f"{folder} holds no run: there is no {record.FILE} in or below it. "
            "A job names its run folder in its first line of output."
        )
    # A link such as `latest` gives way to the folder that it points at.
    unique = {run.resolve(): run for run in sorted(runs, key=lambda run: run.absolute() == run.resolve())}
    return sorted(unique.values(), key=lambda run: re.sub(r"\d+", lambda n: n[0].zfill(20), str(run)))


def read_all(runs: Iterable[Path]) -> list[History]:
    with ThreadPoolExecutor(64) as pool:  # Each may wait for a heartbeat.
        return list(pool.map(read, runs))


def read(run_dir: Path) -> History:
    """The run as it stands. May wait a few seconds, to tell a running attempt from a killed one."""
    before = summarize(run_dir, record.read(run_dir))
    if before.state != "killed":
        return before
    alive = is_alive(run_dir)
    events = record.read(run_dir)  # It may have ended, or started again, while we looked.
    alive = alive or len(summarize(run_dir, events).attempts) > len(before.attempts)
    return summarize(run_dir, events, read_json(lock.path(run_dir)), time.time() if alive else None)


def is_alive(run_dir: Path) -> bool:
    """Whether a process holds the run. Trying the flock would tell, but could turn away a job that starts."""
    beat = read_json(lock.path(run_dir)) or {}
    at, pid = number_in(beat, "at"), count_in(beat, "pid")
    if beat.get("released") or at is None or not pid:
        return False
    if beat.get("host") != socket.gethostname():
        return lock.is_beating(run_dir)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() <= at + 1 and process.status() != psutil.STATUS_ZOMBIE:
            return True
    # A container may share our host's name, but not its pids.
    time.sleep(min(max(at + 1.25 * waits.lock_beat_s - time.time(), 0), 2 * waits.lock_beat_s))
    later = read_json(lock.path(run_dir)) or beat
    return later != beat and not later.get("released")


def summarize(
    run_dir: Path,
    events: list[dict[str, Any]],
    beat: Mapping[str, Any] | None = None,
    running_at: float | None = None,
) -> History:
    """`beat` is the lock's last heartbeat, and `running_at` the time, if the last attempt is alive."""
    grouped: dict[int, list[Mapping[str, Any]]] = {}
    for event in events:
        if (number := count_in(event, "attempt")) is not None and number_in(event, "at") is not None:
            grouped.setdefault(number, []).append(event)
    if beat and (number := count_in(beat, "attempt")) in grouped and number_in(beat, "at") is not None:
        grouped[number].append({"event": "died", "at": running_at or beat["at"], "step": beat.get("step")})
    attempts = [summarize_attempt(number, grouped[number]) for number in sorted(grouped)]
    if not attempts:
        return History(run_dir, None, "empty", 0, None, 0, 0.0, 0.0, 0.0, None, [])
    last = attempts[-1]
    if running_at is not None and last.outcome == "killed":
        last.outcome, last.reason = "running", "is running"
    count_kept_steps(attempts)
    trained = next((each for each in reversed(attempts) if each.last_step is not None), last)
    wall_s = max(last.ended_at - attempts[0].launched_at, 0.0)
    kept_s = sum(each.kept_s for each in attempts)
    return History(
        dir=run_dir,
        run_id=next((event["run_id"] for event in events if event.get("run_id")), None),
        state="requeued" if last.requeued else last.outcome,
        step=trained.last_step or 0,
        saved_step=trained.saved_step or None,
        lost_steps=sum(each.lost_steps for each in attempts),
        wall_s=wall_s,
        queue_s=sum(each.queue_s or 0.0 for each in attempts),
        kept_s=kept_s,
        kept_share=min(kept_s / wall_s, 1.0) if wall_s else None,
        attempts=attempts,
        startup_s=sum(each.startup_s or 0.0 for each in attempts),
        advice=best_advice(attempts, wall_s),
        found=next((each.get("names", []) for each in reversed(events) if each.get("event") == "found"), []),
    )
