"""Finds the one setting that would have saved a run the most time. `preempt status` prints it.

Each kind of lost time has one setting that reduces it. If the job had that setting already, we advise a
higher or lower value, or nothing. The record of an earlier release does not say which settings the job had,
so for such a run we never advise turning one on.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from preempt._run.attempts import AttemptSummary

# Advice is given only if it would have saved more than this share of the run's time.
_LEAST_SHARE_SAVED = 0.01
# Periodic saves may cost this share of the run's time before we count them as a loss.
_FAIR_SHARE_OF_SAVES = 0.01


@dataclasses.dataclass(frozen=True)
class Advice:
    setting: str
    saves_s: float
    """The most time that the setting could have saved."""
    why: str
    """Where that time was lost."""


def best_advice(attempts: Sequence[AttemptSummary], wall_s: float) -> Advice | None:
    """Return the advice that saves the most, or None if none is worth giving."""
    save_interval = "save_every_steps" if _had(attempts, "save_every_steps") else "save_every_s"
    lost_to_kills_s = sum(each.lost_s for each in attempts if each.outcome in ("killed", "lost", "hung"))
    lost_to_late_stops_s = sum(each.lost_s for each in attempts if each.outcome == "late")
    excess_saving_s = sum(each.saving_s for each in attempts) - _FAIR_SHARE_OF_SAVES * wall_s
    candidates = [
        Advice(f"a lower {save_interval}", lost_to_kills_s, "work that kills have lost"),
        Advice("a higher lead_s", lost_to_late_stops_s, "work that stops had no time to save"),
        _advice_on_hangs(attempts),
        _advice_on_retries(attempts),
        _advice_on_the_time_limit(attempts),
        Advice(f"a higher {save_interval}", excess_saving_s, "periodic saves"),
    ]
    best = max(candidates, key=lambda advice: advice.saves_s)
    if best.saves_s <= _LEAST_SHARE_SAVED * wall_s:
        return None
    return best


def _had(attempts: Sequence[AttemptSummary], setting: str) -> bool:
    return any(attempt.settings.get(setting) for attempt in attempts)


def _advice_on_hangs(attempts: Sequence[AttemptSummary]) -> Advice:
    hung = [attempt for attempt in attempts if attempt.outcome == "hung" and attempt.settings]
    idle_s = sum(attempt.idle_s for attempt in hung)
    if _had(attempts, "hang_timeout_s"):
        return Advice("a lower hang_timeout_s", idle_s, "hangs")
    return Advice("hang_timeout_s", idle_s, "hangs that lasted until the group's timeout")


def _advice_on_retries(attempts: Sequence[AttemptSummary]) -> Advice:
    queue_s = 0.0
    for attempt, following in itertools.pairwise(attempts):
        came_back_after_a_crash = attempt.requeued and attempt.outcome in ("lost", "hung")
        # If a retry was left, the job has used it, or had a reason to leave its nodes.
        if came_back_after_a_crash and attempt.settings.get("retries_left") == 0:
            queue_s += following.queue_s or 0
    setting = "a higher --retry" if _had(attempts, "retries_left") else "preempt run --retry 3"
    return Advice(setting, queue_s, "the queue after crashes")


def _advice_on_the_time_limit(attempts: Sequence[AttemptSummary]) -> Advice:
    waiting_s = 0.0
    for attempt, following in itertools.pairwise(attempts):
        if attempt.job and attempt.cause in ("warning", "deadline"):  # Without Slurm there is no time limit.
            waiting_s += following.queue_s or 0
            waiting_s += following.startup_s or 0
    return Advice("a longer --time", waiting_s, "the queue and start-up after time limits")
