"""Finds what is wrong with the guard, the signals, the requeueing and the logs of one launch line.

Each check is a function that yields findings. The user makes all edits together, so they must not contradict
one another. For that reason, every edit of `--signal` or of the launch line comes from the line's
`LaunchFix`.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator

from preempt._tools.doctor.fixes import LaunchFix
from preempt._tools.doctor.plan import SLURM_POLL_S, JobPlan
from preempt._tools.doctor.report import Finding, Severity
from preempt._tools.doctor.slurm_options import is_append_mode

_ADD_SRUN_OR_EXEC = (
    "Start the line with `srun preempt run --`, which runs it once in each task of the job. Or make it the "
    "last line, start it with `exec preempt run --`, and put B: before the name in --signal."
)
_ADD_SUPERVISOR = "Put `preempt run --` right after srun and its options."
_DOES_NOT_COME_BACK = "so the job does not come back after preemption or the time limit."


def guard(plan: JobPlan) -> Iterator[Finding]:
    """Check that the training has a guard or a callback."""
    code = plan.launch.code
    if code.has_guard or plan.launch.has_auto:
        return
    name = code.name or "the training's Python file"
    if code.is_read:
        message = (
            f"The doctor finds no guard or callback in {name}, and without one nothing saves. Add "
            "`preempt.Guard` or `PreemptCallback`, or use `preempt run --auto` for a Trainer."
        )
    else:
        message = f"The doctor cannot find or parse {name}, so it cannot tell whether a guard saves."
    yield Finding("warning", "no-guard", message, plan.line)


def mode(plan: JobPlan) -> Iterator[Finding]:
    """Check that something handles the signals, if the option `mode` says that the guard does not."""
    mode = plan.config.mode
    srun_starts_each_rank = plan.launch.has("srun") and not plan.launch.has("launcher")
    if mode == "submitit":
        message = (
            "Nothing would save: mode=submitit works only in a job that submitit starts. Use mode=managed."
        )
        yield Finding("error", "no-handler", message, plan.line)
    elif mode == "lightning" and not srun_starts_each_rank:
        message = (
            "Nothing would save: mode=lightning works only in a job where srun starts each rank. "
            "Use mode=managed."
        )
        yield Finding("error", "no-handler", message, plan.line)
    elif mode != "managed":
        message = f"With mode={mode}, Lightning or your own handler must save, which the doctor cannot check."
        yield Finding("warning", "signal-unverified", message, plan.line)


def launch_line(plan: JobPlan, fix: LaunchFix) -> Iterator[Finding]:
    """Check that `preempt run` is the process at which Slurm's signals arrive."""
    launch = plan.launch
    receiver = launch.receiver

    def finding(severity: Severity, code: str, message: str) -> Finding:
        if not fix.changes:  # We know no safe edit, so we say in words what to do.
            advice = _ADD_SUPERVISOR if receiver else _ADD_SRUN_OR_EXEC
            message = f"{message} {advice}"
        return Finding(severity, code, message, plan.line, fix.changes)

    for layer in launch.layers:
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
        yield Finding("warning", "container", message, plan.line, fix.changes)
    elif receiver == "launcher":
        launcher = launch.layers[-1].program.text
        message = (
            f"SIG{fix.signal_request.signal} kills {launcher}, and the job with it, before Python can save."
        )
        if plan.signal_request:
            yield finding("error", "signal-unreachable", message)
        else:  # Slurm sends no warning yet, but another finding tells the user to ask for one.
            yield finding("warning", "signal-unreachable", f"With --signal, {message}")
    elif receiver == "python":
        message = (
            "The job may be lost if a signal comes before Python has made its first guard or callback, or "
            "if all ranks abort. `preempt run` brings it back from these too."
        )
        yield finding("note", "unsupervised", message)
    elif receiver != "supervisor":
        program = launch.first_of_task.program.text
        message = f"Slurm's signals arrive at {program}, which may die of them and take Python along."
        yield finding("warning", "signal-unverified", message)


