"""Finds what is wrong with a `JobPlan`, and the changes to the script that would fix it.

Each check is a function that yields findings. The changes must work together, so the launch line is judged
against the `--signal` that we recommend, which may differ from the one that the script has now. For a script
that deals with stops itself, `own_handling` takes the place of the checks of signals and requeueing.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator

from preempt._doctor import own_handling, remedies, signal_path
from preempt._doctor.directives import appends
from preempt._doctor.forecast import EVENTS, Forecast, successors
from preempt._doctor.own_handling import Foresee
from preempt._doctor.plan import LAUNCHER_WAIT_S, NEW_EACH_TIME, POLL_S, JobPlan
from preempt._doctor.remedies import recommended_signal
from preempt._doctor.report import DOUBTS, Finding, Severity

_FROM_ENVIRONMENT = " It is set in your environment, which outranks the script."


def check(forecast: Forecast, foresee: Foresee) -> list[Finding]:
    plan = forecast.plan
    found = [*_mode(plan), *_expedite(plan), *_preemption(forecast), *_container(plan)]
    if own_handling.applies(plan):
        found = [dataclasses.replace(finding, changes=()) for finding in found]
        found += own_handling.check(forecast, foresee)
    else:
        found += [*_signal(plan), *_launch(plan), *_requeue(plan)]
        found += _unexplained(forecast, found)
        if not (plan.launch.has("run") or plan.slurm_enters_container):
            changes = remedies.supervise(plan)
            if changes and not any(changes[0] in finding.changes for finding in found):
                found.append(own_handling.advice(plan, changes))
    mended = foresee(tuple(change for finding in found for change in finding.changes))
    return [*found, *_lead(plan, found), *_logs(plan), *_folder(plan), *_chain(forecast, mended)]


def check_directives(plan: JobPlan) -> list[Finding]:
    """For a script in which no launch line was found."""
    found = [*_expedite(plan), *_signal(plan), *_requeue(plan)]
    return [*found, *_lead(plan, found), *_logs(plan)]


def _unexplained(forecast: Forecast, found: list[Finding]) -> list[Finding]:
    """No loss or doubt in the forecast goes without a finding."""
    if any(finding.severity == "error" for finding in found):
        return []
    has_doubt = any(finding.code in DOUBTS for finding in found)
    return [fault for fault in own_handling.faults(forecast) if fault.severity == "error" or not has_doubt]


def _directive_finding(
    plan: JobPlan, severity: Severity, code: str, message: str, name: str, new: str
) -> Finding:
    changes = plan.directives.change(name, new)
    return Finding(
        severity, code, message + _FROM_ENVIRONMENT * (not changes), plan.directives.line(name), changes
    )


def _without_a_warning(plan: JobPlan) -> tuple[Severity, str]:
    """The severity, and the consequence in words, if no warning signal stops the job."""
    if plan.no_timer and plan.limit_s != math.inf:
        return "error", f"Nothing requeues the job at the time limit: {plan.no_timer}."
    return "warning", "Only the guard's own timer then saves and requeues before the time limit."


def _signal(plan: JobPlan) -> Iterator[Finding]:
    def finding(severity: Severity, code: str, message: str) -> Finding:
        return _directive_finding(plan, severity, code, message, "signal", str(recommended_signal(plan)))

    severity, consequence = _without_a_warning(plan)
    if not (request := plan.request):
        why = "a --signal with 0 seconds is never sent" if plan.directives.get("signal") else "no --signal"
        yield finding(severity, "no-signal", f"Slurm gives no warning: {why}. {consequence}")
        return
    name = f"SIG{request.signal}"
    if request.signal != plan.config.signal:
        effect = plan.in_python(request.signal)
        why = effect.why or "stops the job for good: saved, but not requeued"
        yield finding(
            severity if effect.fate == "unheard" else "error",
            "wrong-signal",
            f"Slurm sends {name}, but the guard waits for SIG{plan.config.signal}, so {name} {why}. "
            f"If your code chooses the signal, say so: preempt doctor --signal {request.signal}.",
        )
    path = signal_path.warning(plan.launch, request.signal, plan.site.reach, batch=request.batch)
    if request.batch != recommended_signal(plan).batch and path.fate != "arrives":
        form = "With B:, the signal goes to the batch shell alone:" if request.batch else "Without B:,"
        fatal = path.fate == "kills"
        message = f"{form} {name} {path.why}." + ("" if fatal else f" {consequence}")
        yield finding("error" if fatal else severity, "signal-unreachable", message)


def _lead(plan: JobPlan, found: list[Finding]) -> Iterator[Finding]:
    """Only the seconds change, unless one of the findings so far rewrites `--signal` already."""
    if not (request := plan.request):
        return
    better = dataclasses.replace(request, lead_s=recommended_signal(plan).lead_s)
    limit_s = plan.limit_s or math.inf
    if request.lead_s >= limit_s - POLL_S:
        severity: Severity = "error" if request.lead_s >= limit_s else "warning"
        code = "lead-too-long"
        message = (
            f"The warning is due {request.lead_s} s before a time limit of {limit_s:.0f} s, and can be "
            f"{POLL_S} s early. It comes as the job starts, so an attempt may stop with no work done."
        )
    elif plan.save_s > request.lead_s:
        severity, consequence = _without_a_warning(plan)
        code = "lead-too-short"
        message = (
            f"Saving takes {plan.save_s:.0f} s, but the warning comes {request.lead_s} s ahead. {consequence}"
        )
    else:
        return
    finding = _directive_finding(plan, severity, code, message, "signal", str(better))
    earlier = [change for one in found for change in one.changes if change.new.startswith("--signal=")]
    yield dataclasses.replace(finding, changes=tuple(earlier[:1]) or finding.changes)


def _launch(plan: JobPlan) -> Iterator[Finding]:
    """Check that the recommended warning, and SIGTERM, get through the launch line to Python."""
    request, launch = recommended_signal(plan), plan.launch
    warned = signal_path.warning(launch, request.signal, plan.site.reach, batch=request.batch)
    terminated = signal_path.termination(launch, plan.site.reach)
    severity: Severity = "warning"
    problems = []
    if warned.fate != "arrives":
        problems.append(f"{'' if plan.request else 'With --signal, '}SIG{request.signal} {warned.why}.")
        if warned.fate == "unheard":
            severity = _without_a_warning(plan)[0]
        elif warned.fate == "kills" and plan.request and plan.request.batch == request.batch:
            severity = "error"
    if terminated.fate != "arrives" and not (terminated == warned and terminated.fate == "unsure"):
        problems.append(f"On preemption and scancel, SIGTERM {terminated.why}.")
        severity = severity if terminated.fate == "unsure" else "error"
    if problems:
        doubt = severity == "warning" and "unsure" in (warned.fate, terminated.fate)
        changes = remedies.supervise(plan)
        if not (changes or launch.has("run")):
            problems.append("Start training with `srun preempt run -- COMMAND`.")
        message = " ".join(problems) + remedies.why_this_way(changes)
        yield Finding(
            severity, "signal-unverified" if doubt else "signal-unreachable", message, plan.line, changes
        )


def _mode(plan: JobPlan) -> Iterator[Finding]:
    if plan.no_handler:
        yield Finding(
            "error", "no-handler", f"Nothing would save: {plan.no_handler}. Use mode=managed.", plan.line
        )


def _expedite(plan: JobPlan) -> Iterator[Finding]:
    site, option = plan.site, plan.directives.get("requeue")
    if not option or option.variable or not option.value:
        return
    if site.name and not site.expedites:
        message = "--requeue=expedite needs Slurm 25.11 with enable_expedited_requeue. This cluster lacks it."
        yield _directive_finding(plan, "error", "bad-directive", message, "requeue", "--requeue")
    else:
        message = (
            "With --requeue=expedite, Slurm requeues the job on any exit code but 0, and holds it unless "
            "a node is at fault. So a failure, `preempt stop` or a used-up max_requeues leaves it waiting "
            "in the queue, until you cancel or release it."
        )
        yield Finding("warning", "requeue-expedite", message, plan.directives.line("requeue"))


def _requeue(plan: JobPlan) -> Iterator[Finding]:
    lost = "so the job does not come back after preemption or the time limit."
    if plan.directives.get("no-requeue"):
        message = f"--no-requeue forbids requeueing, {lost}"
        yield _directive_finding(plan, "error", "requeue-off", message, "no-requeue", "--requeue")
    elif not plan.slurm_requeues:
        message = f"This cluster requeues only jobs that ask for it (JobRequeue=0), {lost}"
        yield _directive_finding(plan, "error", "requeue-off", message, "requeue", "--requeue")
    elif not plan.site.name and not plan.directives.get("requeue"):
        message = "Some clusters requeue only jobs that ask for it."
        yield _directive_finding(plan, "note", "requeue-unstated", message, "requeue", "--requeue")
    if not plan.config.requeue:
        changes = remedies.turn_requeue_on(plan)
        message = f"The option requeue is off, {lost}" + " Turn it on." * (not changes)
        yield Finding(
            "error", "requeue-off", message, plan.source.line(changes[0].start) if changes else None, changes
        )


def _preemption(forecast: Forecast) -> Iterator[Finding]:
    plan, site = forecast.plan, forecast.plan.site
    if not plan.preemptible:
        return
    line = plan.directives.line("partition")
    seconds = plan.seconds_after_term(plan.grace_s)
    takes = f"Saving takes {plan.save_s:.0f} s, but"
    if plan.launcher_kills_workers and LAUNCHER_WAIT_S < plan.save_s <= plan.grace_s + site.kill_wait_s:
        changes = remedies.supervise(plan)
        message = f"{takes} the launcher kills its workers {LAUNCHER_WAIT_S} s after a SIGTERM."
        yield Finding("error", "grace-too-short", message, plan.line, changes)
    elif plan.save_s > seconds and site.grace_s is None:
        message = f"{takes} with no grace time preemption leaves {seconds} s. The grace time here is unknown."
        yield Finding("warning", "grace-too-short", message, line)
    elif plan.save_s > seconds:
        every = plan.config.save_every_s
        yield Finding(
            "error",
            "grace-too-short",
            f"{takes} preemption in {site.partition} leaves {seconds} s (grace time {plan.grace_s} s, "
            f"KillWait {site.kill_wait_s} s). All since the last periodic save would be lost"
            f"{f': up to {every:.0f} s of work' if every else ''}. Use a partition with more grace time, "
            "make the checkpoint smaller, or lower save_every_s.",
            line,
        )
    elif plan.save_s > plan.grace_s > 0:
        message = f"{takes} grace time is {plan.grace_s} s. Only KillWait leaves room to finish."
        yield Finding("warning", "grace-too-short", message, line)
    if (
        site.preempt_mode == "CANCEL"
        and not plan.grace_s
        and site.grace_s is not None
        and not forecast.comes_back("preemption")
    ):
        fix = "Start training with srun, to hear of grace time." if site.grace_s else "Use one that requeues."
        message = (
            f"The partition {site.partition} cancels a preempted job before it can requeue itself. {fix}"
        )
        yield Finding("warning", "preemption-cancels", message, line)


def _container(plan: JobPlan) -> Iterator[Finding]:
    if plan.container:
        message = (
            f"Unless scontrol works inside {plan.container}, the job cannot requeue itself. "
            "`preempt run`, started outside the container, does it for the job."
        )
        line = plan.line
        # If Slurm itself enters the container, a `preempt run` after srun would be inside it too.
        changes = () if plan.slurm_enters_container else remedies.supervise(plan)
        yield Finding("warning", "container", message, line, changes)


def _logs(plan: JobPlan) -> Iterator[Finding]:
    mode = plan.directives.value("open-mode")
    srun = {option.name: option.value for option in plan.launch.srun_options}
    files = [plan.directives.value("output") or "slurm.out", plan.directives.value("error")]
    files += [srun.get(name) for name in ("output", "error") if not srun.get("open-mode", "").startswith("a")]
    if any(file and file != os.devnull for file in files) and not (
        appends(mode) if mode else plan.site.appends
    ):
        message = "Each restart empties the job's output file, and with it the log of why the job stopped."
        yield _directive_finding(plan, "error", "logs-truncated", message, "open-mode", "--open-mode=append")
    for option in plan.launch.srun_options:
        if option.name == "open-mode" and option.value.startswith("t") and srun.keys() & {"output", "error"}:
            line = plan.line
            message = "Each restart empties srun's output file. Give srun --open-mode=append."
            yield Finding("error", "logs-truncated", message, line)


def _folder(plan: JobPlan) -> Iterator[Finding]:
    folder = plan.folder
    problem = Finding("error", "folder-changes", "", plan.line)
    fix = "Name it after $SLURM_JOB_ID, on a file system that all nodes share, or leave it unset."
    if NEW_EACH_TIME.search(folder):
        message = (
            f"The run's folder, {folder}, is a new one on each restart, so the job starts from zero. {fix}"
        )
        yield dataclasses.replace(problem, message=message)
    elif re.match(r"\$\{?(SLURM_)?TMPDIR\b|/dev/shm/", folder):
        message = (
            f"The run's folder, {folder}, is likely to be the node's own, and gone after a restart. {fix}"
        )
        yield dataclasses.replace(problem, severity="warning", message=message)
    array, name = plan.directives.value("array") or "", plan.launch.env.get("PREEMPT_NAME", "")
    named = "$" in name or any("preempt.name=" in word for word in plan.launch.arguments)
    if (
        folder
        and "$" not in folder
        and not named
        and not (plan.config.chain and array.endswith("%1"))
        and re.search("[-,]", array)
        and not (plan.array_runs_in_turn and plan.code.file)
    ):
        in_turn = array.endswith("%1")
        effect = "goes on with the training of the one before" if in_turn else "refuses it or takes it over"
        message = (
            f"All tasks of the array share the folder {folder}, so each {effect}. "
            "If they are different trainings, put $SLURM_ARRAY_TASK_ID in it."
        )
        yield Finding("warning" if in_turn else "error", "folder-shared", message, problem.line)
    # A launcher's own options, such as a random port, are no part of the run's name.
    own = itertools.dropwhile(lambda word: not word.endswith(".py"), plan.launch.arguments)
    changing = next((word for word in own if NEW_EACH_TIME.search(word)), None)
    if changing and not (folder or plan.config.name or plan.code.computed & {"dir", "name"}):
        message = (
            f"The argument {changing} is new on each restart, and a run's default name comes from its "
            "arguments, so the job would not find its checkpoints. Set the option name or dir."
        )
        yield dataclasses.replace(problem, severity="warning", message=message)


def _chain(forecast: Forecast, mended: Forecast) -> Iterator[Finding]:
    """The jobs of a chain have different ids, and so different folders by default."""
    plan = forecast.plan
    submits = {
        event
        for one in (forecast, mended)
        for event, jobs in one.endings.items()
        if any(map(successors, jobs))
    }
    by_id = re.search(r"SLURM_JOB_?ID", plan.folder)
    array = plan.directives.value("array") or ""
    if plan.config.chain and re.search("[-,]", array) and not array.endswith("%1"):
        message = "With chain, the tasks of this array are one run, so they must take turns."
        turns = f"--array={array.partition('%')[0]}%1"
        yield _directive_finding(plan, "error", "chain-overlaps", message, "array", turns)
    if plan.config.chain and not by_id:
        return
    if (
        not (submits or plan.array_runs_in_turn or plan.is_singleton)
        or "dir" in plan.code.computed
        or (plan.folder and not by_id)
    ):
        return
    is_the_way_back = bool(submits & {*EVENTS}) or (
        plan.array_runs_in_turn and not mended.plan.slurm_requeues
    )
    which = "The job that this script submits" if submits else "If these jobs are one training: each"
    folder = "preempt-runs/$SLURM_JOB_NAME" + "-$SLURM_ARRAY_JOB_ID" * (
        plan.array_runs_in_turn and not submits
    )
    if plan.directives.get("array") and not plan.array_runs_in_turn:
        folder += "-$SLURM_ARRAY_TASK_ID"
    message = (
        f"{which} has an id of its own, and so a folder of its own, in which it starts from zero. "
        "Give the chain one folder, and each training a job name of its own."
    )
    change = remedies.set_option(plan, "dir", f'"{folder}"')
    # `chain` turns requeues off, so it suits only a script whose own successor is its way back in any case.
    if (plan.array_runs_in_turn or plan.is_singleton) and not (submits or "TASK_ID" in folder):
        change = remedies.set_option(plan, "chain", "true")
    changes = () if by_id else (change,)
    yield Finding("error" if is_the_way_back else "warning", "chain-starts-over", message, plan.line, changes)
