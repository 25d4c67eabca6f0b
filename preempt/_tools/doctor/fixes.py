"""Works out the edit that puts `preempt run` where Slurm's signals arrive, and the `--signal` that suits it.

An edit has up to two parts. `srun` or `exec` at the start of the line lets Slurm's signals reach the line at
all. `preempt run --` before the first program of the task then receives them.

An edited line must start the same processes, with the same devices, and must let the lines after it run. If
no simple edit is sure to do that, we offer none.
"""

from __future__ import annotations

import dataclasses
import shlex
import shutil

from preempt._tools.doctor import programs
from preempt._tools.doctor.launch import DEVICE_VARIABLES, Layer, ShellCommand
from preempt._tools.doctor.plan import SLURM_POLL_S, JobPlan
from preempt._tools.doctor.report import TextChange
from preempt._tools.doctor.slurm_options import SignalRequest

_TASK_COUNT_OPTIONS = ("ntasks", "ntasks-per-node", "tasks-per-node")
_EXEC = "exec "


@dataclasses.dataclass(frozen=True)
class LaunchFix:
    """How to change one launch line, and the directive that must go with it."""

    signal_request: SignalRequest
    """The `--signal` that suits the line once it is changed.

    It keeps those of the user's choices that work.
    """
    changes: tuple[TextChange, ...]
    """The changes to the line. There are none if it is right already, or if we know no safe edit."""


def for_all_lines(plans: list[JobPlan], commands: list[ShellCommand]) -> list[LaunchFix]:
    """Return one fix for each plan. `commands` are all commands of the script."""
    in_background = [command.words for command in commands if command.place.in_background]
    has_work_in_background = not all(map(programs.is_harmless, in_background))
    return [_for_line(plan, has_work_in_background) for plan in plans]


def are_safe(plans: list[JobPlan], fixes: list[LaunchFix]) -> bool:
    """Return whether we may offer these fixes. A job has only one `--signal`, so it must suit every line."""
    for plan, fix in zip(plans, fixes, strict=True):
        if plan.config.mode != "managed":
            return False
        if not fix.changes and not plan.launch.receiver_handles_signals:
            return False  # A warning signal might kill this line.
        request = plan.signal_request
        has_other_signal = request is not None and request.signal != plan.config.signal
        if has_other_signal and not plan.launch.code.has_guard:
            # Lightning, or a handler in the user's code, may wait for the signal that is there now.
            return False
    return len({fix.signal_request for fix in fixes}) == 1


def _for_line(plan: JobPlan, has_work_in_background: bool) -> LaunchFix:
    """Return the fix for one line. It has changes only if both parts of the edit are safe."""
    launch = plan.launch
    line_prefix: str | None = ""
    if launch.receiver is None:
        line_prefix = _srun_or_exec(plan, has_work_in_background)
    task_prefix = _supervisor_prefix(plan)
    request = _suitable_signal(plan, adds_exec=line_prefix == _EXEC)
    if line_prefix is None or task_prefix is None:
        return LaunchFix(request, changes=())

    # The two prefixes often go to the same offset, and must then be one change.
    insertions = {launch.command.start: line_prefix}
    task_start = launch.first_of_task.program.start
    insertions[task_start] = insertions.get(task_start, "") + task_prefix
    changes = tuple(TextChange(offset, offset, text) for offset, text in insertions.items() if text)
    return LaunchFix(request, changes)


def _suitable_signal(plan: JobPlan, *, adds_exec: bool) -> SignalRequest:
    """Return the `--signal` for the line as it is after our edit."""
    launch = plan.launch
    current = plan.signal_request
    if not launch.has("exec"):
        batch = adds_exec
    elif launch.has("srun"):  # After `exec srun`, the signal arrives both with and without B:.
        batch = current is not None and current.batch
    else:
        batch = True

    lead_s = plan.recommended_lead_s
    if current is None:
        return SignalRequest(plan.config.signal, lead_s, batch)
    if plan.save_s < current.lead_s < plan.limit_s - SLURM_POLL_S:
        lead_s = current.lead_s
    return SignalRequest(plan.config.signal, lead_s, batch, current.reservation)


