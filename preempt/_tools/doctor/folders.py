"""Checks that each start of a training finds the same folder, and that no other training does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from preempt._job.state.run_dir import RUNS
from preempt._tools.doctor.checks import about_directive
from preempt._tools.doctor.launch import Command
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.report import Finding
from preempt._tools.doctor.variables import NEW_EACH_TIME


def check(plan: JobPlan) -> Iterator[Finding]:
    name = str((plan.launch.options() | plan.launch.code.options).get("name", ""))
    folder = os.path.join(plan.folder, name).rstrip("/")
    fix = "Name it after $SLURM_JOB_ID, on a file system that all nodes share, or leave it unset."
    if NEW_EACH_TIME.search(folder):
        message = f"The run's folder, {folder}, is a new one on each restart, so the job starts from zero."
        yield Finding("error", "folder-changes", f"{message} {fix}", plan.line)
    elif re.match(r"\$\{?(SLURM_)?TMPDIR\b|/dev/shm/", folder):
        message = f"The run's folder, {folder}, is likely to be the node's own, and gone after a restart."
        yield Finding("warning", "folder-changes", f"{message} {fix}", plan.line)
    yield from _chain(plan) if plan.config.chain else _jobs_side_by_side(plan, name)


def removed_folders(plans: list[JobPlan], commands: list[Command]) -> Iterator[Finding]:
    """A restart runs the whole script again, also an `rm` that was meant for the first start."""
    removed_at: dict[PurePath, int] = {}
    for command in commands:
        if command.words[0] == "rm" and command.place.is_certain:
            for word in command.words[1:]:
                removed_at.setdefault(PurePath(word.removesuffix("/*")), command.start)
    for plan in plans:
        folder, start = PurePath(plan.folder or RUNS), plan.launch.command.start
        if any(removed_at.get(each, start) < start for each in (folder, *folder.parents)):
            message = (
                f"An earlier line removes the run's folder, {folder}. It does so on each restart too, so the "
                'checkpoints are lost. Put that `rm` inside `if [ -z "$SLURM_RESTART_COUNT" ]; then ... fi`.'
            )
            yield Finding("error", "folder-changes", message, plan.line)


def _jobs_side_by_side(plan: JobPlan, name: str) -> Iterator[Finding]:
    launch, folder = plan.launch, plan.folder
    if plan.is_array and folder and "$" not in folder + name:
        in_turn = plan.array_takes_turns
        effect = "goes on with the training of the one before" if in_turn else "refuses it or takes it over"
        message = (
            f"All tasks of the array share the folder {folder}, so each {effect}. "
            "If they are different trainings, put $SLURM_ARRAY_TASK_ID in it."
        )
        yield Finding("warning" if in_turn else "error", "folder-shared", message, plan.line)
    tasks_differ = any("$" in word for word in launch.arguments)
    may_be_a_chain = plan.is_singleton or (plan.array_takes_turns and not tasks_differ)
    has_own_folder = not folder or re.search(r"SLURM_JOB_?ID", folder)
    if may_be_a_chain and has_own_folder:
        message = (
            "Each of these jobs has an id of its own, and so a folder of its own, in which it starts from "
            "zero. If they are one training, start it with `preempt run --chain`."
        )
        yield Finding("warning", "chain-starts-over", message, plan.line)


def _chain(plan: JobPlan) -> Iterator[Finding]:
    if re.search(r"SLURM_(JOB_?ID|ARRAY_TASK_ID)", plan.folder):
        message = f"The folder {plan.folder} is a new one in each job of the chain. Leave it unset."
        yield Finding("error", "chain-starts-over", message, plan.line)
    if plan.is_array and not plan.array_takes_turns:
        tasks = (plan.directives.value("array") or "").partition("%")[0]
        message = "With chain, the tasks of this array are one run, so they must take turns."
        yield about_directive(
            plan, Finding("error", "chain-overlaps", message), "array", f"--array={tasks}%1"
        )
    elif not plan.is_array:
        message = "A job of a chain does not requeue itself, so training goes on only if another job follows."
        yield Finding("warning", "signal-unverified", message, plan.line)
