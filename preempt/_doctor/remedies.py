"""The changes to a launch line and its `--signal` that the checks propose.

A changed line must start the same processes, with the same devices, and leave the lines after it to run.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from preempt._doctor import signal_path
from preempt._doctor.conditions import JOB_IS_ENDING
from preempt._doctor.directives import Request
from preempt._doctor.job_model import Submission
from preempt._doctor.plan import POLL_S, JobPlan
from preempt._doctor.report import TextChange
from preempt._doctor.shell import signal_name

SUPERVISOR = "preempt run -- "
_REASONS = {
    "-u SLURM_NTASKS": "SLURM_NTASKS is unset below, or Lightning would start no ranks of its own.",
    "kill -": "srun answers SIGTERM by killing its tasks, so `kill` sends the guard's signal instead.",
    "scancel --signal": "The trap also stops the training, which saves and leaves the rest to the next job.",
    "squeue": "The test before sbatch skips it for a job that is cancelled or requeued.",
    "PREEMPT_REQUEUE=0": "The guard's requeue is turned off, since the script brings the job back.",
    "PREEMPT_LEAD_S": "The guard's own timer is moved, so that it comes after the script's way of going on.",
}
_GPUS_BY_TASK = ("gpus-per-task", "ntasks-per-gpu", "tres-per-task", "gpu-bind")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def recommended_signal(plan: JobPlan) -> Request:
    """The `--signal` to recommend. It keeps each part of the user's own that works."""
    given, launch = plan.request, plan.launch
    lead_s = given.lead_s if given else 0
    if not (plan.save_s < lead_s < (plan.limit_s or math.inf) - POLL_S):
        lead_s = plan.good_lead_s
    signal = plan.config.signal
    to_shell = signal_path.follow(launch.layers, signal).fate
    batch = bool(given and given.batch and to_shell == "arrives")
    # Where it can, the doctor adds srun rather than B:, since only steps hear that grace time begins.
    batch = batch or (not launch.has("srun") and (launch.replaces_shell or _way_in(plan) == "exec "))
    return Request(signal, lead_s, batch, bool(given and given.reservation))


def supervise(plan: JobPlan, *, inside_timeout: bool = False, warn: bool = False) -> tuple[TextChange, ...]:
    """Put `preempt run` where Slurm's signals reach it. No change if that cannot be done safely.

    Above `timeout`, it would hide the exit code 124, so `inside_timeout` puts it below. With `warn`, timeout
    sends the guard's signal.
    """
    launch, words = plan.launch, plan.launch.command.words
    first = words[min(words[0].text == "exec", len(words) - 1)]
    functions = (node.words[0].text for node in plan.tree.walk() if node.kind == "function")
    if launch.task_start is None and first.text in ("eval", *functions):
        return ()
    changes = []
    if launch.has("srun"):
        if launch.task_start is None and first.text.rpartition("/")[2] != "srun":
            return ()
        at = first.start if launch.task_start is None else launch.task_start
        is_there = plan.source.text.startswith("preempt run", at) or launch.is_above("run", "srun")
    else:
        if (way_in := _way_in(plan)) is None:
            return ()
        at, is_there = first.start, plan.source.text.startswith("preempt run", first.start)
        changes += [TextChange.insert(at, way_in, rank=3)] * bool(way_in)
    timeout = launch.first("timeout")
    if not (inside_timeout and timeout and timeout.span):
        return (*changes, *[TextChange.insert(at, SUPERVISOR)] * (not is_there))
    start, end = timeout.span
    text = plan.source.text[start:end]
    if warn:
        name, rest = re.sub(r"\s(-s ?|--signal[ =])\S+", "", text).split(None, 1)
        text = f"{name} -s {plan.config.signal} {rest}"
    text += SUPERVISOR * (not launch.has("run"))
    if launch.is_above("timeout", "srun") and launch.task_start is not None:
        return TextChange.replace(start, end, ""), TextChange.insert(
            at, text
        )  # srun answers SIGTERM with SIGKILL.
    return (*changes, TextChange.replace(start, end, text))


def supervise_in_place(plan: JobPlan) -> tuple[TextChange, ...]:
    """With no srun, for a script whose traps pass the signals on."""
    launch = plan.launch
    if launch.has("srun") or launch.has("run") or not supervise(plan):
        return ()
    return (TextChange.insert(launch.start, SUPERVISOR),) * (not launch.replaces_shell)


