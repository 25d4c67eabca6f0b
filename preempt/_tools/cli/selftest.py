"""Test on your own cluster that jobs stop, come back and resume exactly.

  preempt selftest
  preempt selftest --partition gpu -- --account=lab --qos=short

The selftest submits three small jobs of two ranks each, on GPUs if the
partition has them. The first gets the warning signal, the second loses a rank,
and the third is cancelled. The options after `--` go to sbatch, and replace
the selftest's own choices.

The selftest touches no other job. It removes its jobs and files at the end,
also after Ctrl-C. With no Slurm, it runs what it can on this machine.

exit codes: 0 nothing failed, 1 a check failed, 2 bad input,
            3 the jobs did not end in time
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import shlex
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TaskID

from preempt._base.log import size_text
from preempt._job.slurm.client import run_command
from preempt._tools.cli._arguments import int_at_least, positive_seconds
from preempt._tools.cli._formatting import duration, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_indented, print_json, progress, text
from preempt._tools.cli._signals import exiting_on_signals
from preempt._tools.drill.runner import scratch_folder
from preempt._tools.selftest import plan, sbatch_options, selftest
from preempt._tools.selftest.report import SelftestReport
from preempt._tools.selftest.sbatch_options import SbatchChoice
from preempt.errors import ConfigError

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim", "unfinished": "bold yellow"}
_VERDICTS = {
    0: ("Nothing failed.", "bold green"),
    1: ("A check failed. For a bug report, attach the output of --json.", "bold red"),
    3: ("The jobs did not end in time. Raise --timeout, or try another partition.", "bold yellow"),
}
"""The report's last line and its style, for each exit code."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt selftest [options] [-- SBATCH_OPTIONS]"
    parser.add_argument("-p", "--partition", help="the partition (default: the cluster's default partition)")
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="where to write; choose the file system that your runs use (default: here)",
    )
    parser.add_argument(
        "--size",
        type=int_at_least(1),
        default=256,
        metavar="MIB",
        help="the size of the checkpoint whose save is timed (default: %(default)g)",
    )
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        default=1800,
        metavar="SECONDS",
        help="the longest wait for the jobs (default: %(default)g)",
    )
    parser.add_argument("--local", action="store_true", help="run on this machine, even if it has Slurm")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be submitted")
    parser.add_argument("--keep", action="store_true", help="keep the scratch folder, with each job's output")
    add_json_option(parser)
    parser.add_argument("sbatch", nargs="*", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    notes = console(stderr=True)  # Standard output has only the report, which may be JSON.
    choice = _choose_and_announce(notes, args)
    if args.dry_run:
        return 0
    with (
        exiting_on_signals(),
        scratch_folder(args.scratch, keep=args.keep, prefix=".preempt-selftest-") as scratch,
        progress() as display,
    ):
        show_status = _JobStatusDisplay(display, notes).update
        if choice is None:
            report = selftest.run_locally(scratch, args.size, show_status)
        else:
            report = selftest.run_on_slurm(choice, scratch, args.size, args.timeout, show_status)
    if args.keep:
        report = dataclasses.replace(report, scratch=scratch)
    if args.json:
        print_json("selftest", {"ok": report.exit_code == 0, **vars(report)})
    else:
        _show_report(console(), report)
    return report.exit_code


class _JobStatusDisplay:
    """Shows what each job is doing: as a live line on a terminal, or else as a line for each change."""

    def __init__(self, display: Progress, log: Console) -> None:
        self._display = display
        self._log = log
        self._tasks: dict[str, TaskID] = {}
        self._last_logged: dict[str, str] = {}

    def update(self, name: str, status: str) -> None:
        """Show that the job `name` now has this status. The selftest calls this twice a second."""
        if name not in self._tasks:
            self._tasks[name] = self._display.add_task("", total=None)
        self._display.update(self._tasks[name], description=f"{name}: {status}")
        if not self._display.disable:
            return
        # A line for each step would fill the log, so the step is left out.
        state = status.partition("at step")[0].rstrip(", ")
        if state and state != self._last_logged.get(name):
            self._log.print(text(f"{name}: {state}"))
            self._last_logged[name] = state


def _choose_and_announce(out: Console, args: argparse.Namespace) -> SbatchChoice | None:
    """Print what the selftest will do. Return the options for sbatch, or None if it runs on this machine."""
    reason = _reason_to_run_locally(args)
    if reason is not None:
        if args.partition or args.sbatch:
            raise ConfigError(f"{shlex.join(args.sbatch) or '--partition'} is for sbatch, but {reason}.")
        out.print(text(f"Nothing is submitted, since {reason}."))
        out.print("A small training is warned and killed on this machine, and a save is timed.")
        return None
    choice = sbatch_options.choose(args.partition, args.sbatch, os.environ)
    out.print(text(f"Three jobs, each with: sbatch {shlex.join(choice.options)}"), soft_wrap=True)
    for name, purpose in plan.PURPOSES.items():
        out.print(text(f"  {name:9}", "bold"), text(purpose.format(mib=args.size)), sep="")
    out.print("Each runs for about a minute, and Slurm holds a requeued job for about two.")
    return choice


def _reason_to_run_locally(args: argparse.Namespace) -> str | None:
    """Return why no job is submitted, or None if Slurm is to be used."""
    if args.local:
        return "--local was given"
    reply = run_command(["scontrol", "ping"], timeout_s=30)
    if reply.ok:
        return None
    if reply.missing:
        return "there is no Slurm here"
    last_line = (reply.err or reply.out).strip().splitlines()[-1]
    return f"Slurm does not answer ({last_line})"


def _show_report(out: Console, report: SelftestReport) -> None:
    """Print the output of the jobs that did not pass, then the checks, the facts and the verdict."""
    for name, output in report.output.items():
        out.print(text(f"\nThe last output of {name}:", "dim"))
        print_indented(out, output)

    rows = table("check", "result", "")
    for check in report.checks:
        rows.add_row(check.name, text(check.result, _STYLES[check.result]), text(check.detail))
    for name, figure in _measurements(report).items():
        rows.add_row(name, text("measured", "cyan"), figure)
    out.print()
    show_table(out, rows)
    out.print()

    facts = {
        "Versions": ", ".join(f"{name} {value}" for name, value in report.versions.items()),
        "Settings": "; ".join(f"{name}: {value}" for name, value in report.settings.items()),
        "Kept": report.scratch,
    }
    for label, fact in facts.items():
        if fact:
            out.print(text(f"{label + ':':10}", "dim"), text(fact), sep="")
    out.print()
    out.print(text(*_VERDICTS[report.exit_code]))


def _measurements(report: SelftestReport) -> dict[str, str]:
    """Return the figures that the selftest could measure, by their names in the report."""
    figures = {}
    if report.save_bytes_per_s:
        figures["save rate"] = f"{size_text(int(report.save_bytes_per_s))}/s"
    if report.signal_to_saved_s:
        figures["signal to saved"] = duration(report.signal_to_saved_s)
    if report.requeue_delay_s:
        figures["requeue delay"] = duration(report.requeue_delay_s)
    return figures
