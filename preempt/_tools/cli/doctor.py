"""Say what would happen to a job on preemption, at the time limit and on scancel.

The doctor reads the cluster's settings and your sbatch script, and prints the
lines that you should change. It never runs the script, and it warns of each
line that it cannot follow. With no script, it reports on the cluster alone.
With no Slurm, it assumes Slurm's defaults.

exit codes: 0 no loss was found, 1 work or logs would be lost, 2 bad input
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from preempt._tools.cli._formatting import counted
from preempt._tools.cli._output import add_json_option, console, print_json, text
from preempt._tools.doctor.examine import examine
from preempt._tools.doctor.report import EVENT_LABELS, DoctorReport, Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MAX_FINDINGS_SHOWN = 100
_FIELDS_IN_JSON = ("severity", "code", "message", "line", "edits")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", type=Path, metavar="SCRIPT", help="the file you give to sbatch")
    parser.add_argument("--signal", help="the warning signal, if your code or its configuration chooses it")
    parser.add_argument("--mode", help="the guard's mode, if your code or its configuration chooses it")
    parser.add_argument("-p", "--partition", help="the partition, if you give it on sbatch's command line")
    parser.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="an earlier run, which tells how long your saves take"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    report = examine(
        args.script, signal=args.signal, mode=args.mode, partition=args.partition, run_dir=args.run_dir
    )
    if args.json:
        print_json("doctor", _as_json(report))
    else:
        _show_report(console(), report)
    if report.count("error"):
        return 1
    if args.strict and report.count("warning"):
        return 1
    return 0


def _as_json(report: DoctorReport) -> dict[str, Any]:
    """Return the keys for `--json`. A finding shows only its edits, and not the changes behind them."""
    findings = []
    for finding in report.findings:
        findings.append({field: getattr(finding, field) for field in _FIELDS_IN_JSON})
    return {
        "ok": not report.count("error"),
        "followed": report.followed,
        **vars(report),
        "findings": findings,
    }


def _show_report(out: Console, report: DoctorReport) -> None:
    """Print the facts, the three outcomes, the findings and the verdict, in that order."""
    for label, fact in report.facts.items():
        out.print(text(f"{label.capitalize() + ':':9}", "dim"), text(fact), sep="")
    out.print()
    for event, outcome in report.outcomes.items():
        out.print(text(f"{EVENT_LABELS[event]}: ", "bold"), text(outcome.text), sep="")
    for finding in report.findings[:_MAX_FINDINGS_SHOWN]:
        out.print()
        _show_finding(out, finding, report.script)
    total = len(report.findings)
    if total > _MAX_FINDINGS_SHOWN:
        out.print()
        out.print(text(f"Only {_MAX_FINDINGS_SHOWN} of {total} findings are shown. Use --json to see all."))
    out.print()
    out.print(_verdict(report))


def _verdict(report: DoctorReport) -> Text:
    """Return the report's last line. It calls a script safe only if the doctor has followed all of it."""
    counts = f"({counted(report.count('error'), 'error')}, {counted(report.count('warning'), 'warning')})"
    if report.count("error"):
        return text(f"Work or logs would be lost {counts}.", _STYLES["error"])
    if not report.followed:
        return text(f"Cannot tell whether work would be lost {counts}.", _STYLES["warning"])
    return text(f"Found nothing that would lose work or logs {counts}.", "bold green")


def _show_finding(out: Console, finding: Finding, script: Path | None) -> None:
    """Print a finding, and below it each of its edits as a small diff."""
    message = finding.message
    if finding.line:
        message = f"{script}:{finding.line}: {message}"
    out.print(text(f"{finding.severity}: ", _STYLES[finding.severity]), text(message), sep="")
    for edit in finding.edits:
        # `soft_wrap` leaves long lines to the terminal, so that the user can copy each in one piece.
        if edit.old is None:
            out.print(text(f"  add as line {edit.line}:", "dim"))
        else:
            out.print(text(f"  line {edit.line}:", "dim"))
            out.print(text(f"  - {edit.old}", "red"), soft_wrap=True)
        out.print(text(f"  + {edit.new}", "green"), soft_wrap=True)
