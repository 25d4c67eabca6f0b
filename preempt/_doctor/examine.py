"""Gathers the script, the cluster and the run's record into a report."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path

from preempt._doctor import checks, code, launch, saves, shell, shell_checks, site, source, syntax
from preempt._doctor.directives import Directives, exports
from preempt._doctor.forecast import EVENTS, Forecast
from preempt._doctor.launch import Launch, Layer
from preempt._doctor.plan import JobPlan
from preempt._doctor.report import Finding, Prediction, Report, TextChange
from preempt._doctor.source import Files, ScriptText
from preempt.config import Config, given, suggest
from preempt.errors import ConfigError, PreemptError

_SEVERITIES = ("error", "warning", "note")
_REACH = {
    "task": "each task alone",
    "group": "each task's process group",
    "tree": "all of a task's processes",
}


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

    wanted = partition or directives.value("partition")
    cluster = site.ask(wanted, directives.value("qos"))
    for name in wanted.split(",") if wanted and cluster.partitions else ():
        if name not in cluster.partitions:
            message = f"This cluster has no partition {name!r}. {suggest(name, cluster.partitions)}"
            if partition:
                raise PreemptError(message)
            findings.append(Finding("warning", "unknown-partition", message, directives.line("partition")))

    work_dir = Path(directives.value("chdir") or ".")
    files = Files([work_dir, *([script.parent] if script else [])])
    reader = _ScriptReader(script.name if script else "", files, cluster, stated)
    reading = reader.read(text)
    findings += [*directives.findings, *directives.ignored(reading.program.comments), *reading.findings]

    judged = []
    for number, plan in enumerate(reading.plans):
        if script and not run_dir:
            measured = saves.of_job(directives.value("job-name") or script.name, plan.folder, work_dir)
        forecast = Forecast(plan := dataclasses.replace(plan, save=measured))
        foresee = functools.partial(reader.foresee, plan, number)
        if reading.has_launch:
            found = [*shell_checks.check(forecast, foresee, reading.program.commands)]
            found += checks.check(forecast, foresee)
        else:
            found = checks.check_directives(plan)
        outcomes = forecast.outcomes()
        if any(finding.code == "no-wait" for finding in found):
            found = [finding for finding in found if finding.code != "signal-unverified"]
            outcomes = dict.fromkeys(EVENTS, Prediction("the job has ended long before.", 0, False, False))
        findings += found
        judged.append((_badness(found, outcomes), plan, outcomes))
    _, worst, outcomes = max(judged, key=lambda each: each[0])

    facts = _facts(worst, script, [plan.launch for plan in reading.plans] if reading.has_launch else [])
    if not script:
        findings = [dataclasses.replace(finding, line=None, changes=()) for finding in findings]
    changes = {change for finding in findings for change in finding.changes}
    findings = [
        dataclasses.replace(finding, edits=text.edits(finding.changes, changes))
        for finding in dict.fromkeys(findings)
    ]
    findings.sort(key=lambda one: (_SEVERITIES.index(one.severity), one.line or 0))
    return Report(script, facts, outcomes, findings)


def _badness(found: list[Finding], outcomes: dict[str, Prediction]) -> tuple[int, int]:
    """Of several launch lines, the report shows the outcomes of the worst."""
    unsafe = sum(not outcome.saves for outcome in outcomes.values())
    return sum(finding.severity == "error" for finding in found), unsafe


@dataclasses.dataclass(frozen=True)
class _Reading:
    program: shell.Program
    plans: list[JobPlan]
    has_launch: bool
    findings: list[Finding]


@dataclasses.dataclass(frozen=True)
class _ScriptReader:
    name: str
    files: Files
    cluster: site.Site
    stated: dict[str, object]
    """The options on the doctor's own command line."""

    def read(self, text: ScriptText) -> _Reading:
        directives = Directives(text, os.environ)
        program = shell.parse(text.text, exports(directives.value("export") or ""))
        tree, findings = syntax.tree(program), []
        launches = [one for one in launch.find(program, self.files) if tree.path_to(one.command)]
        if not launches:
            message = "No line starts srun, Python or a launcher, so the way of the signal cannot be checked."
            findings.append(Finding("warning", "no-launch", message))
        plans = []
        for one in launches or [_assumed_launch()]:
            python = code.read(one, self.files)
            options = one.options() | python.options | self.stated
            unread = {name for name, value in options.items() if "$" in str(value)} | python.computed
            findings += _unread_options(unread - self.stated.keys(), text.line(one.start))
            config = _config(options, findings, text.line(one.start))
            folder = str(options.get("dir") or config.dir or "")
            script = self.name, text, self.files, directives, tree
            plans.append(
                JobPlan(*script, one, len(launches) == 1, python, config, self.cluster, None, folder)
            )
        return _Reading(program, plans, bool(launches), findings)

    def foresee(self, plan: JobPlan, number: int, changes: tuple[TextChange, ...]) -> Forecast:
        """The forecast for a script's launch line of this `number`, once `changes` are made."""
        plans = self.read(ScriptText(plan.source.changed(changes))).plans
        # A line with `preempt run` looks more like training than the others, and may now be the only one.
        return Forecast(dataclasses.replace(plans[min(number, len(plans) - 1)], save=plan.save))


def _unread_options(names: set[str], line: int) -> Iterator[Finding]:
    for name in sorted(names & {"mode", "signal"}):
        message = f"The value of the option {name} cannot be read here. Give it: preempt doctor --{name} ..."
        yield Finding("warning", "option-unread", message, line)


def _recommended_script(config: Config) -> ScriptText:
    options = f"--signal={config.signal}@{math.ceil(config.lead_s)} --requeue --open-mode=append"
    return ScriptText(f"#!/bin/bash\n#SBATCH {options}\nsrun preempt run -- python train.py\n")


def _assumed_launch() -> Launch:
    """For a script with no launch line: one that passes every signal on, so only directives are judged."""
    return Launch(shell.parse("srun").commands[0], (Layer("srun", "srun"), Layer("run", "preempt run")))


def _config(options: Mapping[str, object], findings: list[Finding], line: int) -> Config:
    valid = {}
    for name, value in options.items():
        try:
            # The folder may hold variables, and is looked at as text.
            valid.update(given({name: value} if name != "dir" and "$" not in str(value) else {}))
        except ConfigError as error:
            known = name in {field.name for field in dataclasses.fields(Config)}
            message = f"The guard refuses this option: {error}" if known else str(error)
            findings.append(Finding("error" if known else "warning", "bad-option", message, line))
    return Config(valid)


def _facts(plan: JobPlan, script: Path | None, launches: list[Launch]) -> dict[str, str]:
    cluster = plan.site
    facts = {"cluster": "cannot be asked, so Slurm's defaults are assumed"}
    if cluster.name:
        facts["cluster"] = cluster.name + (f", partition {cluster.partition}" if cluster.partition else "")
    facts["tracker"] = f"Slurm signals {_REACH[cluster.reach]} (proctrack/{cluster.tracker})"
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
