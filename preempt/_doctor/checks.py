"""Finds what is wrong with a `JobPlan`, and the edits to the script that would fix it.

Each check is a function that yields findings. The edits must work together, so the launch line is judged
against the `--signal` that we recommend, which may differ from the one that the script has now.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator

from preempt._doctor import signal_path
from preempt._doctor.directives import Request, appends
from preempt._doctor.plan import LAUNCHER_WAIT_S, POLL_S, JobPlan
from preempt._doctor.report import Edit, Finding, Severity
from preempt._doctor.shell import Command

_NEW_EACH_TIME = re.compile(r"\$(\((date|mktemp|uuidgen)\)|\{?(RANDOM|SLURM_RESTART_COUNT)|\$|\{now:)")
_NON_BLOCKING = ("echo", "printf", "date", "cd", "exit", "disown", "jobs", "true", ":", "for", "trap")
_FROM_ENVIRONMENT = " It is set in your environment, which outranks the script."


def check(plan: JobPlan) -> Iterator[Finding]:
    for one in (_signal, _launch, _requeue, _preemption, _container, _logs, _folder):
        yield from one(plan)


def _recommended_signal(plan: JobPlan) -> Request:
    """The `--signal` to recommend. It keeps each part of the user's own that works."""
    given, launch = plan.request, plan.launch
    lead_s = given.lead_s if given else 0
    if not (plan.save_s < lead_s < (plan.limit_s or math.inf) - POLL_S):
        lead_s = plan.good_lead_s
    signal = plan.config.signal
    to_shell = signal_path.warning(launch, signal, batch=True).fate
    batch = bool(given and given.batch and to_shell in ("arrives", "unsure"))
    # Without `exec` we recommend srun rather than B:, since Slurm signals only steps when grace time begins.
    batch = batch or (not launch.has("srun") and _execs(plan))
    return Request(signal, lead_s, batch, bool(given and given.reservation))


def _execs(plan: JobPlan) -> bool:
    return plan.launch.command.words[0].text == "exec" and plan.launch.layers[0].kind != "parent"


def _directive_finding(
    plan: JobPlan, severity: Severity, code: str, message: str, name: str, new: str
) -> Finding:
    edits = plan.directives.change(name, new)
    return Finding(
        severity, code, message + _FROM_ENVIRONMENT * (not edits), plan.directives.line(name), edits
    )


def _without_a_warning(plan: JobPlan) -> tuple[Severity, str]:
    """The severity, and the consequence in words, if no warning signal stops the job."""
    if plan.no_timer and plan.limit_s != math.inf:
        return "error", f"Nothing requeues the job at the time limit: {plan.no_timer}."
    return "warning", "Only the guard's own timer then saves and requeues before the time limit."


def _signal(plan: JobPlan) -> Iterator[Finding]:
    def finding(severity: Severity, code: str, message: str) -> Finding:
        return _directive_finding(plan, severity, code, message, "signal", str(_recommended_signal(plan)))

    severity, consequence = _without_a_warning(plan)
    if not (request := plan.request):
        why = "a --signal with 0 seconds is never sent" if plan.directives.get("signal") else "no --signal"
        yield finding(severity, "no-signal", f"Slurm gives no warning: {why}. {consequence}")
        return
    name = f"SIG{request.signal}"
    if wrong := plan.mismatch:
        yield finding(
            "error" if wrong.fate == "kills" else severity,
            "wrong-signal",
            f"Slurm sends {name}, but the guard waits for SIG{plan.config.signal}, so {name} {wrong.why}. "
            f"If your code chooses the signal, say so: preempt doctor --signal {request.signal}.",
        )
    path = signal_path.warning(plan.launch, request.signal, batch=request.batch)
    if request.batch != _recommended_signal(plan).batch and path.fate in ("kills", "unheard"):
        form = "With B:, the signal goes to the batch shell alone:" if request.batch else "Without B:,"
        fatal = path.fate == "kills"
        message = f"{form} {name} {path.why}." + ("" if fatal else f" {consequence}")
        yield finding("error" if fatal else severity, "signal-unreachable", message)

    limit_s = plan.limit_s or math.inf
    if request.lead_s >= limit_s - POLL_S:
        yield finding(
            "error" if request.lead_s >= limit_s else "warning",
            "lead-too-long",
            f"The warning is due {request.lead_s} s before a time limit of {limit_s:.0f} s, and can be "
            f"{POLL_S} s early. It comes as the job starts, so an attempt may stop with no work done.",
        )
    elif plan.save_s > request.lead_s:
        message = f"Saving takes {plan.save_s:.0f} s, but the warning comes {request.lead_s} s ahead."
        yield finding(severity, "lead-too-short", f"{message} {consequence}")


