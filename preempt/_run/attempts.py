"""Sums up one attempt's events in the record: what it did, how much of that was kept, and how much was lost.

A killed attempt writes no last event, and a record may come from an earlier release. So any event, and any
field of an event, may be missing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass
class AttemptSummary:
    """One attempt, as `preempt status` shows it. Fields that end in `_at` are Unix times."""

    number: int
    started_at: float
    """When its guard took the run's folder."""
    ended_at: float
    """When it ended. If the record does not say, when it was last seen."""
    job: str | None = None
    nodes: str | None = None
    world_size: int | None = None
    first_step: int | None = None
    """The step from which it went on. None if it ended before `resume()`."""
    last_step: int | None = None
    saved_step: int | None = None
    outcome: str = "killed"
    """The outcome in its "end" event. Without that event, it is "running" or "killed"."""
    reason: str = "was killed"
    notice: str | None = None
    """What asked it to stop, such as "SIGTERM"."""
    detail: str | None = None
    exit_code: int | None = None
    requeued: bool = False
    signal_to_saved_s: float | None = None
    """The time from the signal to the finished checkpoint."""
    lost_steps: int = 0
    """The steps that a later attempt has to take again."""
    queue_s: float | None = None
    """The time from the end of the attempt before to `launched_at`."""
    training_at: float | None = None
    """When its state was loaded, so that training could begin."""
    training_s: float = 0.0
    kept_s: float = 0.0
    """The part of `training_s` that went into steps that were kept."""
    launched_at: float = 0.0
    """When its command was started. In a record of version 0.1, when its guard was."""
    startup_s: float | None = None
    """The time from `launched_at` to `training_at`."""
    cause: str | None = None
    lost_s: float = 0.0
    """The part of `training_s` that went into `lost_steps`."""
    idle_s: float = 0.0
    """The time between its last safe point and the end of a hang."""
    saving_s: float = 0.0
    """The time that its periodic saves have cost."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings on which `advice` depends. It is empty in a record of release 0.2 or earlier."""


def summarize_attempt(number: int, events: list[Mapping[str, Any]]) -> AttemptSummary:
    """Sum up the events of one attempt. `count_kept_steps` fills in what depends on the other attempts."""
    latest = {str(event.get("event")): event for event in events}
    start = latest.get("start", {})
    resume = latest.get("resume", {})
    stop = latest.get("stop", {})
    end = latest.get("end", {})
    saves = [event for event in events if event.get("event") == "save"]
    periodic_saves = [save for save in saves if save.get("kind") == "periodic"]

    started_at = start.get("at", events[0]["at"])
    attempt = AttemptSummary(
        number,
        started_at=started_at,
        ended_at=end.get("at", max(event["at"] for event in events)),
        launched_at=min(number_in(start, "launched_at") or math.inf, started_at),
        job=start.get("job"),
        nodes=start.get("nodes"),
        settings=start.get("settings", {}),
        world_size=count_in(start, "world_size"),
        notice=stop.get("what"),
        cause=end.get("cause"),
        signal_to_saved_s=_signal_to_saved_s(saves),
        idle_s=number_in(latest.get("hang", {}), "seconds") or 0.0,
        saving_s=_total(periodic_saves, "cost_s"),
    )
    if end:
        attempt.outcome = str(end.get("outcome"))
        attempt.reason = str(end.get("reason"))
        attempt.detail = end.get("detail") or None
        attempt.exit_code = count_in(end, "code")
        attempt.requeued = bool(end.get("comes_back"))
    if not resume and not saves:
        return attempt  # It never came to training.

    attempt.first_step = _step_in(resume)
    attempt.last_step = max(_step_in(event) for event in events)
    saved_steps = [_step_in(save) for save in saves]
    attempt.saved_step = max(attempt.first_step, _step_in(end, "saved_step"), *saved_steps)

    began_at = resume.get("at", started_at)
    stopped_at = stop.get("at", attempt.ended_at)
    blocking_saves = [save for save in saves if save.get("kind") in ("asked", "final")]
    blocked_s = _total([save for save in blocking_saves if save["at"] <= stopped_at], "seconds")
    attempt.training_at = began_at
    attempt.training_s = max(stopped_at - attempt.idle_s - began_at - blocked_s, 0.0)
    return attempt


def count_kept_steps(attempts: list[AttemptSummary]) -> None:
    """Fill in what depends on the other attempts: the time in the queue, and the work that was kept."""
    for index, attempt in enumerate(attempts):
        if index > 0:
            previous_end = attempts[index - 1].ended_at
            # One command may run several attempts, so it may have been launched before the last one ended.
            attempt.launched_at = min(max(attempt.launched_at, previous_end), attempt.started_at)
            attempt.queue_s = max(attempt.launched_at - previous_end, 0.0)
        attempt.startup_s = (attempt.training_at or attempt.ended_at) - attempt.launched_at
    _split_into_kept_and_lost(attempts)


def _split_into_kept_and_lost(attempts: list[AttemptSummary]) -> None:
    """An attempt's steps are kept up to the lowest step from which any later attempt went on.

    Its own last save is no guide: if that checkpoint was damaged, the next attempt began further back.
    """
    kept_up_to: int | None = None
    for attempt in reversed(attempts):
        first = attempt.first_step
        last = attempt.last_step
        if first is None or last is None:
            continue
        if kept_up_to is None:  # This is the newest attempt that has trained.
            kept_up_to = attempt.saved_step or 0
            if attempt.outcome in ("running", "finished"):
                kept_up_to = last
        kept_steps = max(min(kept_up_to, last) - first, 0)
        attempt.lost_steps = last - first - kept_steps
        attempt.kept_s = attempt.training_s * kept_steps / (last - first) if kept_steps else 0.0
        attempt.lost_s = attempt.training_s - attempt.kept_s if attempt.lost_steps else 0.0
        kept_up_to = min(kept_up_to, first)


def number_in(event: Mapping[str, Any], key: str) -> float | None:
    """Return a field of an event if it is a finite number, and otherwise None."""
    value = event.get(key)
    if isinstance(value, int | float) and math.isfinite(value):
        return value
    return None


def count_in(event: Mapping[str, Any], key: str) -> int | None:
    """Return a field of an event if it is an integer, and otherwise None."""
    value = event.get(key)
    return value if isinstance(value, int) else None


def _step_in(event: Mapping[str, Any], key: str = "step") -> int:
    return count_in(event, key) or 0


def _total(events: list[Mapping[str, Any]], key: str) -> float:
    return sum(number_in(event, key) or 0 for event in events)


def _signal_to_saved_s(saves: list[Mapping[str, Any]]) -> float | None:
    for save in saves:
        seconds = number_in(save, "signal_to_saved_s")
        if seconds:
            return seconds
    return None
