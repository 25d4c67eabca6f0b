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

from preempt._job.state import identity
from preempt._run import history
from preempt._run.attempts import AttemptSummary
from preempt._run.history import History
from preempt._tools.cli._formatting import duration, glyphs, show_table, table
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text

# The colour of each state that is no failure. All other states are red.
_HEALTHY = {"finished": "green", "running": "cyan", "requeued": "yellow", "stopped": "yellow", "empty": "dim"}
# The colour of each phase in the timeline.
_PHASES = {"kept": "green", "lost": "red", "start-up, saving": "yellow", "queue": "dim"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        default=[Path(identity.RUNS)],
        metavar="RUN_DIR",
        help=f"the folder of a run, a job or a sweep (default: {identity.RUNS})",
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
    has_failed = any(each.state not in _HEALTHY for each in runs)
    if args.check and has_failed:
        return 1
    return 0


def _show_run(out: Console, run: History) -> None:
    out.print(text(run.dir, "bold"), soft_wrap=True)
    saved = f"last saved at step {run.saved_step}" if run.saved_step else "nothing saved"
    out.print(_state(run), text(f" at step {run.step}; {saved}; run id {run.run_id or '-'}"), sep="")
    if run.found:
        out.print(text(f"Also saved, since the loops change them: {', '.join(map(str, run.found))}"))
    if not run.attempts:
        return
    out.print()
    show_table(out, _attempts_table(run.attempts))
    for attempt in run.attempts:
        if attempt.detail:
            out.print(text(f"attempt {attempt.number}: ", "red"), text(attempt.detail), sep="")
    if run.kept_share is not None:
        _show_timeline(out, run.attempts)
        _show_kept_share(out, run)
    if run.advice is not None:
        gain = f"up to {duration(run.advice.saves_s)}, in {run.advice.why}"
        out.print(text(f"To lose less time, try {run.advice.setting}. The gain would have been {gain}."))


def _attempts_table(attempts: Sequence[AttemptSummary]) -> Table:
    rows = table(
        ">#", "job", "nodes", ">steps", "ended", ">signal\nto saved", ">steps\nlost", ">queue", ">start-\nup"
    )
    for attempt in attempts:
        steps = "-"
        if attempt.first_step is not None:
            steps = f"{attempt.first_step}-{attempt.last_step}"
        rows.add_row(
            str(attempt.number),
            text(attempt.job or "-"),
            text(attempt.nodes or "-"),
            steps,
            text(_short_reason(attempt), "" if attempt.outcome in _HEALTHY else "red"),
            duration(attempt.signal_to_saved_s),
            _lost_steps(attempt.lost_steps),
            duration(attempt.queue_s),
            duration(attempt.startup_s),
        )
    return rows


def _show_timeline(out: Console, attempts: Sequence[AttemptSummary]) -> None:
    symbols = dict(zip(_PHASES, glyphs("█▒▄·", "#x=."), strict=True))
    cells = [(symbols[phase], _PHASES[phase]) for phase in _timeline(attempts, min(out.width, 80))]
    legend = [Text.assemble((symbols[phase], colour), f" {phase}") for phase, colour in _PHASES.items()]
    out.print()
    out.print(Text.assemble(*cells))
    out.print(*legend, sep="   ")
    out.print()


def _show_kept_share(out: Console, run: History) -> None:
    sentence = f"{run.kept_share:.0%} of {duration(run.wall_s)} went into kept work"
    on_nodes_s = run.wall_s - run.queue_s
    if run.queue_s and on_nodes_s > 0:
        sentence += f" ({min(run.kept_s / on_nodes_s, 1):.0%} of the time on nodes)"
    out.print(text(f"{sentence}."))


def _lost_steps(count: int) -> Text:
    return text(count, "red" if count else "")


def _state(run: History) -> Text:
    return text(run.state, f"bold {_HEALTHY.get(run.state, 'red')}")


def _short_reason(attempt: AttemptSummary) -> str:
    """The record's `reason`, shortened for the column "ended"."""
    why = attempt.reason.removeprefix("was ").removeprefix("is ").removeprefix("got the ")
    if attempt.requeued and "requeued" not in why:
        return f"{why}, requeued"
    return why


def _timeline(attempts: Sequence[AttemptSummary], width: int) -> list[str]:
    """Cut the run's time into `width` equal cells, and return the phase in the middle of each."""
    ends = []  # The time at which each phase has ended, in order.
    for each in attempts:
        began = each.training_at or each.ended_at
        ends += [
            (each.launched_at, "queue"),
            (began, "start-up, saving"),
            (began + each.kept_s, "kept"),
            (began + each.training_s, "lost" if each.lost_steps else "start-up, saving"),
            (each.ended_at, "start-up, saving"),
        ]

    def phase_at(moment: float) -> str:
        for end, phase in ends:
            if moment < end:
                return phase
        return "queue"

    start = ends[0][0]
    span_s = ends[-1][0] - start
    return [phase_at(start + span_s * (cell + 0.5) / width) for cell in range(width)]


def _sweep(folder: Path, runs: Sequence[History]) -> Table:
    rows = table("run", "job", "state", ">step", ">attempts", ">steps\nlost", ">queue", ">kept")
    for each in runs:
        last_job = each.attempts[-1].job if each.attempts else None
        rows.add_row(
            text(os.path.relpath(each.dir, folder)),
            text(last_job or "-"),
            _state(each),
            str(each.step),
            str(len(each.attempts)),
            _lost_steps(each.lost_steps),
            duration(each.queue_s or None),
            "-" if each.kept_share is None else f"{each.kept_share:.0%}",
        )
    return rows
