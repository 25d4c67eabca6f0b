"""Ask a running job to save and stop, and wait until it has.

The request goes through the run's folder, so this works from a login node. It
is meant for the attempt that runs now, and never stops a later one.

exit codes: 0 stopped, 1 not running, not saved or not requeued, 2 bad input,
            3 no answer in time
"""

from __future__ import annotations

import argparse

from preempt._tools.cli._waiting import configure_request, request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requeue", action="store_true", help="go back into the queue, and resume later")
    configure_request(parser)


def run(args: argparse.Namespace) -> int:
    return request(args, "stop", requeue=args.requeue)