def _launch(plan: JobPlan) -> Iterator[Finding]:
    """Check that the recommended warning, and SIGTERM, get through the launch line to Python."""
    request, launch = _recommended_signal(plan), plan.launch
    line = plan.source.line(launch.start)
    warned, terminated = (
        signal_path.warning(launch, request.signal, batch=request.batch),
        signal_path.termination(launch),
    )
    severity: Severity = "warning"
    problems = []
    if warned.fate != "arrives":
        problems.append(f"{'' if plan.request else 'With --signal, '}SIG{request.signal} {warned.why}.")
        if warned.fate == "unheard":
            severity = _without_a_warning(plan)[0]
        elif warned.fate == "kills" and plan.request:
            severity = "error"
    if terminated.fate in ("kills", "unheard"):
        problems.append(f"On preemption and scancel, SIGTERM {terminated.why}.")
        severity = "error"
    if problems:
        doubt = severity == "warning" and warned.fate == "unsure"
        code = "signal-unverified" if doubt else "signal-unreachable"
        edits = _edits_to_add_preempt_run(plan)
        if request.batch and launch.layers[0].traps:
            # The user's own forwarding is needless once the signal goes straight to the tasks.
            direct = signal_path.warning(launch, request.signal, batch=False).fate == "arrives"
            to_tasks = plan.directives.change("signal", str(dataclasses.replace(request, batch=False)))
            edits = to_tasks if direct else to_tasks + edits
        yield Finding(severity, code, " ".join(problems), line, edits)


def _edits_to_add_preempt_run(plan: JobPlan) -> tuple[Edit, ...]:
    launch, words = plan.launch, plan.launch.command.words
    at, prefix = words[min(words[0].text == "exec", len(words) - 1)].start, "preempt run -- "
    if launch.task_start is not None:
        at = launch.task_start
    elif not launch.has("srun") and not _execs(plan):
        if launch.has("opaque"):
            prefix = "exec " * (words[0].text != "exec") + prefix  # It may hold an srun or mpirun of its own.
        else:
            prefix = "srun --nodes=1 --ntasks=1 " + prefix * (not launch.has("run"))
    return (plan.source.replace(at, at, prefix),)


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
        found = re.search(
            r"^[^#\n]*(?:PREEMPT_REQUEUE|preempt\.requeue)=([^\s;]+)", plan.source.text, re.MULTILINE
        )
        edits = (plan.source.replace(*found.span(1), "true"),) if found else ()
        message = f"The option requeue is off, {lost}" + " Unset PREEMPT_REQUEUE." * (not found)
        yield Finding("error", "requeue-off", message, edits[0].line if edits else None, edits)


def _preemption(plan: JobPlan) -> Iterator[Finding]:
    site = plan.site
    if not plan.preemptible:
        return
    line = plan.directives.line("partition")
    seconds = plan.seconds_after_term(plan.grace_s)
    takes = f"Saving takes {plan.save_s:.0f} s, but"
    if plan.launcher_kills_workers and LAUNCHER_WAIT_S < plan.save_s <= plan.grace_s + site.kill_wait_s:
        edits = _edits_to_add_preempt_run(plan)
        message = f"{takes} the launcher kills its workers {LAUNCHER_WAIT_S} s after a SIGTERM."
        yield Finding("error", "grace-too-short", message, edits[0].line, edits)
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
    if site.preempt_mode == "CANCEL" and not plan.grace_s and site.grace_s is not None:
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
        line = plan.source.line(plan.launch.start)
        # If Slurm itself enters the container, a `preempt run` after srun would be inside it too.
        edits = () if plan.slurm_enters_container else _edits_to_add_preempt_run(plan)
        yield Finding("warning", "container", message, line, edits)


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
            line = plan.source.line(plan.launch.start)
            message = "Each restart empties srun's output file. Give srun --open-mode=append."
            yield Finding("error", "logs-truncated", message, line)