def warning_signal(plan: JobPlan, fix: LaunchFix) -> Iterator[Finding]:
    """Check that `--signal` sends the guard's signal, to the right process, and in time."""
    request = plan.signal_request
    wanted = fix.signal_request
    severity, consequence = _cost_of_a_missed_warning(plan)

    def finding(severity: Severity, code: str, message: str) -> Finding:
        return plan.directives.with_fix(Finding(severity, code, message), "signal", str(wanted))

    if request is None:
        why = "the script has no --signal"
        if plan.directives.has("signal"):
            why = "a --signal with 0 seconds is never sent"
        yield finding(severity, "no-signal", f"Slurm gives no warning: {why}. {consequence}")
        return

    name = f"SIG{request.signal}"
    is_the_guards_signal = request.signal == plan.config.signal
    if not is_the_guards_signal:
        message = (
            f"Slurm sends {name}, but the guard waits for SIG{plan.config.signal}, so it does not requeue. "
            f"If your code chooses the signal, say so: preempt doctor --signal {request.signal}."
        )
        # The job survives the other user signal. Any other signal may end it for good.
        if request.is_user_signal:
            yield finding(severity, "wrong-signal", message)
        else:
            yield finding("error", "wrong-signal", message)

    effect_is_unknown = is_the_guards_signal and plan.warning_effect == "unknown"
    if request.batch and not wanted.batch:
        message = f"With B:, {name} goes to the batch shell alone, and ends the job before Python can save."
        yield finding("error", "signal-unreachable", message)
    elif wanted.batch and not request.batch:
        message = f"Without B:, {name} goes only to what srun starts. {consequence}"
        yield finding(severity, "signal-unreachable", message)
    elif effect_is_unknown and plan.launch.has("exec"):
        message = f"The doctor cannot tell what {name} does to this line. USR2 is known to work."
        yield Finding("warning", "signal-unverified", message, plan.line)

    if request.lead_s >= plan.limit_s - SLURM_POLL_S:
        message = (
            f"The warning is due {request.lead_s} s before a time limit of {plan.limit_s:.0f} s, and can be "
            f"{SLURM_POLL_S} s early. It comes as the job starts, so an attempt may stop with no work done."
        )
        if request.lead_s >= plan.limit_s:
            yield finding("error", "lead-too-long", message)
        else:  # It comes at the start only if it is early.
            yield finding("warning", "lead-too-long", message)
    elif plan.save_s > request.lead_s:
        message = f"Saving takes {plan.save_s:.0f} s, but the warning comes {request.lead_s} s ahead."
        yield finding(severity, "lead-too-short", f"{message} {consequence}")


def _cost_of_a_missed_warning(plan: JobPlan) -> tuple[Severity, str]:
    """Return how serious it is if no warning reaches the guard in time, and a sentence that says why."""
    if plan.config.mode != "managed" or plan.container:
        return "error", "The guard's own timer does not work here, so the job may be lost."
    return "warning", "Only the guard's own timer then saves and requeues before the time limit."


def requeueing(plan: JobPlan) -> Iterator[Finding]:
    """Check that both Slurm and the guard's options allow a requeue. A chain needs none."""
    if plan.config.chain:
        return
    if not plan.can_be_requeued:
        yield _slurm_forbids_requeue(plan)
    elif plan.cluster.name is None and not plan.directives.has("requeue"):
        finding = Finding("note", "requeue-unstated", "Some clusters requeue only jobs that ask for it.")
        yield plan.directives.with_fix(finding, "requeue", "--requeue")
    if not plan.guard_may_requeue:
        message = f"The option requeue is off or max_requeues is 0, {_DOES_NOT_COME_BACK} Leave them unset."
        yield Finding("error", "requeue-off", message, plan.line)


def _slurm_forbids_requeue(plan: JobPlan) -> Finding:
    """Return the finding for a job that Slurm would not requeue, with an edit where one is safe."""
    if plan.directives.has("no-requeue"):
        option = "no-requeue"
        why = "--no-requeue forbids requeueing"
    else:
        option = "requeue"
        why = "This cluster requeues only jobs that ask for it (JobRequeue=0)"
    finding = Finding("error", "requeue-off", f"{why}, {_DOES_NOT_COME_BACK}")
    if plan.runs_one_at_a_time:
        # The site may forbid requeues, and tell its users to submit chains. So we do not add --requeue.
        return dataclasses.replace(finding, message=f"{finding.message} For a chain, use the option chain.")
    return plan.directives.with_fix(finding, option, "--requeue")


