"""The part that `preempt save` and `preempt stop` share: send a request to a job, and print its answer."""

from __future__ import annotations

import argparse
from pathlib import Path

from preempt._run import client
from preempt._tools.cli._arguments import positive_seconds
from preempt._tools.cli._output import add_json_option, console, print_json, progress, text
from preempt._tools.cli._signals import exiting_on_signals

_EXIT_CODES = {"done": 0, "failed": 1, "not_running": 1, "no_answer": 3}


def add_request_options(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `send_request` reads."""
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the folder of the run, or of its job")
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        default=300.0,
        metavar="SECONDS",
        help="how long to wait for the job's answer (default: 300)",
    )
    add_json_option(parser)


def send_request(args: argparse.Namespace, action: str, *, requeue: bool = False) -> int:
    """Ask the running job to "save" or "stop", print its answer, and return the exit code."""
    # If this command is terminated while it waits, `ask` must get to withdraw the request.
    with exiting_on_signals(), progress() as display:
        display.add_task(f"waiting for the job to {action}", total=None)
        answer = client.ask(args.run_dir, action, requeue=requeue, timeout_s=args.timeout)
    ok = answer.result == "done"
    if args.json:
        print_json(action, {"ok": ok, **vars(answer)})
    else:
        console(stderr=not ok).print(text(f"preempt: {answer.message}"), soft_wrap=True)
    return _EXIT_CODES[answer.result]
