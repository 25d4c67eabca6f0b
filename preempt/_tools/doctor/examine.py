"""Gathers the script, the cluster and the run's record into a report."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from preempt._tools.doctor import checks, folders, outcomes, remedies, saves, site, source
from preempt._tools.doctor.code import PythonFiles, TrainingCode
from preempt._tools.doctor.directives import Directives, exported
from preempt._tools.doctor.exit_code import ExitCodeCheck
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.plan import JobPlan
from preempt._tools.doctor.reader import ScriptReader
from preempt._tools.doctor.report import Finding, Prediction, Report
from preempt._tools.doctor.source import Files, ScriptText
from preempt._tools.doctor.variables import ShellScope
from preempt.config import Config, given, suggest
from preempt.errors import ConfigError, PreemptError

_SEVERITIES = ("error", "warning", "note")
_RECIPE = "srun preempt run -- python train.py"
_DECISIVE_OPTIONS = {"mode", "signal", "requeue", "chain"}
_UNREAD = {"not-followed", "no-launch", "option-unread"}
_LINES_SHOWN = 5


def examine(
    script: Path | None,
    *,
    signal: str | None = None,
    mode: str | None = None,
    partition: str | None = None,
    run_dir: Path | None = None,
) -> Report:
    """Report on a script, or without one on the lines that we would recommend."""
    stated = given(signal=signal, mode=mode)
    measured = saves.in_folder(run_dir) if run_dir else None
    text, findings = source.load(script) if script else (_recommended_script(Config(stated)), [])
    directives = Directives(text, os.environ)
    cluster = _ask_cluster(directives, partition, findings)

    work_dir = Path(directives.value("chdir") or ".")
    files = Files(work_dir, script.parent if script else work_dir)
    reader = _read(text, files, _job_environment(directives, work_dir))
    findings += [*directives.findings, *directives.ignored(reader.comments), *reader.findings]
    for path in sorted(files.guessed):
        message = f"The doctor is not sure in which folder the job looks for its files. It has read {path}."
        findings.append(Finding("note", "not-followed", message))

    @functools.cache
    def past_save(folder: str) -> saves.PastSave | None:
        if run_dir or not script:
            return measured
        return saves.of_job(directives.value("job-name") or script.name, folder, work_dir)

    launches = _trainings(reader, findings) if script else []
    plans = []
    for launch in launches or [_recommended_launch(work_dir)]:
        line = text.line(launch.command.start) if launches else None
        options = launch.options() | launch.code.options | stated
        config = _config(options, line, findings)
        folder = str(options.get("dir") or config.dir or "")
        plans.append(JobPlan(directives, cluster, launch, line, config, folder, past_save(folder)))
    if script and not launches and not _codes(findings) & _UNREAD:
        message = f"No line seems to start training. The doctor looks for a line like `{_RECIPE}`."
        findings.append(Finding("warning", "no-launch", message))

    if launches:
        # Each problem is reported at its first line only, since a sweep may have it a thousand times.
        about_exit_codes = filter(None, map(ExitCodeCheck(reader).finding, reversed(plans)))
        findings += {finding.code: finding for finding in about_exit_codes}.values()
    findings += _check(plans, reader, is_followed=not _codes(findings) & _UNREAD)
    if not script:
        findings = [replace(finding, line=None, changes=()) for finding in findings]
    findings = sorted(dict.fromkeys(findings), key=_order)
    worst = max(plans, key=_badness)
    return Report(
        script, _facts(worst, script, plans, text), _outcomes(worst, findings), text.with_edits(findings)
    )


def _trainings(reader: ScriptReader, findings: list[Finding]) -> list[Launch]:
    """Beside a line that has a guard, one that has none may well do other work, so we only warn of it."""
    has_a_guard = any(launch.code.has_guard for launch in reader.launches)
    trainings = []
    for launch in reader.launches:
        is_unguarded = launch.code.is_read and not launch.code.has_guard and not launch.has("supervisor")
        if has_a_guard and is_unguarded:
            message = f"{launch.code.name} has no guard, so a stop loses the work that it has done."
            findings.append(Finding("warning", "no-guard", message, reader.source.line(launch.command.start)))
        else:
            trainings.append(launch)
    return trainings


def _check(plans: list[JobPlan], reader: ScriptReader, *, is_followed: bool) -> Iterator[Finding]:
    for plan in plans:
        yield from (*checks.guard(plan), *checks.log_files(plan), *checks.expedited_requeue(plan))
        yield from folders.check(plan)
    yield from folders.removed_folders(plans, reader.commands)
    if reader.has_own_handling:
        return  # Our usual advice could disarm the script's trap, or make the job come back twice.
    cures = remedies.for_script(plans, reader.commands)
    may_edit = is_followed and remedies.are_safe(plans, cures)
    for plan, cure in zip(plans, cures, strict=True):
        found = [*checks.requeueing(plan), *checks.grace_time(plan)]
        found += checks.launch_line(plan, cure if may_edit else replace(cure, changes=()))
        # With no launch line, we cannot tell which form of --signal would be right.
        if plan.line or is_followed or not plan.request:
            found += checks.warning_signal(plan, cure)
        yield from found if may_edit else (replace(finding, changes=()) for finding in found)


def _order(finding: Finding) -> tuple[int, bool, int]:
    """Edits are made in this order, so a missing `#!` must come before any new directive."""
    return _SEVERITIES.index(finding.severity), finding.code != "shebang", finding.line or 0


def _codes(findings: list[Finding]) -> set[str]:
    return {finding.code for finding in findings if finding.severity != "note"}


def _badness(plan: JobPlan) -> tuple[int, int, float]:
    """Of several launch lines, the report shows the outcomes of the worst."""
    predictions = outcomes.predict(plan).values()
    losses = sum(outcome.saves is False for outcome in predictions)
    doubts = sum(not outcome.saves for outcome in predictions)
    return losses, doubts + sum(not outcome.comes_back for outcome in predictions), plan.save_s


def _outcomes(plan: JobPlan, findings: list[Finding]) -> dict[str, Prediction]:
    codes = _codes(findings)
    if codes & {*_UNREAD, "bad-option", "container"}:
        return outcomes.alike(Prediction("Not known, since the doctor has not followed the whole script."))
    if "no-wait" in codes:
        return outcomes.alike(Prediction("The job has ended long before.", 0, False, False))
    if "no-guard" in codes:
        return outcomes.alike(Prediction("Not known, since the doctor has found no guard in a Python file."))
    if plan.config.mode != "managed":
        return outcomes.alike(
            Prediction(f"Not known, since the guard does not act in mode={plan.config.mode}.")
        )
    return outcomes.predict(plan)


def _ask_cluster(directives: Directives, partition: str | None, findings: list[Finding]) -> site.Site:
    wanted = partition or directives.value("partition")
    cluster = site.ask(wanted, directives.value("qos"))
    if not wanted or not cluster.partitions:
        return cluster
    for name in wanted.split(","):
        if name not in cluster.partitions:
            message = f"This cluster has no partition {name!r}. {suggest(name, cluster.partitions)}"
            if partition:
                raise PreemptError(message)
            findings.append(Finding("warning", "unknown-partition", message, directives.line("partition")))
    return cluster


def _read(text: ScriptText, files: Files, env: dict[str, str]) -> ScriptReader:
    return ScriptReader(text, PythonFiles(files), ShellScope(files.count, env, set(env))).read()


def _job_environment(directives: Directives, work_dir: Path) -> dict[str, str]:
    """sbatch passes our own environment on, except for what Slurm or the node sets anew."""
    anew = ("SLURM", "TMPDIR", "HOSTNAME", "CUDA_VISIBLE", "ROCR_VISIBLE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(anew)}
    env = exported(directives.value("export") or "ALL", env)
    return env | {"PWD": str(work_dir.absolute()), "SLURM_SUBMIT_DIR": os.getcwd()}


def _recommended_script(config: Config) -> ScriptText:
    options = f"--signal={config.signal}@{math.ceil(config.lead_s)} --requeue --open-mode=append"
    return ScriptText(f"#!/bin/bash\n#SBATCH {options}\n{_RECIPE}\n")


def _recommended_launch(work_dir: Path) -> Launch:
    """It stands in where there is no launch line, so that directives and cluster are still checked."""
    (launch,) = _read(ScriptText(_RECIPE), Files(work_dir, work_dir), {}).launches
    return replace(launch, code=TrainingCode(has_guard=True))


def _config(options: Mapping[str, object], line: int | None, findings: list[Finding]) -> Config:
    unread = {name for name, value in options.items() if "$" in str(value)}
    for name in sorted(unread & _DECISIVE_OPTIONS):
        message = f"The value of the option {name} cannot be read here."
        if name in ("mode", "signal"):
            message += f" Give it: preempt doctor --{name} ..."
        findings.append(Finding("warning", "option-unread", message, line))
    valid = {}
    for name in sorted(options.keys() - unread - {"dir"}):  # We look at the folder only as text.
        try:
            valid.update(given({name: options[name]}))
        except ConfigError as error:
            if name in {field.name for field in dataclasses.fields(Config)}:
                findings.append(
                    Finding("error", "bad-option", f"The guard refuses this option: {error}", line)
                )
            else:
                findings.append(Finding("warning", "bad-option", str(error), line))
    return Config(valid)


def _facts(plan: JobPlan, script: Path | None, plans: list[JobPlan], text: ScriptText) -> dict[str, str]:
    cluster = plan.site
    facts = {"cluster": cluster.name or "cannot be asked, so Slurm's defaults are assumed"}
    if cluster.partition:
        facts["cluster"] += f", partition {cluster.partition}"
    facts["tracker"] = f"proctrack/{cluster.tracker}"
    facts["script"] = str(script or "none given; assuming " + " and ".join(text.text.splitlines()[1:]))
    if plan.line:
        lines = [_launch_fact(one) for one in plans[:_LINES_SHOWN]]
        if len(plans) > _LINES_SHOWN:
            lines.append(f"and {len(plans) - _LINES_SHOWN} more")
        facts["launch"] = "; ".join(lines)
    facts["signal"] = f"the guard waits for SIG{plan.config.signal} (mode={plan.config.mode})"
    if plan.limit_s < 1e9:
        facts["limit"] = str(timedelta(seconds=plan.limit_s))
    facts["save"] = "not measured; --run-dir names a run that has saved"
    if plan.save:
        facts["save"] = f"{plan.save.seconds:.1f} s, the slowest of late in {plan.save.run_dir}"
    return facts


def _launch_fact(plan: JobPlan) -> str:
    launch = plan.launch
    fact = f"line {plan.line}: " + " > ".join(layer.program.text for layer in launch.layers)
    if not launch.code.has_guard and "--auto" in launch.run_options:
        fact += " (--auto saves only if it uses a Trainer of Lightning or Hugging Face)"
    return fact
