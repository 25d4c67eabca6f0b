"""Show what happened to a run: each attempt, a timeline, and the share of time
that was kept.

A folder that holds several runs, such as a sweep's, gets one row a run. This
only reads, so it is safe while the job runs.

exit codes: 0 shown, 1 a run failed or was killed (only with --check),
            2 bad input
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from preempt._job.state import run_dir
from preempt._run import history
from preempt._run.attempts import AttemptSummary
from preempt._run.history import History
from preempt._tools.cli._figures import duration, glyphs, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text

_HEALTHY = {"finished": "green", "running": "cyan", "requeued": "yellow", "stopped": "yellow", "empty": "dim"}
_PHASES = {"kept": "green", "lost": "red", "start-up, saving": "yellow", "queue": "dim"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        default=[Path(run_dir.RUNS)],
        metavar="RUN_DIR",
        help=f"the folder of a run, a job or a sweep (default: {run_dir.RUNS})",
    )
    parser.add_argument("--check", action="store_true", help="exit 1 if a run failed or was killed")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    with progress() as display:
        display.add_task("reading", total=None)
        groups = [(folder, history.read_all(history.find(folder))) for folder in args.folders]
    runs = [each for _, found in groups for each in found]
    if args.json:
        print_json("status", {"runs": runs})
    else:
        out = console()
        for index, (folder, found) in enumerate(groups):
            if index:
                out.print()
            if len(found) == 1:
                _show_run(out, found[0])
            else:
                show_table(out, _sweep(folder, found))
    return int(args.check and any(each.state not in _HEALTHY for each in runs))


def _show_run(out: Console, run: History) -> None:
    out.print(text(run.dir, "bold"), soft_wrap=True)
    saved = f"last saved at step {run.saved_step}" if run.saved_step else "nothing saved"
    out.print(_state(run), text(f" at step {run.step}; {saved}; run id {run.run_id or '-'}"), sep="")
    if run.found:
        out.print(text(f"Also saved, since the loops change them: {', '.join(map(str, run.found))}"))
    if not run.attempts:
        return
    rows = table(
        ">#", "job", "nodes", ">steps", "ended", ">signal\nto saved", ">steps\nlost", ">queue", ">start-\nup"
    )
    for each in run.attempts:
        rows.add_row(
            str(each.number),
            text(each.job or "-"),
            text(each.nodes or "-"),
            "-" if each.first_step is None else f"{each.first_step}-{each.last_step}",
            text(_short_reason(each), "" if each.outcome in _HEALTHY else "red"),
            duration(each.signal_to_saved_s),
            text(each.lost_steps, "red" if each.lost_steps else ""),
            duration(each.queue_s),
            duration(each.startup_s),
        )
    out.print()
    show_table(out, rows)
    for each in run.attempts:
        if each.detail:
            out.print(text(f"attempt {each.number}: ", "red"), text(each.detail), sep="")
    if run.kept_share is not None:
        marks = dict(zip(_PHASES, glyphs("█▒▄·", "#x=."), strict=True))
        cells = _timeline(run.attempts, min(out.width, 80))
        out.print()
        out.print(Text.assemble(*((marks[phase], _PHASES[phase]) for phase in cells)))
        out.print(
            *(Text.assemble((marks[name], style), f" {name}") for name, style in _PHASES.items()), sep="   "
        )
        out.print()
        on_nodes_s = run.wall_s - run.queue_s
        share_on_nodes = (
            f" ({min(run.kept_s / on_nodes_s, 1):.0%} of the time on nodes)"
            if run.queue_s and on_nodes_s > 0
            else ""
        )
        out.print(
            text(f"{run.kept_share:.0%} of {duration(run.wall_s)} went into kept work{share_on_nodes}.")
        )
    if (advice := run.advice) is not None:
        saved = f"up to {duration(advice.saves_s)}, in {advice.why}"
        out.print(text(f"The setting that would have saved the most is {advice.setting}: {saved}."))


def _state(run: History) -> Text:
    return text(run.state, f"bold {_HEALTHY.get(run.state, 'red')}")


def _short_reason(attempt: AttemptSummary) -> str:
    """The record's `reason`, shortened for the column "ended"."""
    why = attempt.reason.removeprefix("was ").removeprefix("is ").removeprefix("got the ")
    return why + ", requeued" * (attempt.requeued and "requeued" not in why)


def _timeline(attempts: Sequence[AttemptSummary], width: int) -> list[str]:
    """The phase that each of `width` equal stretches of the run's time was in."""
    ends = []
    for each in attempts:
        began = each.training_at or each.ended_at
        ends += [
            (each.launched_at, "queue"),
            (began, "start-up, saving"),
            (began + each.kept_s, "kept"),
            (began + each.training_s, "lost" if each.lost_steps else "start-up, saving"),
            (each.ended_at, "start-up, saving"),
        ]
    start, span = ends[0][0], ends[-1][0] - ends[0][0]
    moments = (start + span * (cell + 0.5) / width for cell in range(width))
    return [next((phase for end, phase in ends if moment < end), "queue") for moment in moments]


def _sweep(folder: Path, runs: Sequence[History]) -> Table:
    rows = table("run", "job", "state", ">step", ">attempts", ">steps\nlost", ">queue", ">kept")
    for each in runs:
        rows.add_row(
            text(os.path.relpath(each.dir, folder)),
            text(each.attempts[-1].job or "-" if each.attempts else "-"),
            _state(each),
            str(each.step),
            str(len(each.attempts)),
            text(each.lost_steps, "red" if each.lost_steps else ""),
            duration(each.queue_s or None),
            "-" if each.kept_share is None else f"{each.kept_share:.0%}",
        )
    return rows
