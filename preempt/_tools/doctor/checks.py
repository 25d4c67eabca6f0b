"""Finds what is wrong with the signals, the requeueing and the log of one launch line.

Each check is a function that yields findings. Their edits must work together, so all that touch `--signal` or
the launch line come from one `Remedy`.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator

from preempt._tools.doctor.directives import appends
from preempt._tools.doctor.plan import POLL_S, JobPlan
from preempt._tools.doctor.remedies import Remedy
from preempt._tools.doctor.report import Finding, Severity

_TIMER = "Only the guard's own timer then saves and requeues before the time limit."
_WAYS_IN = (
    " Start the line with `srun preempt run --`, which runs it once in each task of the job. Or make it the "
    "last line, start it with `exec preempt run --`, and put B: before the name in --signal."
)
_LOST = "so the job does not come back after preemption or the time limit."


def about_directive(plan: JobPlan, finding: Finding, name: str, new: str) -> Finding:
    """The finding, at the line of the option `name`, and with an edit that puts `new` in its place."""
    changes = plan.directives.change(name, new)
    message = finding.message
    if not changes:
        message += " It is set in your environment, which outranks the script."
    return dataclasses.replace(finding, message=message, line=plan.directives.line(name), changes=changes)


def guard(plan: JobPlan) -> Iterator[Finding]:
    launch, mode = plan.launch, plan.config.mode
    name = launch.code.name or "the training's Python file"
    if not launch.code.has_guard and "--auto" not in launch.run_options:
        message = (
            f"The doctor finds no guard or callback in {name}, and without one nothing saves. Add "
            "`preempt.Guard` or `PreemptCallback`, or use `preempt run --auto` for a Trainer."
        )
        if not launch.code.is_read:
            message = f"The doctor cannot find or parse {name}, so it cannot tell whether a guard saves."
        yield Finding("warning", "no-guard", message, plan.line)
    lightning_is_deaf = launch.has("launcher") or not launch.has("srun")
    if mode == "submitit" or (mode == "lightning" and lightning_is_deaf):
        where = "that submitit starts" if mode == "submitit" else "where srun starts each rank"
        message = f"Nothing would save: mode={mode} works only in a job {where}. Use mode=managed."
        yield Finding("error", "no-handler", message, plan.line)
    elif mode != "managed":
        message = f"With mode={mode}, Lightning or your own handler must save, which the doctor cannot check."
        yield Finding("warning", "signal-unverified", message, plan.line)


def launch_line(plan: JobPlan, remedy: Remedy) -> Iterator[Finding]:
    """Is `preempt run` where Slurm's signals arrive?"""
    receiver, program = plan.launch.receiver, plan.launch.first_of_task.program.text

    def finding(severity: Severity, code: str, message: str) -> Finding:
        if not remedy.changes:
            message += " Put `preempt run --` right after srun and its options." if receiver else _WAYS_IN
        return Finding(severity, code, message, plan.line, remedy.changes)

    for layer in plan.launch.layers:
        if layer.kind == "wrapper" and "$" in layer.program.text:
            message = f"The doctor takes {layer.program.text} for a program that runs the rest of the line."
            yield Finding("note", "not-followed", message, plan.line)
    if receiver is None:
        message = "Slurm's signals do not reach this line, so preemption kills Python before it can save."
        yield finding("error", "signal-unreachable", message)
    elif plan.container:
        message = (
            f"Unless Slurm's commands work inside {plan.container}, the job cannot requeue itself. "
            "`preempt run` does that for the job, if it is started outside the container."
        )
        yield Finding("warning", "container", message, plan.line, remedy.changes)
    elif receiver == "launcher":
        launcher = plan.launch.layers[-1].program.text
        message = f"SIG{remedy.request.signal} kills {launcher}, and the job with it, before Python can save."
        if plan.request:
            yield finding("error", "signal-unreachable", message)
        else:
            yield finding("warning", "signal-unreachable", f"With --signal, {message}")
    elif receiver not in ("python", "supervisor"):
        message = f"Slurm's signals arrive at {program}, which may die of them and take Python along."
        yield finding("warning", "signal-unverified", message)
    elif receiver == "python":
        message = (
            "The job may be lost if a signal comes before Python has made its first guard or callback, or "
            "if all ranks abort. `preempt run` brings it back from these too."
        )
        yield finding("note", "unsupervised", message)


def warning_signal(plan: JobPlan, remedy: Remedy) -> Iterator[Finding]:
    def finding(severity: Severity, code: str, message: str) -> Finding:
        return about_directive(plan, Finding(severity, code, message), "signal", str(remedy.request))

    severity: Severity = "warning"
    consequence = _TIMER
    if plan.config.mode != "managed" or plan.container:
        severity, consequence = "error", "The guard's own timer does not work here, so the job may be lost."
    request = plan.request
    if not request:
        why = "a --signal with 0 seconds is never sent" if plan.directives.get("signal") else "no --signal"
        yield finding(severity, "no-signal", f"Slurm gives no warning: {why}. {consequence}")
        return
    name = f"SIG{request.signal}"
    if request.signal != plan.config.signal:
        only_saves = request.signal in ("USR1", "USR2")
        message = (
            f"Slurm sends {name}, but the guard waits for SIG{plan.config.signal}, so it does not requeue. "
            f"If your code chooses the signal, say so: preempt doctor --signal {request.signal}."
        )
        yield finding(severity if only_saves else "error", "wrong-signal", message)
    if request.batch and not remedy.request.batch:
        message = f"With B:, {name} goes to the batch shell alone, and ends the job before Python can save."
        yield finding("error", "signal-unreachable", message)
    elif remedy.request.batch and not request.batch:
        message = f"Without B:, {name} goes only to what srun starts. {consequence}"
        yield finding(severity, "signal-unreachable", message)
    elif request.signal == plan.config.signal and plan.warning == "unknown" and plan.launch.has("exec"):
        message = f"The doctor cannot tell what {name} does to this line. USR2 is known to work."
        yield Finding("warning", "signal-unverified", message, plan.line)
    if request.lead_s >= plan.limit_s - POLL_S:
        message = (
            f"The warning is due {request.lead_s} s before a time limit of {plan.limit_s:.0f} s, and can be "
            f"{POLL_S} s early. It comes as the job starts, so an attempt may stop with no work done."
        )
        yield finding("error" if request.lead_s >= plan.limit_s else "warning", "lead-too-long", message)
    elif plan.save_s > request.lead_s:
        message = f"Saving takes {plan.save_s:.0f} s, but the warning comes {request.lead_s} s ahead."
        yield finding(severity, "lead-too-short", f"{message} {consequence}")


