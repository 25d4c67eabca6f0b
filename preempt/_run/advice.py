"""Which one setting would have saved a run the most time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from preempt._run.attempts import AttemptSummary

_WORTH_SAYING = 0.01
"""Of the run's time."""


@dataclasses.dataclass(frozen=True)
class Advice:
    setting: str
    saves_s: float
    """At most."""
    why: str


def best_advice(attempts: Sequence[AttemptSummary], wall_s: float) -> Advice | None:
    def total(field: str, *outcomes: str) -> float:
        return sum(getattr(each, field) for each in attempts if not outcomes or each.outcome in outcomes)

    pairs = list(itertools.pairwise(attempts))
    after_crashes_s = sum(
        later.queue_s or 0 for one, later in pairs if one.outcome in ("lost", "hung") and one.requeued
    )
    after_warnings_s = sum(
        (later.queue_s or 0) + (later.startup_s or 0)
        for one, later in pairs
        if one.cause in ("warning", "deadline")
    )
    found = [
        Advice(
            "a lower save_every_s", total("lost_s", "killed", "lost", "hung"), "work that kills have lost"
        ),
        Advice("a higher lead_s", total("lost_s", "late"), "work that stops had no time to save"),
        Advice("hang_timeout_s", total("idle_s", "hung"), "hangs that lasted until the group's timeout"),
        Advice("preempt run --retry 3", after_crashes_s, "the queue after crashes"),
        Advice("a longer --time", after_warnings_s, "the queue and start-up after time limits"),
        Advice("a higher save_every_s", max(total("saving_s") - 0.01 * wall_s, 0), "periodic saves"),
    ]
    most = max(found, key=lambda each: each.saves_s)
    return most if most.saves_s > _WORTH_SAYING * wall_s else None