def _supervisor_prefix(plan: JobPlan) -> str | None:
    """Return what to put before the task's first program, so that `preempt run` gets the signals.

    The text is empty if that is so already. It is None if we cannot put anything there.
    """
    launch = plan.launch
    first = launch.first_of_task
    if launch.has("supervisor"):
        if "supervisor" in (first.kind, launch.receiver):
            return ""
        return None  # The line has `preempt run` below another program, and we do not move it.
    if plan.is_all_in_a_container:
        return None  # The supervisor would be inside the container too.
    if first.program.start == first.program.end:
        return None  # The program comes from the middle of a variable's value.
    has_package_manager = any(word in programs.PACKAGE_MANAGERS for word in launch.command.words)
    if has_package_manager and first.program.text.endswith(".py"):
        return None  # `uv run train.py` finds a Python for the file, which `preempt run` does not do.
    preempt = _preempt_command_before(first)
    if preempt is None:
        return None
    return f"{preempt} run -- "


def _preempt_command_before(layer: Layer) -> str | None:
    """Return a command for `preempt` that works just before this layer, or None if we know none."""
    program = layer.program.text
    if layer.kind in ("python", "launcher") and "/" not in program:
        return "preempt"  # The training's Python is on PATH, so `preempt` is too.
    if programs.PYTHON.fullmatch(programs.name_of(program)):
        if "$" in program or "~" in program:
            return None  # We could not quote such a path and keep its meaning.
        return f"{shlex.quote(program)} -m preempt"
    # A wrapper may be what brings the training's packages. But the job also inherits our own PATH.
    if shutil.which("preempt"):
        return "preempt"
    return None


def _srun_or_exec(plan: JobPlan, has_work_in_background: bool) -> str | None:
    """Return what to put before a line that Slurm's signals do not reach, or None if nothing is safe.

    srun is better than exec, since only what srun has started hears that the grace time begins.
    """
    # Job steps that run side by side would wait for one another.
    if not has_work_in_background and _srun_changes_nothing(plan):
        if plan.directives.has("cpus-per-task"):
            # Not every version of srun takes the number of cores from the job.
            return "srun --cpus-per-task=$SLURM_CPUS_PER_TASK "
        return "srun "
    if _shell_is_still_needed(plan.launch.command):
        return None
    return _EXEC


def _srun_changes_nothing(plan: JobPlan) -> bool:
    """Return whether the line would start the same ranks, with the same devices and variables, below srun."""
    launch = plan.launch
    directives = plan.directives
    if launch.command.words[0] == "exec" or not _has_a_single_task(plan):
        return False
    # Lightning starts its own ranks only while SLURM_NTASKS is unset, and srun always sets it.
    may_use_lightning = launch.code.uses_lightning or not launch.code.is_read
    ntasks_is_set_already = any(map(directives.has, _TASK_COUNT_OPTIONS))
    lightning_may_start_ranks = may_use_lightning and not launch.has("launcher")
    if lightning_may_start_ranks and not ntasks_is_set_already:
        return False
    if any(name in launch.env for name in DEVICE_VARIABLES):
        return False  # srun would set these anew.
    # With another value of --export, srun would drop the variables that the script has set.
    return (directives.value("export") or "ALL").startswith("ALL")


def _has_a_single_task(plan: JobPlan) -> bool:
    """Return whether srun would surely start its command only once."""
    directives = plan.directives
    has_tasks_by_gpu = directives.has("ntasks-per-gpu") or directives.has("gpus-per-task")
    if has_tasks_by_gpu or directives.is_heterogeneous:
        return False
    return all(directives.value(name) in (None, "1") for name in ("nodes", *_TASK_COUNT_OPTIONS))


def _shell_is_still_needed(command: ShellCommand) -> bool:
    """Return whether the shell has something to do during or after the command. `exec` would replace it."""
    place = command.place
    if not place.is_last or place.tested_until:
        return True
    if place.is_piped or place.in_background:
        return True
    return command.words[0] == "time"
