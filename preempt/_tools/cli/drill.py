"""Rehearse preemption on your own script, unchanged, with no Slurm.

  preempt drill -- python train.py --lr 0.01
  preempt drill --steps 100 -- torchrun --nproc-per-node 2 train.py

Runs COMMAND undisturbed, then again with the warning signal, SIGTERM and
SIGKILL at random steps and ranks, and compares the state and the samples of
every step. Checkpoints go to a scratch folder, never to your run's. Whatever
else COMMAND writes is thrown away, and your files stay as they are.

Without --steps, a run takes at least 40 steps. It goes on until weights have
changed and an epoch has ended, for up to 2000 steps or 120 seconds.

exit codes: 0 exact, 1 resumes badly, 2 bad input, 3 not repeatable at all,
            4 could not be drilled
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from preempt._tools.cli._figures import counted, duration, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text
from preempt._tools.cli._waiting import at_least, exiting_on_signals, seconds
from preempt._tools.drill.drill import MIN_STEPS, Options, drill
from preempt._tools.drill.report import EXIT_CODES, DrillReport
from preempt._tools.drill.trace import Event

_HEADLINES = {
    "exact": ("Exact", "bold green"),
    "resumes_badly": ("Resumes badly", "bold red"),
    "not_repeatable": ("Not repeatable", "bold red"),
    "not_drilled": ("Could not be drilled", "bold yellow"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt drill [options] -- COMMAND ..."
    add, usual = parser.add_argument, " (default: %(default)g)"
    add(
        "--steps",
        type=at_least(MIN_STEPS),
        metavar="N",
        help="end each run after N steps (default: see above)",
    )
    add("--stops", type=at_least(1), default=Options.stops, metavar="N", help="stops to make" + usual)
    add("--seed", type=int, default=Options.seed, metavar="N", help="picks their steps and ranks" + usual)
    add(
        "--timeout",
        type=seconds,
        default=Options.timeout_s,
        metavar="SECONDS",
        help="the longest wait for a guard, a step or an exit" + usual,
    )
    add("--ignore", action="append", default=[], metavar="KEY", help="a key to leave out; * matches any text")
    add("--scratch", type=Path, metavar="DIR", help="where to make the scratch folder (default: here)")
    add("--keep", action="store_true", help="keep the scratch folder, with each run's output")
    add("--unprotected", action="store_true", help="let COMMAND change and delete your real files")
    add_json_option(parser)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    options = Options(
        args.steps,
        args.stops,
        args.seed,
        args.timeout,
        args.ignore,
        args.scratch,
        args.keep,
        protects_files=not args.unprotected,
    )
    with exiting_on_signals(), progress() as display:
        task = display.add_task("starting", total=args.steps)

        def watch(run: str, event: Event) -> None:
            if event["event"] == "launch" and event["restart"]:
                display.update(task, description=f"{run} run: starting again")
            elif event["event"] == "launch":
                display.update(task, description=f"{run} run: starting", completed=0)
            elif event["event"] == "step" and event["rank"] == 0:
                # rich stops the elapsed time once a bar is full, and later runs reuse this bar.
                done = min(event["step"], (args.steps or math.inf) - 0.01)
                display.update(task, description=f"{run} run: step {event['step']}", completed=done)

        report = drill(command, options, watch)
    if args.json:
        print_json("drill", {"ok": report.verdict == "exact", **vars(report)})
    else:
        show(console(), report)
    return EXIT_CODES[report.verdict]


def show(out: Console, report: DrillReport) -> None:
    if report.stops:
        scope = f"{counted(report.steps, 'step')} on {counted(report.ranks, 'rank')}, seed {report.seed}"
        out.print(text(f"Drilled {scope}. Compared: {', '.join(report.compared)}."))
        out.print()
        show_table(out, _stops(report))
        out.print()
    if report.lead_s is not None and report.configured_lead_s is not None:
        short = report.configured_lead_s < report.lead_s
        out.print(
            text(f"Signal to saved took up to {duration(report.signal_to_saved_s)}, "),
            text(f"and a step up to {duration(report.longest_step_s)}.\n"),
            text(f"That calls for lead_s={report.lead_s} or more; yours is {report.configured_lead_s:g}"),
            text(", which is too short." if short else ".", "bold yellow" if short else ""),
            sep="",
        )
        out.print()
    show_verdict(out, report)


def show_verdict(out: Console, report: DrillReport) -> None:
    if report.output:
        out.print(text("The command's last output:", "dim"))
        for line in report.output.splitlines():
            out.print(text(f"  {line}"), soft_wrap=True)
        out.print()
    headline, style = _HEADLINES[report.verdict]
    out.print(text(f"{headline}: ", style), text(report.message), sep="")
    facts = []
    if (found := report.difference) is not None:
        readable = "#" not in f"{found.expected}{found.found}"  # A digest would tell the user nothing.
        values = f" is {found.found or 'missing'}, not {found.expected or 'missing'}" if readable else ""
        owners = dict.fromkeys(key.partition("[")[0] for key in found.keys[1:])
        facts.append(("First key", found.key + values))
        if owners:
            facts.append(("Also", f"{counted(len(found.keys) - 1, 'key')} of {', '.join(list(owners)[:6])}"))
    if report.cause is not None:
        facts += [("Likely cause", report.cause.text), ("Fix", report.cause.fix)]
    if report.verdict in ("exact", "not_drilled"):
        facts += [("Not reached", gap.text) for gap in report.not_reached]
    facts += [("Note", note) for note in report.notes]
    if report.scratch is not None:
        facts.append(("Kept", str(report.scratch)))
    if facts:
        grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for label, fact in facts:
            grid.add_row(label, text(fact))
        out.print()
        show_table(out, Padding(grid, (0, 0, 0, 2), expand=False))


def _stops(report: DrillReport) -> Table:
    several = len({stop.training for stop in report.stops}) > 1
    rows = table(
        "stop",
        *["training"] * several,
        ">step",
        ">rank",
        ">saved",
        ">signal to saved",
        ">exit",
        ">resumed at",
    )
    for stop in report.stops:
        rows.add_row(
            f"warning ({stop.signal})" if stop.kind == "warning" else stop.signal,
            *[text(stop.training)] * several,
            *("-" if number is None else str(number) for number in (stop.step, stop.rank, stop.saved_step)),
            duration(stop.signal_to_saved_s),
            *("-" if number is None else str(number) for number in (stop.exit_code, stop.resumed_at)),
        )
    return rows
