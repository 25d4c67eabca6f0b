"""What the commands that wait for a job have in common."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from preempt._run import client
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text

_CODES = {"done": 0, "failed": 1, "not_running": 1, "no_answer": 3}


def seconds(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not valid. Use a number of seconds above 0, with no unit.")


def at_least(least: int) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not (word.isascii() and word.isdigit() and int(word) >= least):
            raise argparse.ArgumentTypeError(f"{word!r} is not valid. Use a whole number, {least} or more.")
        return int(word)

    return parse


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that `finally` clauses run, as they do on Ctrl-C."""
    with contextlib.ExitStack() as undo:
        for signum in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signum) is signal.SIG_DFL:  # nohup ignores SIGHUP, and that must stay.
                signal.signal(signum, lambda signum, _frame: sys.exit(128 + signum))
                undo.callback(signal.signal, signum, signal.SIG_DFL)
        yield


def configure_request(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the folder of the run, or of its job")
    parser.add_argument(
        "--timeout", type=seconds, default=300.0, metavar="SECONDS", help="how long to wait (default: 300)"
    )
    add_json_option(parser)


def request(args: argparse.Namespace, action: str, *, requeue: bool = False) -> int:
    with exiting_on_signals(), progress() as display:
        display.add_task(f"waiting for the job to {action}", total=None)
        answer = client.ask(args.run_dir, action, requeue=requeue, timeout_s=args.timeout)
    ok = answer.result == "done"
    if args.json:
        print_json(action, {"ok": ok, **vars(answer)})
    else:
        console(stderr=not ok).print(text(f"preempt: {answer.message}"), soft_wrap=True)
    return _CODES[answer.result]
