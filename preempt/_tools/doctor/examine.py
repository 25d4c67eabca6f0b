"""The doctor's entry point. It reads the script, the cluster and the run's record, and returns the report."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from preempt._tools.doctor import checks, cluster, facts, fixes, folders, outcomes, saves, source
from preempt._tools.doctor.cluster import ClusterInfo
from preempt._tools.doctor.directives import Directives
from preempt._tools.doctor.exit_code import ExitCodeCheck
from preempt._tools.doctor.files import ScriptFiles
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.reader import ScriptReader
from preempt._tools.doctor.report import DoctorReport, Finding, Prediction, serious_codes
from preempt._tools.doctor.saves import PastSave
from preempt._tools.doctor.slurm_options import environment_after_export
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.training_code import PythonFiles, TrainingCode
from preempt._tools.doctor.variables import ShellScope
from preempt.config import Config, given, suggest
from preempt.errors import ConfigError, PreemptError

_SEVERITIES = ("error", "warning", "note")
_RECIPE = "srun preempt run -- python train.py"
_DECISIVE_OPTIONS = {"mode", "signal", "requeue", "chain"}
"""We cannot judge a line unless we can read these options of its guard."""
_CODES_OF_UNREAD_PARTS = {"not-followed", "no-launch", "option-unread"}
"""After a warning with one of these codes, we may have missed something that decides how the job stops."""
_SET_ANEW_IN_A_JOB = ("SLURM", "TMPDIR", "HOSTNAME", "CUDA_VISIBLE", "ROCR_VISIBLE")
"""Slurm or the node sets the variables that begin like this, so their values here do not count."""


def examine(
    script: Path | None,
    *,
    signal: str | None = None,
    mode: str | None = None,
    partition: str | None = None,
    run_dir: Path | None = None,
) -> DoctorReport:
    """Report on a script. With no script, report on what our recommended lines would do on this cluster.

    The other arguments are the options of `preempt doctor`. Raise `PreemptError` for bad input.
    """
    stated_options = given(signal=signal, mode=mode)
    stated_save = saves.slowest_in_folder(run_dir) if run_dir else None
    if script:
        text, findings = source.load(script)
    else:
        text = _recommended_script(Config(stated_options))
        findings = []

    # Read the cluster, the script and the files that it names. Each step may add to `findings`.
    directives = Directives(text, os.environ)
    cluster_info = _ask_cluster(directives, partition, findings)
    work_dir = Path(directives.value("chdir") or ".")
    reader = _read_script(text, script, directives, work_dir, findings)
    launches = []
    if script:
        launches = _launches_that_train(reader, findings)

    @functools.cache
    def past_save(folder: str) -> PastSave | None:
        if run_dir or not script:
            return stated_save
        return saves.slowest_of_latest_job(directives.value("job-name") or script.name, folder, work_dir)

    def make_plan(launch: Launch, line: int | None) -> JobPlan:
        options = launch.guard_options() | stated_options
        config = _make_config(options, line, findings)
        folder = str(options.get("dir") or config.dir or "")
        return JobPlan(directives, cluster_info, launch, line, config, folder, past_save(folder))

    # Judge each launch line. If there is none, our recipe stands in, so that the directives are still
    # checked.
    if launches:
        plans = [make_plan(launch, text.line(launch.command.start)) for launch in launches]
        findings += _check_exit_codes(plans, reader)
    else:
        plans = [make_plan(_recommended_launch(work_dir), line=None)]
        if script and _has_read_everything(findings):
            message = f"No line seems to start training. The doctor looks for a line like `{_RECIPE}`."
            findings.append(Finding("warning", "no-launch", message))
    findings += _check_plans(plans, reader, has_read_everything=_has_read_everything(findings))

    if not script:  # The user has no file to which line numbers and edits could refer.
        findings = [replace(finding, line=None, changes=()) for finding in findings]
    findings = sorted(dict.fromkeys(findings), key=_order_in_report)
    worst = max(plans, key=_badness)
    return DoctorReport(
        script,
        facts.describe(worst, plans, script, text),
        _outcomes(worst, findings),
        text.with_edits(findings),
    )


def _ask_cluster(directives: Directives, partition: str | None, findings: list[Finding]) -> ClusterInfo:
    """Ask Slurm about the job's partition.

    `partition` is the doctor's own option, which overrides the script.
    """
    wanted = partition or directives.value("partition")
    info = cluster.ask(wanted, directives.value("qos"))
    if not wanted or not info.partitions:
        return info
    for name in wanted.split(","):
        if name not in info.partitions:
            message = f"This cluster has no partition {name!r}. {suggest(name, info.partitions)}"
            if partition:
                raise PreemptError(message)
            # In a script this is only a warning, since the script may be meant for another cluster.
            findings.append(Finding("warning", "unknown-partition", message, directives.line("partition")))
    return info


def _read_script(
    text: ScriptText, script: Path | None, directives: Directives, work_dir: Path, findings: list[Finding]
) -> ScriptReader:
    """Read the script's commands, and add what was found while reading it and its directives."""
    files = ScriptFiles(work_dir, script.parent if script else work_dir)
    reader = _read_commands(text, files, _job_environment(directives, work_dir))
    findings += directives.findings
    findings += directives.ignored_lines(reader.comments)
    findings += reader.findings
    for path in sorted(files.guessed):
        message = f"The doctor is not sure in which folder the job looks for its files. It has read {path}."
        findings.append(Finding("note", "not-followed", message))
    return reader