def check_shell(plan: JobPlan, commands: list[Command]) -> Iterator[Finding]:
    """Check the commands around the launch line: redirections that empty a log, and a missing `wait`."""
    rest = commands[next(at for at, one in enumerate(commands) if one is plan.launch.command) :]
    length = next((at + 1 for at, one in enumerate(rest) if one.then not in ("|", "|&")), len(rest))
    yield from _emptied_files(plan, commands, rest[:length])
    yield from _no_wait(plan, rest[length - 1 :])


def _no_wait(plan: JobPlan, rest: list[Command]) -> Iterator[Finding]:
    """`rest` begins with the launch line's last command. A later command that may block counts as a wait."""
    if rest[0].then == "&" and all(one.then == "&" or one.words[0].text in _NON_BLOCKING for one in rest):
        text = plan.source.text
        end = next((one.words[0].start for one in rest if one.words[0].text == "exit"), None)
        line = plan.source.line(len(text.rstrip())) + 1 if end is None else plan.source.line(end)
        message = (
            "Training runs in the background and nothing waits for it, so the script ends at once, and "
            "Slurm kills the training and calls the job COMPLETED."
        )
        yield Finding(
            "error", "no-wait", message, plan.source.line(plan.launch.start), (Edit(line, None, "wait"),)
        )


def _emptied_files(plan: JobPlan, commands: list[Command], pipeline: list[Command]) -> Iterator[Finding]:
    """The files that the shell, rather than Slurm, would empty on a restart."""
    whole_script = [one for one in commands if [word.text for word in one.words] == ["exec"]]
    emptied = []
    for command in [*whole_script, *pipeline]:
        for operator, file in command.redirects:
            if re.fullmatch(r"[12&]?>", operator.text) and not file.text.startswith(">("):
                emptied.append((file.text, plan.source.replace(operator.end, operator.end, ">")))
        tee, *rest = command.words
        if tee.text == "tee" and rest and not any(re.match(r"-\w*a|--append", word.text) for word in rest):
            emptied.append((rest[-1].text, plan.source.replace(tee.end, tee.end, " -a")))
    for name, edit in emptied:
        if not name.startswith("/dev/") and not _NEW_EACH_TIME.search(name):
            yield Finding("error", "logs-truncated", f"Each restart empties {name}.", edit.line, (edit,))


def _folder(plan: JobPlan) -> Iterator[Finding]:
    folder = plan.launch.options().get("dir", "")
    problem = Finding("error", "folder-changes", "", plan.source.line(plan.launch.start))
    fix = "Name it after $SLURM_JOB_ID, on a file system that all nodes share, or leave it unset."
    if _NEW_EACH_TIME.search(folder):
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
    if folder and "$" not in folder and not named and re.search("[-,]", array):
        in_turn = array.endswith("%1")
        effect = "goes on with the training of the one before" if in_turn else "refuses it or takes it over"
        message = (
            f"All tasks of the array share the folder {folder}, so each {effect}. "
            "If they are different trainings, put $SLURM_ARRAY_TASK_ID in it."
        )
        yield Finding("warning" if in_turn else "error", "folder-shared", message, problem.line)
    # A launcher's own options, such as a random port, are no part of the run's name.
    own = itertools.dropwhile(lambda word: not word.endswith(".py"), plan.launch.arguments)
    changing = next((word for word in own if _NEW_EACH_TIME.search(word)), None)
    if changing and not (folder or plan.config.dir or plan.config.name):
        message = (
            f"The argument {changing} is new on each restart, and a run's default name comes from its "
            "arguments, so the job would not find its checkpoints. Set the option name or dir."
        )
        yield dataclasses.replace(problem, severity="warning", message=message)
