"""Checks that each start of a training finds the same folder, and that no other training uses that folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from preempt._job.state.identity import RUNS
from preempt._tools.doctor.launch import ShellCommand
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.report import Finding, Severity
from preempt._tools.doctor.variables import NEW_EACH_START

_LOCAL_TO_A_NODE = re.compile(r"\$\{?(SLURM_)?TMPDIR\b|/dev/shm/")


def check(plan: JobPlan) -> Iterator[Finding]:
    """Yield the findings about the folder of one launch line."""
    name = str(plan.launch.guard_options().get("name", ""))  # The guard's `name` is a folder below its `dir`.
    yield from _folder_survives_a_restart(plan, os.path.join(plan.folder, name).rstrip("/"))
    if plan.config.chain:
        yield from _chain_shares_one_folder(plan)
    else:
        yield from _array_tasks_are_kept_apart(plan, name)
        yield from _chain_is_declared(plan)


def _folder_survives_a_restart(plan: JobPlan, folder: str) -> Iterator[Finding]:
    """Check that the folder has the same name after a restart, and that another node can see it."""
    advice = "Name it after $SLURM_JOB_ID, on a file system that all nodes share, or leave it unset."
    if NEW_EACH_START.search(folder):
        message = f"The run's folder, {folder}, is a new one on each restart, so the job starts from zero."
        yield Finding("error", "folder-changes", f"{message} {advice}", plan.line)
    elif _LOCAL_TO_A_NODE.match(folder):
        message = f"The run's folder, {folder}, is likely to be the node's own, and gone after a restart."
        yield Finding("warning", "folder-changes", f"{message} {advice}", plan.line)


def _array_tasks_are_kept_apart(plan: JobPlan, name: str) -> Iterator[Finding]:
    """Check that the tasks of an array do not all use one folder. The default folder has the task's id."""
    is_fixed = plan.folder and "$" not in plan.folder + name
    if not plan.is_array or not is_fixed:
        return
    severity: Severity = "error"
    effect = "refuses it or takes it over"
    if plan.array_takes_turns:  # This may be just what the user wants.
        severity = "warning"
        effect = "goes on with the training of the one before"
    message = (
        f"All tasks of the array share the folder {plan.folder}, so each {effect}. "
        "If they are different trainings, put $SLURM_ARRAY_TASK_ID in it."
    )
    yield Finding(severity, "folder-shared", message, plan.line)


def _chain_is_declared(plan: JobPlan) -> Iterator[Finding]:
    """Warn of jobs that look like a chain but lack the option `chain`, so that each would start from zero."""
    # An array whose tasks get different arguments is a sweep, even if it runs one task at a time.
    tasks_differ = any("$" in word for word in plan.launch.arguments)
    array_repeats_one_command = plan.array_takes_turns and not tasks_differ
    looks_like_a_chain = plan.is_singleton or array_repeats_one_command
    each_job_has_its_own_folder = not plan.folder or re.search(r"SLURM_JOB_?ID", plan.folder)
    if looks_like_a_chain and each_job_has_its_own_folder:
        message = (
            "Each of these jobs has an id of its own, and so a folder of its own, in which it starts from "
            "zero. If they are one training, start it with `preempt run --chain`."
        )
        yield Finding("warning", "chain-starts-over", message, plan.line)


def _chain_shares_one_folder(plan: JobPlan) -> Iterator[Finding]:
    """Check that the jobs of a chain use the same folder, and use it one after the other."""
    if re.search(r"SLURM_(JOB_?ID|ARRAY_TASK_ID)", plan.folder):
        message = f"The folder {plan.folder} is a new one in each job of the chain. Leave it unset."
        yield Finding("error", "chain-starts-over", message, plan.line)
    if not plan.is_array:
        message = "A job of a chain does not requeue itself, so training goes on only if another job follows."
        yield Finding("warning", "signal-unverified", message, plan.line)
    elif not plan.array_takes_turns:
        tasks = (plan.directives.value("array") or "").partition("%")[0]
        message = "With chain, the tasks of this array are one run, so they must take turns."
        yield plan.directives.with_fix(
            Finding("error", "chain-overlaps", message), "array", f"--array={tasks}%1"
        )


def removed_folders(plans: list[JobPlan], commands: list[ShellCommand]) -> Iterator[Finding]:
    """Check that no `rm` above a launch line removes that line's folder.

    A restart runs the whole script again, and with it an `rm` that was meant only for the first start.
    """
    first_removed_at: dict[PurePath, int] = {}
    for command in commands:
        if command.words[0] == "rm" and command.place.is_certain:
            for word in command.words[1:]:
                first_removed_at.setdefault(PurePath(word.removesuffix("/*")), command.start)
    for plan in plans:
        folder = PurePath(plan.folder or RUNS)
        offsets = [first_removed_at[path] for path in (folder, *folder.parents) if path in first_removed_at]
        if any(offset < plan.launch.command.start for offset in offsets):
            message = (
                f"An earlier line removes the run's folder, {folder}. It does so on each restart too, so the "
                'checkpoints are lost. Put that `rm` inside `if [ -z "$SLURM_RESTART_COUNT" ]; then ... fi`.'
            )
            yield Finding("error", "folder-changes", message, plan.line)