def _read_commands(text: ScriptText, files: ScriptFiles, env: dict[str, str]) -> ScriptReader:
    """Read the commands of a batch script that starts with these variables."""
    scope = ShellScope(files.count_text, values=env, exported=set(env))
    return ScriptReader(text, PythonFiles(files), scope).read()


def _job_environment(directives: Directives, work_dir: Path) -> dict[str, str]:
    """Return the variables that the job would start with, if it were submitted from our own environment."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_SET_ANEW_IN_A_JOB)}
    env = environment_after_export(directives.value("export") or "ALL", env)
    return env | {"PWD": str(work_dir.absolute()), "SLURM_SUBMIT_DIR": os.getcwd()}


def _launches_that_train(reader: ScriptReader, findings: list[Finding]) -> list[Launch]:
    """Return the launch lines to judge.

    If one line has a guard, another that has none probably does other work. We only warn of such a line.
    """
    some_line_has_a_guard = any(launch.code.has_guard for launch in reader.launches)
    trainings = []
    for launch in reader.launches:
        surely_has_no_guard = launch.code.is_read and not launch.code.has_guard
        does_not_use_preempt = surely_has_no_guard and not launch.has("supervisor")
        if some_line_has_a_guard and does_not_use_preempt:
            message = f"{launch.code.name} has no guard, so a stop loses the work that it has done."
            findings.append(Finding("warning", "no-guard", message, reader.source.line(launch.command.start)))
        else:
            trainings.append(launch)
    return trainings


def _recommended_script(config: Config) -> ScriptText:
    """Return our recipe as a batch script. The doctor judges it if the user names no script."""
    options = f"--signal={config.signal}@{math.ceil(config.lead_s)} --requeue --open-mode=append"
    return ScriptText(f"#!/bin/bash\n#SBATCH {options}\n{_RECIPE}\n")


def _recommended_launch(work_dir: Path) -> Launch:
    """Return the launch line of our recipe, with a training that has a guard."""
    (launch,) = _read_commands(ScriptText(_RECIPE), ScriptFiles(work_dir, work_dir), env={}).launches
    return replace(launch, code=TrainingCode(has_guard=True))


def _make_config(options: Mapping[str, object], line: int | None, findings: list[Finding]) -> Config:
    """Return the guard's configuration.

    Options that we cannot read, or that are wrong, are left out of it.
    """
    unreadable = {name for name, value in options.items() if "$" in str(value)}
    for name in sorted(unreadable & _DECISIVE_OPTIONS):
        message = f"The value of the option {name} cannot be read here."
        if name in ("mode", "signal"):
            message += f" Give it: preempt doctor --{name} ..."
        findings.append(Finding("warning", "option-unread", message, line))

    valid = {}
    for name in sorted(options.keys() - unreadable - {"dir"}):  # We look at the folder only as text.
        try:
            valid.update(given({name: options[name]}))
        except ConfigError as error:
            findings.append(_finding_for_bad_option(name, error, line))
    return Config(valid)


def _finding_for_bad_option(name: str, error: ConfigError, line: int | None) -> Finding:
    """A wrong value is an error.

    An unknown name is only a warning, since it may not be meant for the guard.
    """
    if name in {field.name for field in dataclasses.fields(Config)}:
        return Finding("error", "bad-option", f"The guard refuses this option: {error}", line)
    return Finding("warning", "bad-option", str(error), line)


def _has_read_everything(findings: list[Finding]) -> bool:
    """Return whether none of the findings so far is about a part that we could not read."""
    return serious_codes(findings).isdisjoint(_CODES_OF_UNREAD_PARTS)


def _check_exit_codes(plans: list[JobPlan], reader: ScriptReader) -> list[Finding]:
    """Return each problem with exit codes at its first line only, since a sweep may repeat it often."""
    check = ExitCodeCheck(reader)
    by_code = {}
    for plan in reversed(plans):  # An earlier line's finding replaces a later one's.
        finding = check.finding(plan)
        if finding is not None:
            by_code[finding.code] = finding
    return list(by_code.values())


def _check_plans(
    plans: list[JobPlan], reader: ScriptReader, *, has_read_everything: bool
) -> Iterator[Finding]:
    """Run all other checks on each launch line."""
    for plan in plans:
        yield from checks.guard(plan)
        yield from checks.mode(plan)
        yield from checks.log_files(plan)
        yield from checks.expedited_requeue(plan)
        yield from folders.check(plan)
    yield from folders.removed_folders(plans, reader.commands)
    # Our advice on signals and requeues could disarm a script's own trap, or make the job come back twice.
    if not reader.stops_or_requeues_itself:
        yield from _check_signals_and_requeues(plans, reader, has_read_everything=has_read_everything)


def _check_signals_and_requeues(
    plans: list[JobPlan], reader: ScriptReader, *, has_read_everything: bool
) -> Iterator[Finding]:
    """Run the checks whose edits change how the job stops.

    They offer edits only if those are safe together.
    """
    line_fixes = fixes.for_all_lines(plans, reader.commands)
    may_edit = has_read_everything and fixes.are_safe(plans, line_fixes)
    for plan, fix in zip(plans, line_fixes, strict=True):
        if not may_edit:
            fix = replace(fix, changes=())
        found = [
            *checks.requeueing(plan),
            *checks.grace_time(plan),
            *checks.cancelling_partition(plan),
            *checks.launch_line(plan, fix),
        ]
        # If we have missed the launch line, we cannot tell whether the script's own --signal suits it.
        has_missed_the_launch_line = plan.line is None and not has_read_everything
        if not has_missed_the_launch_line or plan.signal_request is None:
            found += checks.warning_signal(plan, fix)
        if not may_edit:
            found = [replace(finding, changes=()) for finding in found]
        yield from found


def _order_in_report(finding: Finding) -> tuple[int, bool, int]:
    """Sort by severity and line.

    The user edits in this order, so a missing `#!` comes before any directive.
    """
    return _SEVERITIES.index(finding.severity), finding.code != "shebang", finding.line or 0


def _badness(plan: JobPlan) -> tuple[int, int, float]:
    """Return a sort key for the launch lines, of which the report shows the outcomes of the worst."""
    predictions = outcomes.predict(plan).values()
    surely_lost = [each for each in predictions if each.saves is False]
    may_not_save = [each for each in predictions if not each.saves]
    may_not_come_back = [each for each in predictions if not each.comes_back]
    return len(surely_lost), len(may_not_save) + len(may_not_come_back), plan.save_s


def _outcomes(plan: JobPlan, findings: list[Finding]) -> dict[str, Prediction]:
    """Predict the three events, unless a finding or the guard's mode makes our tables useless."""
    codes = serious_codes(findings)
    if codes & {*_CODES_OF_UNREAD_PARTS, "bad-option", "container"}:
        prediction = Prediction("Not known, since the doctor has not followed the whole script.")
    elif "no-wait" in codes:
        prediction = Prediction("The job has ended long before.", seconds=0, saves=False, comes_back=False)
    elif "no-guard" in codes:
        prediction = Prediction("Not known, since the doctor has found no guard in a Python file.")
    elif plan.config.mode != "managed":
        prediction = Prediction(f"Not known, since the guard does not act in mode={plan.config.mode}.")
    else:
        return outcomes.predict(plan)
    return outcomes.same_for_all_events(prediction)