def expedited_requeue(plan: JobPlan) -> Iterator[Finding]:
    """Warn of `--requeue=expedite`, which few clusters have, and which also requeues jobs that should end."""
    option = plan.directives.get("requeue")
    if option is None or option.variable:
        return
    if not option.value:  # `Directives` has refused every value but "expedite".
        return
    if plan.cluster.name and not plan.cluster.has_expedited_requeue:
        message = "--requeue=expedite needs Slurm 25.11 with enable_expedited_requeue. This cluster lacks it."
        yield plan.directives.with_fix(Finding("error", "bad-directive", message), "requeue", "--requeue")
    else:
        message = (
            "With --requeue=expedite, Slurm requeues the job on any exit code but 0, and holds it unless "
            "a node is at fault. So a failure, `preempt stop` or a used-up max_requeues leaves it waiting "
            "in the queue, until you cancel or release it."
        )
        yield Finding("warning", "requeue-expedite", message, plan.directives.line("requeue"))


def grace_time(plan: JobPlan) -> Iterator[Finding]:
    """Check that a save fits in the time that a preemption leaves."""
    cluster = plan.cluster
    if not cluster.preempts:
        return
    line = plan.directives.line("partition")
    seconds = plan.seconds_after_sigterm(plan.grace_s)
    takes = f"Saving takes {plan.save_s:.0f} s, but"
    if plan.save_s > seconds and cluster.grace_s is None:
        message = f"{takes} with no grace time preemption leaves {seconds} s. The grace time here is unknown."
        yield Finding("warning", "grace-too-short", message, line)
    elif plan.save_s > seconds:
        message = (
            f"{takes} preemption in {cluster.partition} leaves this line {seconds} s (grace time "
            f"{plan.grace_s} s, KillWait {cluster.kill_wait_s} s). All work since the last periodic save "
            "would be lost. Use a partition with more grace time, make the checkpoint smaller, or save more "
            "often."
        )
        yield Finding("error", "grace-too-short", message, line)
    elif plan.save_s > plan.grace_s > 0:
        message = f"{takes} grace time is {plan.grace_s} s. Only KillWait leaves room to finish."
        yield Finding("warning", "grace-too-short", message, line)


def cancelling_partition(plan: JobPlan) -> Iterator[Finding]:
    """Check that a job can requeue itself before its partition cancels it. That needs grace time."""
    cluster = plan.cluster
    if cluster.preempt_mode != "CANCEL" or plan.config.chain:
        return
    may_have_grace_time = cluster.grace_s is None or plan.grace_s > 0
    if may_have_grace_time:
        return
    if cluster.grace_s:
        advice = "Start training with srun, so that it hears when the grace time begins."
    else:
        advice = "Use a partition that requeues preempted jobs."
    message = (
        f"The partition {cluster.partition} cancels a preempted job before it can requeue itself. {advice}"
    )
    yield Finding("warning", "preemption-cancels", message, plan.directives.line("partition"))


def log_files(plan: JobPlan) -> Iterator[Finding]:
    """Check that a restart appends to the output files of sbatch and srun, and does not empty them."""
    # These are the files to which the job's own --open-mode applies. A job always has an output file.
    files = [plan.directives.value("output") or "slurm.out", plan.directives.value("error")]
    srun_options = {option.name: option.value for option in plan.launch.srun_options}
    srun_files = [srun_options[name] for name in ("output", "error") if name in srun_options]
    if "open-mode" not in srun_options:
        files += srun_files
    elif srun_files and not srun_options["open-mode"].startswith("a"):
        message = "Each restart empties srun's output file. Give srun --open-mode=append."
        yield Finding("error", "logs-truncated", message, plan.line)

    open_mode = plan.directives.value("open-mode")
    appends = plan.cluster.appends_by_default
    if open_mode:
        appends = is_append_mode(open_mode)
    has_real_file = any(file not in (None, os.devnull) for file in files)
    if has_real_file and not appends:
        message = "Each restart empties the job's output file, and with it the log of why the job stopped."
        finding = Finding("error", "logs-truncated", message)
        yield plan.directives.with_fix(finding, "open-mode", "--open-mode=append")
