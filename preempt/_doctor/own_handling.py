"""Checks a script that deals with stops itself: by traps, `timeout`, `scontrol requeue` or a chain of jobs.

No fixed advice suits these, since the usual lines can disarm a trap or make the job come back twice. So the
findings come from the forecast, and the edits from a search: each combination of a few changes is applied and
forecast in turn, and the one with the fewest faults wins.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

from preempt._doctor import remedies
from preempt._doctor.forecast import EVENTS, Forecast, successors
from preempt._doctor.job_model import ModelJob, Submission
from preempt._doctor.launch import REQUEUES, SUBMITS
from preempt._doctor.plan import JobPlan
from preempt._doctor.report import WHEN, Finding, Severity, TextChange
from preempt._doctor.shell import signal_name

Changes = tuple[TextChange, ...]
Foresee = Callable[[Changes], Forecast]
"""The forecast for the same launch line, once these changes are made to the script."""


def applies(plan: JobPlan) -> bool:
    if plan.launch.has("timeout") or plan.array_runs_in_turn or plan.is_singleton or plan.config.chain:
        return True
    for node in plan.tree.walk():
        words = [word.text for word in node.command.words] if node.command else [""]
        if words[0] == "trap" and {*map(signal_name, words[2:])} - {"EXIT", "ERR"}:
            return True
        if words[0] in ("source", ".") and re.search(r"\btrap\s", plan.files.read("".join(words[1:2])) or ""):
            return True
        if SUBMITS.search(" ".join(word.text for word in node.words)):
            return True
    return False


def check(forecast: Forecast, foresee: Foresee) -> Iterator[Finding]:
    plan = forecast.plan
    revivals = list(_revivals(forecast))
    settled = tuple(change for finding in revivals for change in finding.changes)
    changes = min(
        _candidates(forecast), key=lambda some: _cost(foresee(settled + some), forecast) + len(some)
    )
    found = [*faults(forecast), *_risks(forecast)]
    if not found and revivals and _submitted_when_ending(forecast):
        found = [revivals.pop()]
    elif not found and changes:
        found = [advice(plan, ())]
    yield from revivals
    for finding in sorted(found, key=lambda one: one.severity != "error"):
        message = finding.message + remedies.why_this_way(changes)
        yield Finding(finding.severity, finding.code, message, finding.line, finding.changes + changes)
        changes = ()


def advice(plan: JobPlan, changes: Changes) -> Finding:
    message = (
        "The job may be lost if a signal comes before Python has made its first guard or callback, or if all "
        "ranks abort. `preempt run` brings it back from these too."
    )
    return Finding("note", "unsupervised", message, plan.line, changes)


def faults(forecast: Forecast) -> Iterator[Finding]:
    """A finding for each event that would, or might, cost the save or the job."""
    for event in filter(forecast.endings.__contains__, EVENTS):
        endings = [job for job in forecast.endings[event] if not job.is_lucky]
        unsaved = [_is_unsaved(forecast, event, job) for job in endings]
        lost = [_is_lost(forecast, event, job) for job in endings]
        message = f"{WHEN[event]}: {forecast.story(event)}"
        if endings and all(unsaved):
            yield Finding("error", "signal-unreachable", message, forecast.plan.line)
        elif endings and all(lost) and forecast.comes_back(event) is False:
            yield Finding("error", "job-lost", message, forecast.plan.line)
        elif any(unsaved + lost) or not endings:
            message = f"{WHEN[event]}, at worst: {forecast.story(event)}"
            yield Finding("warning", "signal-unverified", message, forecast.plan.line)


def _is_unsaved(forecast: Forecast, event: str, job: ModelJob) -> bool:
    """Outside `managed`, no save is meant to follow scancel."""
    return not job.saved and (job.status != "cancelled" or forecast.plan.config.mode == "managed")


def _is_lost(forecast: Forecast, event: str, job: ModelJob) -> bool:
    """A partition that cancels with no notice is a finding of its own."""
    site = forecast.plan.site
    is_helpless = event == "preemption" and site.preempt_mode == "CANCEL" and job.status == "cancelled"
    return event != "scancel" and not forecast.returns(event, job) and not is_helpless


def _comes_back_twice(forecast: Forecast) -> list[str]:
    stops = filter(forecast.endings.__contains__, EVENTS[:2])
    return [
        event for event in stops if any(forecast.returns(event, job) > 1 for job in forecast.endings[event])
    ]


def _needs_the_timer(forecast: Forecast) -> bool:
    """Whether only the guard's timer stops the job in time. It does not follow a shortened limit."""
    stops = {job.stopped_by and job.stopped_by.kind for job in forecast.endings.get("time_limit", [])}
    plan = forecast.plan
    was_warned = plan.request and any(
        job.upcoming and job.upcoming[0].kind != "end" for job in forecast.endings.get("time_limit", [])
    )
    return stops == {"timer"} and not was_warned and not plan.launch.has("timeout")


