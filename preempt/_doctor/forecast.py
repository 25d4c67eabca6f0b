"""Predicts what preemption, the time limit and scancel would do to one launch line on one cluster.

For each event this lists what Slurm, the guard's timer and the script's `timeout` would do, in every order
that can occur. `interpreter` gives the endings, and a prediction is firm only where all of them agree.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from preempt._doctor import interpreter
from preempt._doctor.job_model import JobModel, ModelJob, Status, Stimulus, Submission
from preempt._doctor.plan import POLL_S, JobPlan
from preempt._doctor.report import Prediction

EVENTS = ("preemption", "time_limit", "scancel")
_START_UP_S = 10
"""The least by which a script's clock may be behind the job's."""


def _agreed(values: Iterable[bool | None]) -> bool | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def successors(job: ModelJob) -> list[Submission]:
    """Those of the jobs that the script has submitted that will start."""
    succeeded = job.status == "ended" and job.script_code == 0
    return sorted(one for one in job.successors if one.needs in ("", "ok" if succeeded else "notok"))


@dataclasses.dataclass(frozen=True)
class Forecast:
    plan: JobPlan

    @functools.cached_property
    def endings(self) -> dict[str, list[ModelJob]]:
        """By event, for those that can happen. `failure` and `finish` are training's own exits."""
        courses: dict[str, list[tuple[Stimulus, ...]]] = {
            "preemption": list(self._preemptions()),
            "time_limit": list(self._time_limits()),
            "scancel": [(Stimulus("end", "", status="cancelled"),)],
            "failure": [(Stimulus("exit", "", code=1),)],
            "finish": [(Stimulus("exit", ""),)],
        }
        model = JobModel(self.plan)
        return {
            event: [job for upcoming in orders for job in interpreter.endings(model, upcoming)]
            for event, orders in courses.items()
            if orders
        }

    def _preemptions(self) -> Iterator[tuple[Stimulus, ...]]:
        plan, site, request = self.plan, self.plan.site, self.plan.request
        if not plan.preemptible:
            return
        status: Status = "requeued" if plan.slurm_requeues and site.preempt_mode != "CANCEL" else "cancelled"
        end = Stimulus("end", "", status=status)
        signal, batch, seconds = "TERM", False, plan.seconds_after_term(plan.grace_s)
        if site.sends_user_signal and request:
            signal, batch, seconds = request.signal, request.batch, (site.grace_s or 0) + site.kill_wait_s
        name = f"The SIG{signal} that begins grace time"
        notice = Stimulus("shell" if batch else "steps", name, seconds, signal, "in grace")
        if not site.grace_s:
            yield (end,)
        if site.grace_s != 0:
            yield notice, end

    def _time_limits(self) -> Iterator[tuple[Stimulus, ...]]:
        """Each stimulus comes within a span of seconds before the limit. Spans that overlap are a race."""
        plan, request, timeout = self.plan, self.plan.request, self.plan.launch.first("timeout")
        limit_s = plan.limit_s or math.inf
        spans: dict[Stimulus, tuple[float, float]] = {}
        if plan.limit_s != math.inf:
            spans[Stimulus("end", "", status="out of time")] = (0, -POLL_S)
            if request:
                name = f"SIG{request.signal}, due {request.lead_s} s before the limit,"
                warning = Stimulus(
                    "shell" if request.batch else "steps", name, request.lead_s, request.signal
                )
                spans[warning] = (request.lead_s + POLL_S, request.lead_s)
            if not plan.no_timer:
                margin_s = min(plan.config.lead_s, limit_s / 2)
                timer = Stimulus("timer", "The guard's own timer", plan.good_lead_s)
                latest_s = min(margin_s, (limit_s - 2 * POLL_S) / 2)
                spans[timer] = (max(margin_s, 1.5 * plan.save_s + 3), max(latest_s, 1))
        if timeout and timeout.after_s != 0:
            left_s = limit_s - (timeout.after_s or 0)
            span = (left_s, left_s - _START_UP_S) if timeout.after_s else (math.inf, -math.inf)
            signal = timeout.sends or "TERM"
            seconds = left_s if 0 < left_s < math.inf and timeout.after_s else plan.good_lead_s
            spans[Stimulus("timeout", f"timeout's SIG{signal}", seconds, signal)] = span
        for order in itertools.permutations(spans):
            if order and all(
                spans[one][0] > spans[later][1] for one, later in itertools.combinations(order, 2)
            ):
                yield order

    def returns(self, event: str, job: ModelJob) -> int:
        """How many jobs go on with the training after this ending."""
        in_turn = self.plan.array_runs_in_turn and event != "scancel" and job.status != "requeued"
        return (job.status == "requeued") + len(successors(job)) + in_turn

    def saves(self, event: str) -> bool | None:
        return _agreed(job.saved for job in self.endings[event])

    def comes_back(self, event: str) -> bool | None:
        waits_in_line = event != "scancel" and self.plan.is_singleton
        return _agreed(
            bool(self.returns(event, job)) or (None if job.unfollowed or waits_in_line else False)
            for job in self.endings[event]
        )

    def worst(self, event: str) -> ModelJob | None:
        def merit(job: ModelJob) -> tuple[bool, bool, bool]:
            returns = self.returns(event, job)
            return bool(returns) != (event == "scancel"), job.saved, returns < 2

        return min(self.endings[event], key=merit, default=None)

    def story(self, event: str) -> str:
        """The course of the worst ending, in words."""
        if not (job := self.worst(event)):
            return "The script cannot be followed as far as its training."
        returns = self.returns(event, job)
        if returns > 1:
            last = f"{returns} jobs then go on with the one training."
        elif returns:
            last = "The job is requeued." if job.status == "requeued" else "The next job takes over."
        elif job.unfollowed:
            last = f"The job comes back only if {job.unfollowed} sees to that."
        elif self.plan.is_singleton and event != "scancel":
            last = "Training goes on only if another job of this name is waiting."
        else:
            last = "The job does not come back."
        return " ".join([*job.story, last])

    def outcomes(self) -> dict[str, Prediction]:
        site = self.plan.site
        found = {event: self._predict(event) for event in EVENTS if event in self.endings}
        verb = "suspends jobs and resumes them" if site.preempt_mode == "SUSPEND" else "does not preempt"
        moot = {
            "preemption": Prediction(f"partition {site.partition} {verb}, so nothing is lost."),
            "time_limit": Prediction("the job has none."),
        }
        if "preemption" in found:
            found["preemption"] = self._with_site(found["preemption"])
        return {event: found.get(event) or moot[event] for event in EVENTS}

    def _predict(self, event: str) -> Prediction:
        saves, comes_back, text = self.saves(event), self.comes_back(event), self.story(event)
        if self.endings[event] and None in (saves, comes_back):
            text = f"not certain. At worst: {text}"
        stops = [job.stopped_by.seconds for job in self.endings[event] if job.saved and job.stopped_by]
        if not stops:
            return Prediction(text, 0 if saves is False else None, saves, comes_back)
        seconds, save_s = min(stops), self.plan.save_s
        text += f" There are {seconds:.0f} s to finish the step and save"
        if save_s > seconds:
            text += f": too few, as that takes {save_s:.0f} s"
            saves = None if save_s <= max(stops) else False
        return Prediction(f"{text}.", seconds, saves, comes_back)

    def _with_site(self, outcome: Prediction) -> Prediction:
        site = self.plan.site
        if site.grace_s is None:
            detail = "The grace time is unknown, and counted as none."
        elif site.grace_s and not self.plan.grace_s:
            detail = (
                f"The {site.grace_s} s of grace time pass unnoticed, as Slurm tells only what srun starts."
            )
        else:
            detail = f"Grace time is {site.grace_s} s, and KillWait {site.kill_wait_s} s."
        if site.preempt_mode is None and any(job.status == "requeued" for job in self.endings["preemption"]):
            detail += " A site that cancels jobs with no grace time would not requeue it."
            outcome = dataclasses.replace(outcome, comes_back=None)
        return dataclasses.replace(outcome, text=f"{outcome.text} {detail}")
