"""Stop and resume a small two-rank job, and compare its weights with those of a
run that was never stopped.

The job trains a character-level language model on the text of Python's own
documentation, on the CPU. It needs no Slurm and no download, and it leaves no
files behind. The demo is `preempt drill`, run on a script of ours.

exit codes: the same as for `preempt drill`; 0 means that the weights are equal
"""

from __future__ import annotations

import argparse
import time

from rich.console import Console

from preempt._tools.cli._formatting import duration, glyphs
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text
from preempt._tools.cli._signals import exiting_on_signals
from preempt._tools.cli.drill import show_verdict
from preempt._tools.demo import corpus
from preempt._tools.demo.demo import Narrator, OutputLine, run_demo
from preempt._tools.drill.report import EXIT_CODES, DrillReport
from preempt._tools.drill.trace import Event

_BAR_CELLS_PER_LOSS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed that picks the signal's step (default: 0)"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    started_at = time.monotonic()
    out = console()
    out.quiet = args.json
    out.print("Two ranks train a character-level language model on the text of")
    out.print(f"{corpus.SOURCE}, first undisturbed, then with a stop.")
    narrator = Narrator()
    report = _run_and_narrate(out, narrator, args.seed)
    if args.json:
        print_json("demo", {"ok": report.verdict == "exact", **narrator.facts(), **vars(report)})
        return EXIT_CODES[report.verdict]

    out.print()
    for name, digest in narrator.weights.items():
        out.print(text(f"  {name + ' weights':21}", "dim"), digest, sep="")
    out.print()
    show_verdict(out, report)
    if report.verdict == "exact":
        took = duration(time.monotonic() - started_at)
        out.print(text(f"That took {took}. Now try yours: ", "dim"), end="")
        out.print("preempt drill -- python train.py")
    return EXIT_CODES[report.verdict]


def _run_and_narrate(out: Console, narrator: Narrator, seed: int) -> DrillReport:
    """Run the demo, and print the narrator's lines as the events happen."""
    with exiting_on_signals(), progress() as display:
        task = display.add_task("", total=None)

        def on_event(run_name: str, event: Event) -> None:
            if event["event"] == "launch":
                display.update(task, description="starting two ranks")
            elif event["event"] == "step":
                display.update(task, description="training")
            lines = narrator.lines_for(run_name, event)
            if lines:
                display.stop()  # The bar is on stderr, and rich would mix it with our lines on stdout.
                for line in lines:
                    out.print(text(line.text, line.style), text(_loss_bar(line), "cyan"), sep="")
                display.start()

        return run_demo(seed, on_event)


def _loss_bar(line: OutputLine) -> str:
    """Return a bar whose length shows the line's loss, so that the lines together form a chart."""
    if not line.loss:
        return ""
    return "  " + glyphs("█", "#") * round(line.loss * _BAR_CELLS_PER_LOSS)
