"""Gathers the script, the cluster and the run's record into a report."""

from __future__ import annotations

import dataclasses
import math
import os
from datetime import timedelta
from pathlib import Path

from preempt._doctor import checks, launch, saves, shell, site, source
from preempt._doctor.directives import Directives, exports
from preempt._doctor.launch import Launch, Layer
from preempt._doctor.plan import JobPlan
from preempt._doctor.report import Finding, Report
from preempt._doctor.source import ScriptText
from preempt.config import Config, given, suggest
from preempt.errors import ConfigError, PreemptError

_SEVERITIES = ("error", "warning", "note")


def examine(
    script: Path | None,
    *,
    signal: str | None = None,
    partition: str | None = None,
    run_dir: Path | None = None,
) -> Report:
    """Report on a script, or without one on the lines that we would recommend."""
    base = Config(signal=signal)
    measured = saves.in_folder(run_dir) if run_dir else None
    text, findings = source.load(script) if script else (_recommended_script(base), [])
    directives = Directives(text, os.environ)
    program = shell.parse(text.text, exports(directives.value("export") or ""))
    findings += [*directives.findings, *directives.ignored(program.comments)]

    wanted = partition or directives.value("partition")
    cluster = site.ask(wanted, directives.value("qos"))
    for name in wanted.split(",") if wanted and cluster.partitions else ():
        if name not in cluster.partitions:
            message = f"This cluster has no partition {name!r}. {suggest(name, cluster.partitions)}"
            if partition:
                raise PreemptError(message)
            findings.append(Finding("warning", "unknown-partition", message, directives.line("partition")))

    work_dir = Path(directives.value("chdir") or ".")
    launches = launch.find(program, [work_dir, *([script.parent] if script else [])])
    if not launches:
        message = "No line starts srun, Python or a launcher, so the way of the signal is not checked."
        findings.append(Finding("warning", "no-launch", message))

    plans = []
    for one in launches or [_assumed_launch()]:
        options = one.options()
        config = _config(options, signal, findings, text.line(one.start))
        if script and not run_dir:
            folder = options.get("dir") or str(config.dir or "")
            measured = saves.of_job(directives.value("job-name") or script.name, folder, work_dir)
        plan = JobPlan(text, directives, one, config, cluster, measured)
        found = [*checks.check(plan), *(checks.check_shell(plan, program.commands) if launches else ())]
        findings += found
        plans.append((sum(finding.severity == "error" for finding in found), plan))
    worst = max(plans, key=lambda pair: pair[0])[1]

    facts = _facts(worst, script, [plan.launch for _, plan in plans] if launches else [])
    if not script:
        findings = [dataclasses.replace(finding, line=None, edits=()) for finding in findings]
    findings = sorted(
        dict.fromkeys(findings), key=lambda one: (_SEVERITIES.index(one.severity), one.line or 0)
    )
    return Report(script, facts, worst.outcomes(), findings)


def _recommended_script(config: Config) -> ScriptText:
    options = f"--signal={config.signal}@{math.ceil(config.lead_s)} --requeue --open-mode=append"
    return ScriptText(f"#!/bin/bash\n#SBATCH {options}\nsrun preempt run -- python train.py\n")


def _assumed_launch() -> Launch:
    """For a script with no launch line: one that passes every signal on, so only directives are judged."""
    return Launch(shell.parse("srun").commands[0], (Layer("run", "preempt run"), Layer("srun", "srun")))


def _config(options: dict[str, str], signal: str | None, findings: list[Finding], line: int) -> Config:
    valid = {}
    for name, value in options.items():
        try:
            # The folder may hold variables, and is looked at as text.
            valid.update(given({name: value} if name != "dir" else {}))
        except ConfigError as error:
            known = name in {field.name for field in dataclasses.fields(Config)}
            message = f"The guard refuses this option: {error}" if known else str(error)
            findings.append(Finding("error" if known else "warning", "bad-option", message, line))
    return Config(valid, signal=signal)


def _facts(plan: JobPlan, script: Path | None, launches: list[Launch]) -> dict[str, str]:
    cluster = plan.site
    facts = {"cluster": "cannot be asked, so Slurm's defaults are assumed"}
    if cluster.name:
        facts["cluster"] = cluster.name + (f", partition {cluster.partition}" if cluster.partition else "")
    if script:
        facts["script"] = str(script)
    else:
        facts["script"] = "none given; assuming " + " and ".join(plan.source.text.splitlines()[1:])
    if script and launches:
        chains = {plan.source.line(one.start): [layer.name for layer in one.layers] for one in launches}
        facts["launch"] = "; ".join(f"line {line}: {' > '.join(names)}" for line, names in chains.items())
    facts["signal"] = f"the guard waits for SIG{plan.config.signal} (mode={plan.config.mode})"
    if plan.limit_s and plan.limit_s < 1e9:
        facts["limit"] = str(timedelta(seconds=plan.limit_s))
    facts["save"] = "not measured; --run-dir names a run that has saved"
    if plan.save:
        facts["save"] = f"{plan.save.seconds:.1f} s, the slowest of late in {plan.save.run_dir}"
    return facts
