"""Say what would happen to a job on preemption, at the time limit and on scancel.

Reads the cluster's settings and the script, which it never runs, and gives the
lines to change. With no script it reports on the cluster alone; with no Slurm
it checks what it can. A line that it cannot follow gets a warning.

exit codes: 0 no loss was found, 1 work or logs would be lost, 2 bad input
"""

from __future__ import annotations

import argparse
from pathlib import Path

from preempt._tools.cli._output import add_json_option, console, print_json, text
from preempt._tools.doctor.examine import examine
from preempt._tools.doctor.report import WHEN, Finding, Report

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_FINDINGS_SHOWN = 100
_KEYS = ("severity", "code", "message", "line", "edits")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", type=Path, metavar="SCRIPT", help="the file given to sbatch")
    parser.add_argument("--signal", help="the warning signal, if your code or its configuration chooses it")
    parser.add_argument("--mode", help="the guard's mode, if your code or its configuration chooses it")
    parser.add_argument("-p", "--partition", help="the partition, if you give it on sbatch's command line")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="a run whose save times to check against")
    parser.add_argument("--strict", action="store_true", help="exit 1 on warnings too")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    report = examine(
        args.script, signal=args.signal, mode=args.mode, partition=args.partition, run_dir=args.run_dir
    )
    if args.json:
        findings = [{key: getattr(finding, key) for key in _KEYS} for finding in report.findings]
        verdict = {"ok": not report.count("error"), "followed": report.followed}
        print_json("doctor", {**verdict, **vars(report), "findings": findings})
    else:
        _show(report)
    return int(bool(report.count("error") or (args.strict and report.count("warning"))))


def _show(report: Report) -> None:
    out = console()
    for label, fact in report.facts.items():
        out.print(text(f"{label.capitalize() + ':':9}", "dim"), text(fact), sep="")
    out.print()
    for event, outcome in report.outcomes.items():
        out.print(text(f"{WHEN[event]}: ", "bold"), text(outcome.text), sep="")
    for finding in report.findings[:_FINDINGS_SHOWN]:
        out.print()
        _show_finding(finding, report.script)
    if len(report.findings) > _FINDINGS_SHOWN:
        out.print()
        out.print(
            text(f"Only {_FINDINGS_SHOWN} of {len(report.findings)} findings are shown. --json has all.")
        )
    errors, warnings = report.count("error"), report.count("warning")
    verdict, style = "Found nothing that would lose work or logs", "bold green"
    if errors:
        verdict, style = "Work or logs would be lost", _STYLES["error"]
    elif not report.followed:
        verdict, style = "Cannot tell whether work would be lost", _STYLES["warning"]
    out.print()
    out.print(text(f"{verdict} ({_counted(errors, 'error')}, {_counted(warnings, 'warning')}).", style))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _show_finding(finding: Finding, script: Path | None) -> None:
    out = console()
    place = f"{script}:{finding.line}: " if finding.line else ""
    out.print(text(f"{finding.severity}: ", _STYLES[finding.severity]), text(place + finding.message), sep="")
    for edit in finding.edits:
        # The lines are left to the terminal to wrap, so that they can be copied in one piece.
        if edit.old is None:
            out.print(text(f"  add as line {edit.line}:", "dim"))
        else:
            out.print(text(f"  line {edit.line}:", "dim"))
            out.print(text(f"  - {edit.old}", "red"), soft_wrap=True)
        out.print(text(f"  + {edit.new}", "green"), soft_wrap=True)