def _risks(forecast: Forecast) -> Iterator[Finding]:
    plan = forecast.plan
    if events := _comes_back_twice(forecast):
        message = (
            f"{WHEN[events[0]]}, the job is requeued and also submits its successor, or submits two. "
            "Each of them goes on with the one training, and multiplies again."
        )
        yield Finding("warning", "comes-back-twice", message, plan.line)
    if _needs_the_timer(forecast):
        message = f"No warning stops the job. {forecast.story('time_limit')}"
        yield Finding("warning", "signal-unreachable" if plan.request else "no-signal", message, plan.line)


def _revivals(forecast: Forecast) -> Iterator[Finding]:
    """The lines that undo an scancel."""
    source, endings = forecast.plan.source, forecast.endings["scancel"]
    for by in sorted({job.requeued_by for job in endings if job.requeued_by}):
        found = REQUEUES.search(source.text, by.start, by.end)
        message = (
            "scancel sends SIGTERM too, and so a trap or a later line runs this `scontrol requeue`, which "
            "brings the cancelled job back. With the word Incomplete it acts only on a running job."
        )
        changes = (TextChange.insert(found.end(), " Incomplete"),) if found else ()
        yield Finding("warning", "cancel-undone", message, source.line(by.start), changes)
    for by in sorted({one for job in endings for one in successors(job)}):
        severity: Severity = "note"
        message = "scancel does not end the chain: cancel the job that this line submits too."
        if by in _submitted_when_ending(forecast):
            severity = "warning"
            message = "scancel sends SIGTERM too, and so a trap or a later line submits the job again here."
        yield Finding(severity, "cancel-undone", message, source.line(by.start))


def _submitted_when_ending(forecast: Forecast) -> set[Submission]:
    """The calls of sbatch that follow an scancel, without those that the script makes in any case."""
    cancelled, finished = (
        {one for job in forecast.endings[event] for one in successors(job)} for event in ("scancel", "finish")
    )
    return cancelled - finished


def _candidates(forecast: Forecast) -> Iterator[Changes]:
    plan, request = forecast.plan, forecast.plan.request
    timeout = plan.launch.first("timeout")
    launches = [remedies.supervise(plan), remedies.supervise_in_place(plan)]
    leads = [request.lead_s] if request and request.batch else []
    if timeout:
        launches += [remedies.supervise(plan, inside_timeout=True, warn=warn) for warn in (False, True)]
        leads += [int(min(plan.limit_s or 0, 1e9) - timeout.after_s)] if timeout.after_s else []
    wanted = remedies.recommended_signal(plan)
    choices = [launches, [plan.directives.change("signal", str(wanted))] * (wanted != request)]
    if not plan.slurm_requeues and not plan.config.chain:
        choices.append([remedies.allow_requeue(plan)])
    elif _comes_back_twice(forecast):
        choices.append([plan.directives.change("requeue", "--no-requeue")])
    if not plan.config.requeue and not plan.config.chain:
        choices.append([remedies.turn_requeue_on(plan)])
    elif "sbatch" in plan.source.text and plan.config.requeue:
        choices.append([(remedies.set_option(plan, "requeue", 0),)])
    choices.append([remedies.spare_srun(plan), remedies.stop_in_trap(plan)])
    choices.append([remedies.submit_only_while_running(plan, _submitted_when_ending(forecast))])
    # The guard's timer must not stop the job before the script's own way of going on has had its turn.
    choices.append([(remedies.set_option(plan, "lead_s", lead_s // 2),) for lead_s in leads if lead_s > 1])
    for picks in itertools.product(*([(), *filter(None, options)] for options in choices)):
        yield tuple(itertools.chain(*picks))


def _cost(forecast: Forecast, original: Forecast) -> int:
    """How bad a script is. The cheapest fault costs more than the changes that would mend it."""
    cost = 4 * (not forecast.plan.launch.has("run")) + 4 * _needs_the_timer(forecast)
    cost += 4 * (forecast.plan.grace_s < (forecast.plan.site.grace_s or 0))
    cost += 40 * len(_comes_back_twice(forecast)) + 10 * bool(_submitted_when_ending(forecast))
    for event in filter(forecast.endings.__contains__, EVENTS):
        endings = [job for job in forecast.endings[event] if not job.is_lucky]
        for is_bad in (_is_unsaved, _is_lost):
            bad = [is_bad(forecast, event, job) for job in endings]
            cost += 100 * (any(bad) + all(bad)) + 1000 * (not bad)
    for event in ("time_limit", "finish"):
        had, has = (
            any(job.requeued_by or successors(job) for job in one.endings.get(event, []))
            for one in (original, forecast)
        )
        # The user's own way back may be the only one that the site allows, also where it does not work yet.
        is_wanted = had or (event == "time_limit" and not original.plan.slurm_requeues)
        cost += 20 * (is_wanted and not has)
    return cost
