"""The edit that puts `preempt run` where Slurm's signals arrive, and the `--signal` that goes with it.

An edited line must start the same processes, with the same devices, and leave the lines after it to run. If
no simple edit is sure to do that, we offer none.
"""

from __future__ import annotations

import dataclasses
import shlex
import shutil

from preempt._doctor import programs
from preempt._doctor.directives import Request
from preempt._doctor.launch import Layer
from preempt._doctor.plan import POLL_S, JobPlan
from preempt._doctor.report import TextChange

_TASK_COUNTS = ("ntasks", "ntasks-per-node", "tasks-per-node")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Remedy:
    request: Request
    """The `--signal` that suits the line once it is changed. It keeps what works of the user's own."""
    changes: tuple[TextChange, ...]


def for_line(plan: JobPlan, *, has_work_in_background: bool) -> Remedy:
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
    if not program or is_in_a_variable or plan.container == "the job's container":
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
        any(name in launch.env for name in _DEVICES),  # srun would set them anew.
        not (directives.value("export") or "ALL").startswith(
            "ALL"
        ),  # srun would drop the script's variables.
        has_work_in_background,  # Steps that run side by side wait for one another.
        launch.command.words[0] == "exec",
    ]
    if not any(reasons_against_srun):
        # Not every version of srun takes the number of cores from the job.
        return "srun --cpus-per-task=$SLURM_CPUS_PER_TASK " if directives.get("cpus-per-task") else "srun "
    is_alone = not (place.is_piped or place.in_background or place.tested_until)
    return "exec " if place.is_last and is_alone else None
