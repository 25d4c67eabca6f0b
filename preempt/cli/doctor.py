"""Say what would happen to a job on preemption, at the time limit and on scancel.

Reads the cluster's settings and the script, which it never runs, and gives the
lines to change. With no script it reports on the cluster alone; with no Slurm
it checks what it can.

exit codes: 0 nothing would be lost, 1 work or logs would be lost, 2 bad input
"""

from __future__ import annotations

import argparse
from pathlib import Path

from preempt._doctor.examine import examine
from preempt._doctor.report import Finding, Report
from preempt.cli._output import add_json_option, console, print_json, text

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_EVENTS = {"preemption": "On preemption", "time_limit": "At the time limit", "scancel": "On scancel"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", type=Path, metavar="SCRIPT", help="the file given to sbatch")
    parser.add_argument("--signal", help="the warning signal, if your code or its configuration chooses it")
    parser.add_argument("-p", "--partition", help="the partition, if you give it on sbatch's command line")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="a run whose save times to check against")
    parser.add_argument("--strict", action="store_true", help="exit 1 on warnings too")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    report = examine(args.script, signal=args.signal, partition=args.partition, run_dir=args.run_dir)
    if args.json:
        print_json("doctor", {"ok": not report.count("error"), **vars(report)})
    else:
        _show(report)
    return int(bool(report.count("error") or (args.strict and report.count("warning"))))


def _show(report: Report) -> None:
    out = console()
    for label, fact in report.facts.items():
        out.print(text(f"{label.capitalize() + ':':9}", "dim"), text(fact), sep="")
    out.print()
    for event, outcome in report.outcomes.items():
        out.print(text(f"{_EVENTS[event]}: ", "bold"), text(outcome.text), sep="")
    for finding in report.findings:
        out.print()
        _show_finding(finding, report.script)
    errors, warnings = report.count("error"), report.count("warning")
    verdict = "Work or logs would be lost" if errors else "Found nothing that would lose work or logs"
    counts = f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}"
    out.print()
    out.print(text(f"{verdict} ({counts}).", _STYLES["error"] if errors else "bold green"))


def _show_finding(finding: Finding, script: Path | None) -> None:
    out = console()
    place = f"{script}:{finding.line}: " if finding.line else ""
    out.print(text(f"{finding.severity}: ", _STYLES[finding.severity]), text(place + finding.message), sep="")
    for edit in finding.edits:
        out.print(text(f"  line {edit.line}:" if edit.old else f"  add as line {edit.line}:", "dim"))
        for sign, lines, style in (("-", edit.old, "red"), ("+", edit.new, "green")):
            for line in (lines or "").splitlines():
                # Left to the terminal to wrap, so that it can be copied in one piece.
                out.print(text(f"  {sign} {line}", style), soft_wrap=True)
