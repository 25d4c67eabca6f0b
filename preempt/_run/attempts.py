"""One attempt's events in the record, as what it did, kept and lost."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any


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
    """From the end of the attempt before to `launched_at`."""
    training_at: float | None = None
    training_s: float = 0.0
    kept_s: float = 0.0
    launched_at: float = 0.0
    """When its command was started. In a record of version 0.1, when its guard was."""
    startup_s: float | None = None
    """From then until its state was loaded."""
    cause: str | None = None
    lost_s: float = 0.0
    idle_s: float = 0.0
    """Between its last safe point and the end of a hang."""
    saving_s: float = 0.0
    """What its periodic saves have cost."""


def summarize_attempt(number: int, events: list[Mapping[str, Any]]) -> AttemptSummary:
    latest = {str(event.get("event")): event for event in events}
    start, resume, stop, end = (latest.get(kind, {}) for kind in ("start", "resume", "stop", "end"))
    saves = [event for event in events if event.get("event") == "save"]
    attempt = AttemptSummary(
        number,
        started_at=start.get("at", events[0]["at"]),
        ended_at=end.get("at", max(event["at"] for event in events)),
        job=start.get("job"),
        nodes=start.get("nodes"),
        world_size=count_in(start, "world_size"),
        notice=stop.get("what"),
        signal_to_saved_s=next(filter(None, (number_in(save, "signal_to_saved_s") for save in saves)), None),
    )
    attempt.launched_at = min(number_in(start, "launched_at") or math.inf, attempt.started_at)
    attempt.cause, attempt.idle_s = end.get("cause"), number_in(latest.get("hang", {}), "seconds") or 0.0
    attempt.saving_s = sum(number_in(each, "cost_s") or 0 for each in saves if each.get("kind") == "periodic")
    if end:
        attempt.outcome, attempt.reason = str(end.get("outcome")), str(end.get("reason"))
        attempt.detail, attempt.exit_code = end.get("detail") or None, count_in(end, "code")
        attempt.requeued = bool(end.get("comes_back"))
    if resume or saves:
        attempt.first_step = first = count_in(resume, "step") or 0
        attempt.last_step = max(count_in(event, "step") or 0 for event in events)
        saved = [count_in(end, "saved_step"), *(count_in(save, "step") for save in saves)]
        attempt.saved_step = max([first, *filter(None, saved)])
        attempt.training_at = began = resume.get("at", attempt.started_at)
        until = stop.get("at", attempt.ended_at)
        waits = [save for save in saves if save.get("kind") in ("asked", "final") and save["at"] <= until]
        attempt.training_s = max(
            until - attempt.idle_s - began - sum(number_in(save, "seconds") or 0 for save in waits), 0.0
        )
    return attempt


def count_kept_steps(attempts: list[AttemptSummary]) -> None:
    """What an attempt kept depends on where later ones began, which a damaged checkpoint moves back."""
    floor: int | None = None
    for index, attempt in reversed(list(enumerate(attempts))):
        if index:
            attempt.launched_at = min(
                max(attempt.launched_at, attempts[index - 1].ended_at), attempt.started_at
            )
            attempt.queue_s = max(attempt.launched_at - attempts[index - 1].ended_at, 0.0)
        attempt.startup_s = (attempt.training_at or attempt.ended_at) - attempt.launched_at
        first, last = attempt.first_step, attempt.last_step
        if first is None or last is None:
            continue
        if floor is None:
            floor = last if attempt.outcome in ("running", "finished") else attempt.saved_step or 0
        kept = max(min(floor, last) - first, 0)
        attempt.lost_steps = last - first - kept
        attempt.kept_s = attempt.training_s * kept / (last - first) if kept else 0.0
        attempt.lost_s = attempt.training_s - attempt.kept_s if attempt.lost_steps else 0.0
        floor = min(floor, first)


def number_in(event: Mapping[str, Any], key: str) -> float | None:
    value = event.get(key)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def count_in(event: Mapping[str, Any], key: str) -> int | None:
    return value if isinstance(value := event.get(key), int) else None
