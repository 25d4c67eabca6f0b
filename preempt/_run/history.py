"""A run's record, read as attempts: what each one did, kept and lost."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from preempt._run import lock, record
from preempt._run.files import read_json
from preempt._waits import waits
from preempt.errors import PreemptError

_DEPTH = 6  # A Hydra sweep has runs at multirun/DATE/TIME/NUMBER/preempt/NAME.


@dataclasses.dataclass
class AttemptSummary:
    number: int
    started_at: float
    ended_at: float
    """Or when it was last seen."""
    job: str | None = None
    nodes: str | None = None
    world_size: int | None = None
    first_step: int | None = None
    """None if it ended before `resume()`."""
    last_step: int | None = None
    saved_step: int | None = None
    outcome: str = "killed"
    """The record's, or running, or killed."""
    reason: str = "was killed"
    notice: str | None = None
    detail: str | None = None
    exit_code: int | None = None
    requeued: bool = False
    signal_to_saved_s: float | None = None
    lost_steps: int = 0
    queue_s: float | None = None
    """Since the attempt before ended."""
    training_at: float | None = None
    training_s: float = 0.0
    kept_s: float = 0.0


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
    at, pid = _number(beat, "at"), _count(beat, "pid")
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
        if (number := _count(event, "attempt")) is not None and _number(event, "at") is not None:
            grouped.setdefault(number, []).append(event)
    if beat and (number := _count(beat, "attempt")) in grouped and _number(beat, "at") is not None:
        grouped[number].append({"event": "died", "at": running_at or beat["at"], "step": beat.get("step")})
    attempts = [_attempt(number, grouped[number]) for number in sorted(grouped)]
    if not attempts:
        return History(run_dir, None, "empty", 0, None, 0, 0.0, 0.0, 0.0, None, [])
    last = attempts[-1]
    if running_at is not None and last.outcome == "killed":
        last.outcome, last.reason = "running", "is running"
    _count_kept_steps(attempts)
    trained = next((each for each in reversed(attempts) if each.last_step is not None), last)
    wall_s = max(last.ended_at - attempts[0].started_at, 0.0)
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
    )


def _attempt(number: int, events: list[Mapping[str, Any]]) -> AttemptSummary:
    latest = {str(event.get("event")): event for event in events}
    start, resume, stop, end = (latest.get(kind, {}) for kind in ("start", "resume", "stop", "end"))
    saves = [event for event in events if event.get("event") == "save"]
    attempt = AttemptSummary(
        number,
        started_at=start.get("at", events[0]["at"]),
        ended_at=end.get("at", max(event["at"] for event in events)),
        job=start.get("job"),
        nodes=start.get("nodes"),
        world_size=_count(start, "world_size"),
        notice=stop.get("what"),
        signal_to_saved_s=next(filter(None, (_number(save, "signal_to_saved_s") for save in saves)), None),
    )
    if end:
        attempt.outcome, attempt.reason = str(end.get("outcome")), str(end.get("reason"))
        attempt.detail, attempt.exit_code = end.get("detail") or None, _count(end, "code")
        attempt.requeued = bool(end.get("comes_back"))
    if resume or saves:
        attempt.first_step = first = _count(resume, "step") or 0
        attempt.last_step = max(_count(event, "step") or 0 for event in events)
        saved = [_count(end, "saved_step"), *(_count(save, "step") for save in saves)]
        attempt.saved_step = max([first, *filter(None, saved)])
        attempt.training_at = began = resume.get("at", attempt.started_at)
        until = stop.get("at", attempt.ended_at)
        waits = [save for save in saves if save.get("kind") in ("asked", "final") and save["at"] <= until]
        attempt.training_s = max(until - began - sum(_number(save, "seconds") or 0 for save in waits), 0.0)
    return attempt


def _count_kept_steps(attempts: list[AttemptSummary]) -> None:
    """What an attempt kept depends on where later ones began, which a damaged checkpoint moves back."""
    floor: int | None = None
    for index, attempt in reversed(list(enumerate(attempts))):
        if index:
            attempt.queue_s = max(attempt.started_at - attempts[index - 1].ended_at, 0.0)
        first, last = attempt.first_step, attempt.last_step
        if first is None or last is None:
            continue
        if floor is None:
            floor = last if attempt.outcome in ("running", "finished") else attempt.saved_step or 0
        kept = max(min(floor, last) - first, 0)
        attempt.lost_steps = last - first - kept
        attempt.kept_s = attempt.training_s * kept / (last - first) if kept else 0.0
        floor = min(floor, first)


def _number(event: Mapping[str, Any], key: str) -> float | None:
    value = event.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _count(event: Mapping[str, Any], key: str) -> int | None:
    return value if isinstance(value := event.get(key), int) else None
