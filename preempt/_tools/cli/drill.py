"""Test that your own script resumes exactly. This needs no edit and no Slurm.

  preempt drill -- python train.py --lr 0.01
  preempt drill --steps 100 -- torchrun --nproc-per-node 2 train.py

The drill first runs COMMAND undisturbed. It then runs it again, and sends the
warning signal, SIGTERM and SIGKILL at random steps and ranks. It compares the
state and the samples of the two runs at every step.

Checkpoints go to a scratch folder, never to your run's folder. Whatever else
COMMAND writes is thrown away, so your files stay as they are.

Without --steps, a run takes at least 40 steps. It goes on until weights have
changed and an epoch has ended, for up to 2000 steps or 120 seconds.

exit codes: 0 exact, 1 resumes badly, 2 bad input, 3 not repeatable at all,
            4 could not be drilled
"""

from __future__ import annotations

import argparse
from pathlib import Path

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table

from preempt._tools.cli._arguments import int_at_least, positive_seconds, without_leading_dashes
from preempt._tools.cli._formatting import counted, duration, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_indented, print_json, progress, text
from preempt._tools.cli._signals import exiting_on_signals
from preempt._tools.drill.drill import MIN_STEPS, DrillOptions, drill
from preempt._tools.drill.report import EXIT_CODES, Difference, DrillReport, DrillStop
from preempt._tools.drill.trace import Event

_HEADLINES = {
    "exact": ("Exact", "bold green"),
    "resumes_badly": ("Resumes badly", "bold red"),
    "not_repeatable": ("Not repeatable", "bold red"),
    "not_drilled": ("Could not be drilled", "bold yellow"),
}
"""The first words of the verdict's line, and their style."""
_MAX_OBJECTS_NAMED = 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt drill [options] -- COMMAND ..."
    parser.add_argument(
        "--steps",
        type=int_at_least(MIN_STEPS),
        metavar="N",
        help="end each run after N steps (default: see above)",
    )
    parser.add_argument(
        "--stops",
        type=int_at_least(1),
        default=DrillOptions.stops,
        metavar="N",
        help="how many times to stop the command (default: %(default)g)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=DrillOptions.seed,
        metavar="N",
        help="the seed that picks the steps and ranks of the stops (default: %(default)g)",
    )
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        default=DrillOptions.timeout_s,
        metavar="SECONDS",
        help="the longest wait for a guard, a step or an exit (default: %(default)g)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="a key or a variable that is not compared; * matches any text",
    )
    parser.add_argument(
        "--scratch", type=Path, metavar="DIR", help="where to make the scratch folder (default: here)"
    )
    parser.add_argument("--keep", action="store_true", help="keep the scratch folder, with each run's output")
    parser.add_argument(
        "--unprotected", action="store_true", help="let COMMAND change and delete your real files"
    )
    add_json_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    options = DrillOptions(
        steps=args.steps,
        stops=args.stops,
        seed=args.seed,
        timeout_s=args.timeout,
        ignore=args.ignore,
        scratch=args.scratch,
        keep=args.keep,
        protects_files=not args.unprotected,
    )
    report = _drill_with_progress_bar(without_leading_dashes(args.command), options)
    if args.json:
        print_json("drill", {"ok": report.verdict == "exact", **vars(report)})
    else:
        out = console()
        _show_stops(out, report)
        _show_recommended_lead(out, report)
        show_verdict(out, report)
    return EXIT_CODES[report.verdict]


def _drill_with_progress_bar(command: list[str], options: DrillOptions) -> DrillReport:
    """Run the drill, and meanwhile show which of its runs is at which step."""
    with exiting_on_signals(), progress() as display:
        task = display.add_task("starting", total=options.steps)

        def on_event(run_name: str, event: Event) -> None:
            if event["event"] == "launch" and event["restart"]:
                display.update(task, description=f"{run_name} run: starting again")
            elif event["event"] == "launch":
                display.update(task, description=f"{run_name} run: starting", completed=0)
            elif event["event"] == "step" and event["rank"] == 0:
                completed = event["step"]
                if options.steps:
                    # rich stops the elapsed time once a bar is full, and later runs reuse this bar.
                    completed = min(completed, options.steps - 0.01)
                display.update(task, description=f"{run_name} run: step {event['step']}", completed=completed)

        return drill(command, options, on_event)


