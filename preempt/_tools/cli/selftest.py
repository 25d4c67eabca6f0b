"""Prove on your own cluster that jobs stop, come back and resume exactly.

  preempt selftest
  preempt selftest --partition gpu -- --account=lab --qos=short

Submits three small jobs of two ranks, on GPUs if the partition has them. One
is warned, one loses a rank, and one is cancelled. Whatever follows `--` goes
to sbatch, and replaces the selftest's own choice. It touches no other job, and
removes its jobs and files, also on Ctrl-C. With no Slurm it runs what it can
on this machine.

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
from rich.progress import TaskID

from preempt._base.log import size_text
from preempt._job.slurm.client import run_command
from preempt._tools.cli._figures import duration, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text
from preempt._tools.cli._waiting import at_least, exiting_on_signals, seconds
from preempt._tools.drill.stage import scratch_folder
from preempt._tools.selftest import plan, selftest
from preempt._tools.selftest.report import SelftestReport
from preempt.errors import ConfigError

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim", "unfinished": "bold yellow"}
_VERDICTS = {
    0: ("Nothing failed.", "bold green"),
    1: ("A check failed. For a bug report, attach the output of --json.", "bold red"),
    3: ("The jobs did not end in time. Raise --timeout, or try another partition.", "bold yellow"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt selftest [options] [-- SBATCH_OPTIONS]"
    add, usual = parser.add_argument, " (default: %(default)g)"
    add("-p", "--partition", help="the partition (default: the cluster's)")
    add("--scratch", type=Path, metavar="DIR", help="where to write; use your runs' disk (default: here)")
    add("--size", type=at_least(1), default=256, metavar="MIB", help="of the save that is timed" + usual)
    add("--timeout", type=seconds, default=1800, metavar="SECONDS", help="the longest wait for jobs" + usual)
    add("--local", action="store_true", help="run on this machine's devices, even if it has Slurm")
    add("--dry-run", action="store_true", help="only say what would be submitted")
    add("--keep", action="store_true", help="keep the scratch folder, with each job's output")
    add_json_option(parser)
    add("sbatch", nargs="*", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    notes = console(stderr=True)
    chosen = _announce(notes, args)
    if args.dry_run:
        return 0
    with (
        exiting_on_signals(),
        scratch_folder(args.scratch, keep=args.keep, prefix=".preempt-selftest-") as scratch,
        progress() as display,
    ):
        tasks: dict[str, TaskID] = {}
        said: dict[str, str] = {}

        def show(name: str, doing: str) -> None:
            if name not in tasks:
                tasks[name] = display.add_task("", total=None)
            display.update(tasks[name], description=f"{name}: {doing}")
            if display.disable and (brief := doing.partition("at step")[0].rstrip(", ")) not in (
                "",
                said.get(name),
            ):
                notes.print(text(f"{name}: {brief}"))  # In a log, a line for each change of state.
                said[name] = brief

        if chosen is None:
            report = selftest.locally(scratch, args.size, show)
        else:
            report = selftest.on_slurm(chosen, scratch, args.size, args.timeout, show)
    report = dataclasses.replace(report, scratch=scratch if args.keep else None)
    if args.json:
        print_json("selftest", {"ok": report.exit_code == 0, **vars(report)})
    else:
        _show(console(), report)
    return report.exit_code


def _announce(out: Console, args: argparse.Namespace) -> plan.Plan | None:
    reply = None if args.local else run_command(["scontrol", "ping"], timeout_s=30)
    if reply is None or not reply.ok:
        why = "--local was given" if reply is None else "there is no Slurm here"
        if reply is not None and not reply.missing:
            why = f"Slurm does not answer ({(reply.err or reply.out).strip().splitlines()[-1]})"
        if args.partition or args.sbatch:
            raise ConfigError(f"{shlex.join(args.sbatch) or '--partition'} is for sbatch, but {why}.")
        out.print(text(f"Nothing is submitted, since {why}."))
        out.print("A small training is warned and killed on this machine, and a save is timed.")
        return None
    chosen = plan.make(args.partition, args.sbatch, os.environ)
    out.print(text(f"Three jobs, each with: sbatch {shlex.join(chosen.options)}"), soft_wrap=True)
    for name, purpose in plan.PURPOSES.items():
        out.print(text(f"  {name:9}", "bold"), text(purpose.format(mib=args.size)), sep="")
    out.print("Each runs for about a minute, and Slurm holds a requeued job for about two.")
    return chosen


def _show(out: Console, report: SelftestReport) -> None:
    for name, output in report.output.items():
        out.print(text(f"\nThe last output of {name}:", "dim"))
        for line in output.splitlines():
            out.print(text(f"  {line}"), soft_wrap=True)
    rows = table("check", "result", "")
    for check in report.checks:
        rows.add_row(check.name, text(check.result, _STYLES[check.result]), text(check.detail))
    rate = report.save_bytes_per_s
    figures = {
        "save rate": rate and f"{size_text(int(rate))}/s",
        "signal to saved": report.signal_to_saved_s and duration(report.signal_to_saved_s),
        "requeue delay": report.requeue_delay_s and duration(report.requeue_delay_s),
    }
    for name, figure in figures.items():
        if figure:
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
