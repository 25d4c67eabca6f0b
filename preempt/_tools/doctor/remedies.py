"""The edit that puts `preempt run` where Slurm's signals arrive, and the `--signal` that goes with it.

An edited line must start the same processes, with the same devices, and leave the lines after it to run. If
no simple edit is sure to do that, we offer none.
"""

from __future__ import annotations

import dataclasses
import shlex
import shutil

from preempt._tools.doctor import programs
from preempt._tools.doctor.directives import Request
from preempt._tools.doctor.launch import DEVICES, Command, Layer
from preempt._tools.doctor.plan import POLL_S, JobPlan
from preempt._tools.doctor.report import TextChange

_TASK_COUNTS = ("ntasks", "ntasks-per-node", "tasks-per-node")


@dataclasses.dataclass(frozen=True)
class Remedy:
    request: Request
    """The `--signal` that suits the line once it is changed. It keeps what works of the user's own."""
    changes: tuple[TextChange, ...]


def for_script(plans: list[JobPlan], commands: list[Command]) -> list[Remedy]:
    in_background = [command.words for command in commands if command.place.in_background]
    has_work_in_background = not all(map(programs.is_harmless, in_background))
    return [_for_line(plan, has_work_in_background) for plan in plans]


def are_safe(plans: list[JobPlan], remedies: list[Remedy]) -> bool:
    """All lines get the one `--signal`, so it may change only if each of them can take it."""
    for plan, remedy in zip(plans, remedies, strict=True):
        launch = plan.launch
        is_left_unprotected = not remedy.changes and launch.receiver not in ("supervisor", "python")
        has_other_signal = plan.request and plan.request.signal != plan.config.signal
        # Lightning, or a handler in the user's own code, may be waiting for the signal that is there now.
        may_need_its_signal = has_other_signal and not launch.code.has_guard
        if is_left_unprotected or may_need_its_signal or plan.config.mode != "managed":
            return False
    return len({remedy.request for remedy in remedies}) == 1


def _for_line(plan: JobPlan, has_work_in_background: bool) -> Remedy:
    launch, given = plan.launch, plan.request
    way_in = "" if launch.receiver else _way_in(plan, has_work_in_background)
    supervisor = _supervisor(plan)
    insertions: dict[int, str] = {}
    if way_in is not None and supervisor is not None:
        insertions = {launch.command.start: way_in}
        task_start = launch.first_of_task.program.start
        insertions[task_start] = insertions.get(task_start, "") + supervisor
    changes = tuple(TextChange(at, at, text) for at, text in insertions.items() if text)

    batch = way_in == "exec "
    if launch.has("exec"):
        batch = not launch.has("srun") or bool(given and given.batch)
    lead_s = plan.good_lead_s
    if given and plan.save_s < given.lead_s < plan.limit_s - POLL_S:
        lead_s = given.lead_s
    return Remedy(Request(plan.config.signal, lead_s, batch, bool(given and given.reservation)), changes)


def _supervisor(plan: JobPlan) -> str | None:
    """What to put before the task so that it has a supervisor. None if nothing can be put there."""
    launch = plan.launch
    first = launch.first_of_task
    if launch.has("supervisor"):
        return "" if "supervisor" in (first.kind, launch.receiver) else None
    program = _preempt_beside(first)
    is_in_a_variable = first.program.start == first.program.end
    # `uv run train.py` finds a Python for the file, which `preempt run` does not do.
    needs_its_runner = first.program.text.endswith(".py") and {*programs.RUNNERS} & {*launch.command.words}
    if not program or is_in_a_variable or needs_its_runner or plan.container == "the job's container":
        return None
    return f"{program} run -- "


def _preempt_beside(layer: Layer) -> str | None:
    """How to name the command `preempt` at this point of the line, where it may not be on PATH."""
    program = layer.program.text
    if layer.kind in ("python", "launcher") and "/" not in program:
        return "preempt"
    if programs.PYTHON.fullmatch(programs.name_of(program)):
        return None if "$" in program or "~" in program else f"{shlex.quote(program)} -m preempt"
    # A wrapper may be what brings the training's packages. The job inherits our own PATH, though.
    return "preempt" if shutil.which("preempt") else None


def _way_in(plan: JobPlan, has_work_in_background: bool) -> str | None:
    """What to put before a line with no srun so that Slurm's signals reach it, if anything will do.

    srun is better than exec, since only steps hear that grace time begins.
    """
    launch, directives, place = plan.launch, plan.directives, plan.launch.command.place
    counts = {directives.value(name) for name in ("nodes", *_TASK_COUNTS)}
    has_tasks_by_gpu = directives.get("ntasks-per-gpu") or directives.get("gpus-per-task")
    # Lightning starts its own ranks only while SLURM_NTASKS is unset, and srun always sets it.
    may_use_lightning = launch.code.uses_lightning or not launch.code.is_read
    has_task_count = any(map(directives.get, _TASK_COUNTS))
    reasons_against_srun = [
        not counts <= {None, "1"} or has_tasks_by_gpu or directives.is_heterogeneous,
        may_use_lightning and not has_task_count and not launch.has("launcher"),
        any(name in launch.env for name in DEVICES),  # srun would set them anew.
        not (directives.value("export") or "ALL").startswith(
            "ALL"
        ),  # srun would drop the script's variables.
        has_work_in_background,  # Steps that run side by side wait for one another.
        launch.command.words[0] == "exec",
    ]
    if not any(reasons_against_srun):
        # Not every version of srun takes the number of cores from the job.
        return "srun --cpus-per-task=$SLURM_CPUS_PER_TASK " if directives.get("cpus-per-task") else "srun "
    is_timed = launch.command.words[0] == "time"
    needs_the_shell = any(
        [not place.is_last, place.is_piped, place.in_background, place.tested_until, is_timed]
    )
    return None if needs_the_shell else "exec "