def _show_stops(out: Console, report: DrillReport) -> None:
    """Print what was compared, and a table with one row for each stop."""
    if not report.stops:
        return
    extent = f"{counted(report.steps, 'step')} on {counted(report.ranks, 'rank')}, seed {report.seed}"
    out.print(text(f"Drilled {extent}. Compared: {', '.join(report.compared)}."))
    out.print()

    has_several_trainings = len({stop.training for stop in report.stops}) > 1
    headers = ["stop", ">step", ">rank", ">saved", ">signal to saved", ">exit", ">resumed at"]
    if has_several_trainings:
        headers.insert(1, "training")
    rows = table(*headers)
    for stop in report.stops:
        cells = _cells_of(stop)
        if has_several_trainings:
            cells.insert(1, text(stop.training))
        rows.add_row(*cells)
    show_table(out, rows)
    out.print()


def _cells_of(stop: DrillStop) -> list[RenderableType]:
    """Return one stop's row of the table, without the column for the training."""
    return [
        f"warning ({stop.signal})" if stop.kind == "warning" else stop.signal,
        str(stop.step),
        str(stop.rank),
        _number_or_dash(stop.saved_step),
        duration(stop.signal_to_saved_s),
        _number_or_dash(stop.exit_code),
        _number_or_dash(stop.resumed_at),
    ]


def _number_or_dash(number: int | None) -> str:
    return "-" if number is None else str(number)


def _show_recommended_lead(out: Console, report: DrillReport) -> None:
    """Print the `lead_s` that the measured times call for, beside the one that the script has."""
    if report.lead_s is None or report.configured_lead_s is None:
        return
    ending = text(".")
    if report.configured_lead_s < report.lead_s:
        ending = text(", which is too short.", "bold yellow")
    out.print(
        text(f"Signal to saved took up to {duration(report.signal_to_saved_s)}, "),
        text(f"and a step up to {duration(report.longest_step_s)}.\n"),
        text(f"That calls for lead_s={report.lead_s} or more; yours is {report.configured_lead_s:g}"),
        ending,
        sep="",
    )
    out.print()


def show_verdict(out: Console, report: DrillReport) -> None:
    """Print the verdict and the details that explain it. `preempt demo` ends with this too."""
    if report.output:
        out.print(text("The command's last output:", "dim"))
        print_indented(out, report.output)
        out.print()
    headline, style = _HEADLINES[report.verdict]
    out.print(text(f"{headline}: ", style), text(report.message), sep="")
    details = _details(report)
    if details:
        grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for label, detail in details:
            grid.add_row(label, text(detail))
        out.print()
        show_table(out, Padding(grid, (0, 0, 0, 2), expand=False))


def _details(report: DrillReport) -> list[tuple[str, str]]:
    """Return the lines below the verdict, each as a label and a text."""
    details = []
    if report.difference is not None:
        details += _details_of_difference(report.difference)
    if report.cause is not None:
        details += [("Likely cause", report.cause.text), ("Fix", report.cause.fix)]
    # Once the drill has found a fault, it does not matter what else it has not tested.
    if report.verdict in ("exact", "not_drilled"):
        details += [("Not reached", gap.text) for gap in report.not_reached]
    details += [("Note", note) for note in report.notes]
    if report.scratch is not None:
        details.append(("Kept", str(report.scratch)))
    return details


def _details_of_difference(difference: Difference) -> list[tuple[str, str]]:
    """Return a line for the first key that differs, and one that sums up the other keys."""
    first = difference.key
    is_a_hash = "#" in f"{difference.expected}{difference.found}"
    if not is_a_hash:  # A hash would tell the user nothing.
        found = difference.found or "missing"
        expected = difference.expected or "missing"
        first += f" is {found}, not {expected}"
    details = [("First key", first)]

    other_keys = difference.keys[1:]
    if other_keys:
        objects = list(dict.fromkeys(key.partition("[")[0] for key in other_keys))
        details.append(
            ("Also", f"{counted(len(other_keys), 'key')} of {', '.join(objects[:_MAX_OBJECTS_NAMED])}")
        )
    return details