def spare_srun(plan: JobPlan) -> tuple[TextChange, ...]:
    """Have the script's `kill` send the guard's signal, which srun passes on."""
    kills = re.finditer(r'\bkill( +-(s +)?(SIG)?(TERM|15|INT))?(?= +"?\$)', plan.source.text)
    return tuple(TextChange.replace(*found.span(), f"kill -{plan.config.signal}") for found in kills)


def stop_in_trap(plan: JobPlan) -> tuple[TextChange, ...]:
    """Have the trap on the warning stop the training for good, so that only the successor goes on."""
    for node in plan.tree.walk():
        words = [word.text for word in node.words]
        if words[:1] == ["trap"] and plan.request and plan.request.signal in map(signal_name, words[2:]):
            action, stop = node.words[1], "scancel --signal=TERM $SLURM_JOB_ID; "
            if action.text[0] in "'\"":
                return (TextChange.insert(action.start + 1, stop),)
            return (TextChange.replace(action.start, action.end, f'"{stop}{action.text}"'),)
    return ()


def submit_only_while_running(plan: JobPlan, submissions: Iterable[Submission]) -> tuple[TextChange, ...]:
    """Skip these calls of sbatch once the job is ending. Not after `&&`, whose meaning would change."""
    pattern = re.compile(r"(?:^|[;'{]|\bthen)[ \t]*(?=sbatch\s)", re.MULTILINE)
    text = plan.source.text
    found = (pattern.search(text, plan.source.line_start(one.start), one.end) for one in submissions)
    return tuple(TextChange.insert(one.end(), f"{JOB_IS_ENDING} || ") for one in found if one)


def why_this_way(changes: tuple[TextChange, ...]) -> str:
    """What a reader may wonder about in these changes."""
    return "".join(f" {why}" for sign, why in _REASONS.items() if any(sign in one.new for one in changes))


def set_option(plan: JobPlan, name: str, value: object) -> TextChange:
    return TextChange.insert(plan.launch.start, f"PREEMPT_{name.upper()}={value} ", rank=1)


def allow_requeue(plan: JobPlan) -> tuple[TextChange, ...]:
    """Let Slurm requeue the job."""
    return plan.directives.change(
        "no-requeue" if plan.directives.get("no-requeue") else "requeue", "--requeue"
    )


def turn_requeue_on(plan: JobPlan) -> tuple[TextChange, ...]:
    """Undo the script's own setting of the option `requeue`."""
    pattern = r"^[^#\n]*(?:PREEMPT_REQUEUE|preempt\.requeue)=([^\s;]+)"
    found = re.search(pattern, plan.source.text, re.MULTILINE)
    return (TextChange.replace(*found.span(1), "true"),) if found else ()


def _way_in(plan: JobPlan) -> str | None:
    """What to put before a line with no srun so that Slurm's signals reach it, if anything will do."""
    launch = plan.launch
    if launch.replaces_shell:
        return ""
    # mpirun, DeepSpeed and what we cannot read may start steps or reach other nodes, which one task cannot.
    may_spread = launch.has("opaque") or (
        any(one.name == "deepspeed" for one in launch.layers) and not plan.has_one_task
    )
    is_last = plan.tree.children[-1].command is launch.command
    if (
        is_last
        and (may_spread or not plan.has_one_task)
        and not re.search(r"(?m)^\s*(trap|time)\s", plan.source.text)
    ):
        return "exec "
    if may_spread or (not plan.has_one_task and any(map(plan.directives.get, _GPUS_BY_TASK))):
        return None
    srun = "srun --nodes=1 --ntasks=1 "
    srun += "--nodelist=$SLURMD_NODENAME " * (not plan.has_one_node)
    if not plan.has_one_task or plan.directives.get("cpus-per-task"):  # Not every srun inherits it.
        srun += "--cpus-per-task=$SLURM_CPUS_ON_NODE "
    if any(node.kind == "background" for node in plan.tree.walk()):
        srun += "--overlap "  # Else steps that ran side by side would wait for one another.
    env = ["-u SLURM_NTASKS"] * (not plan.counts_tasks and not launch.has("launcher"))
    statement = plan.tree.path_to(launch.command)[-1]
    for name in filter(launch.env.get, _DEVICES):  # srun would set it anew.
        written = (word.text for word in statement.words if word.text.startswith(f"{name}="))
        env.append(next(written, f"{name}=${name}"))
    return srun + (f"env {' '.join(env)} " if env else "")