def requeueing(plan: JobPlan) -> Iterator[Finding]:
    if plan.config.chain:
        return
    if not plan.slurm_requeues:
        name, why = "requeue", "This cluster requeues only jobs that ask for it (JobRequeue=0)"
        if plan.directives.get("no-requeue"):
            name, why = "no-requeue", "--no-requeue forbids requeueing"
        finding = Finding("error", "requeue-off", f"{why}, {_LOST}")
        if plan.array_takes_turns or plan.is_singleton:  # The site may forbid requeues, and teach chains.
            yield dataclasses.replace(
                finding, message=f"{finding.message} For a chain, use the option chain."
            )
        else:
            yield about_directive(plan, finding, name, "--requeue")
    elif not plan.site.name and not plan.directives.get("requeue"):
        finding = Finding("note", "requeue-unstated", "Some clusters requeue only jobs that ask for it.")
        yield about_directive(plan, finding, "requeue", "--requeue")
    if not plan.config.requeue or not plan.config.max_requeues:
        message = f"The option requeue is off or max_requeues is 0, {_LOST} Leave them unset."
        yield Finding("error", "requeue-off", message, plan.line)


def expedited_requeue(plan: JobPlan) -> Iterator[Finding]:
    site, option = plan.site, plan.directives.get("requeue")
    if not option or option.variable or not option.value:
        return
    if site.name and not site.expedites:
        message = "--requeue=expedite needs Slurm 25.11 with enable_expedited_requeue. This cluster lacks it."
        yield about_directive(plan, Finding("error", "bad-directive", message), "requeue", "--requeue")
    else:
        message = (
            "With --requeue=expedite, Slurm requeues the job on any exit code but 0, and holds it unless "
            "a node is at fault. So a failure, `preempt stop` or a used-up max_requeues leaves it waiting "
            "in the queue, until you cancel or release it."
        )
        yield Finding("warning", "requeue-expedite", message, plan.directives.line("requeue"))


def grace_time(plan: JobPlan) -> Iterator[Finding]:
    site = plan.site
    if not plan.preemptible:
        return
    line = plan.directives.line("partition")
    seconds = plan.seconds_after_term(plan.grace_s)
    takes = f"Saving takes {plan.save_s:.0f} s, but"
    if plan.save_s > seconds and site.grace_s is None:
        message = f"{takes} with no grace time preemption leaves {seconds} s. The grace time here is unknown."
        yield Finding("warning", "grace-too-short", message, line)
    elif plan.save_s > seconds:
        message = (
            f"{takes} preemption in {site.partition} leaves this line {seconds} s (grace time "
            f"{plan.grace_s} s, KillWait {site.kill_wait_s} s). All work since the last periodic save would "
            "be lost. Use a partition with more grace time, make the checkpoint smaller, or save more often."
        )
        yield Finding("error", "grace-too-short", message, line)
    elif plan.save_s > plan.grace_s > 0:
        message = f"{takes} grace time is {plan.grace_s} s. Only KillWait leaves room to finish."
        yield Finding("warning", "grace-too-short", message, line)
    has_no_notice = site.grace_s is not None and not plan.grace_s
    if site.preempt_mode == "CANCEL" and has_no_notice and not plan.config.chain:
        fix = "Start training with srun, to hear of grace time." if site.grace_s else "Use one that requeues."
        message = f"The partition {site.partition} cancels a preempted job before it can requeue itself."
        yield Finding("warning", "preemption-cancels", f"{message} {fix}", line)


def log_files(plan: JobPlan) -> Iterator[Finding]:
    srun = {option.name: option.value for option in plan.launch.srun_options}
    files = [plan.directives.value("output") or "slurm.out", plan.directives.value("error")]
    srun_files = [srun[name] for name in ("output", "error") if name in srun]
    if "open-mode" not in srun:
        files += srun_files
    elif srun_files and not srun["open-mode"].startswith("a"):
        message = "Each restart empties srun's output file. Give srun --open-mode=append."
        yield Finding("error", "logs-truncated", message, plan.line)
    mode = plan.directives.value("open-mode")
    is_appended = appends(mode) if mode else plan.site.appends
    if not is_appended and set(files) - {None, os.devnull}:
        message = "Each restart empties the job's output file, and with it the log of why the job stopped."
        finding = Finding("error", "logs-truncated", message)
        yield about_directive(plan, finding, "open-mode", "--open-mode=append")
