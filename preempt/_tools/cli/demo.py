"""Stop and resume a small two-rank job, and compare its weights with an
undisturbed run's.

Trains a character-level language model on the text of Python's own
documentation, on the CPU. It needs no Slurm and no download, and leaves
nothing behind. This is `preempt drill`, run on a script of ours.

exit codes: as for preempt drill; 0 means that the weights are equal
"""

from __future__ import annotations

import argparse
import time

from preempt._tools.cli._figures import duration, glyphs
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text
from preempt._tools.cli._waiting import exiting_on_signals
from preempt._tools.cli.drill import show_verdict
from preempt._tools.demo import story
from preempt._tools.drill.report import EXIT_CODES
from preempt._tools.drill.trace import Event


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="picks the signal's step (default: 0)"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    out, began, narrator = console(), time.monotonic(), story.Story()
    out.quiet = args.json
    out.print("Two ranks train a character-level language model on the text of")
    out.print(f"{story.SOURCE}, first undisturbed, then with a stop.")
    bar = glyphs("█", "#")
    with exiting_on_signals(), progress() as display:
        task = display.add_task("", total=None)

        def watch(run: str, event: Event) -> None:
            if event["event"] in ("launch", "step"):
                display.update(task, description="training" if "step" in event else "starting two ranks")
            if lines := narrator.hear(run, event):
                display.stop()  # The bar is on stderr, and rich would mix it with our lines on stdout.
                for line in lines:
                    chart = f"  {bar * round(line.loss * 10)}" if line.loss else ""
                    out.print(text(line.text, line.style), text(chart, "cyan"), sep="")
                display.start()

        report = story.play(args.seed, watch)
    if args.json:
        print_json("demo", {"ok": report.verdict == "exact", **narrator.facts(), **vars(report)})
        return EXIT_CODES[report.verdict]
    out.print()
    for name, digest in narrator.weights.items():
        out.print(text(f"  {name + ' weights':21}", "dim"), digest, sep="")
    out.print()
    show_verdict(out, report)
    if report.verdict == "exact":
        out.print(text(f"That took {duration(time.monotonic() - began)}. Now try yours: ", "dim"), end="")
        out.print("preempt drill -- python train.py")
    return EXIT_CODES[report.verdict]
