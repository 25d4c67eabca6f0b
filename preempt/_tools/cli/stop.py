"""Ask a running job to save and stop, and wait until it has done so.

The request goes through the run's folder, so this works from a login node. It
reaches only the attempt that is running now. If the job is started again
meanwhile, the request does not stop that later attempt.

exit codes: 0 stopped, 1 not running, not saved or not requeued, 2 bad input,
            3 no answer in time
"""

from __future__ import annotations

import argparse

from preempt._tools.cli._requests import add_request_options, send_request


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--requeue", action="store_true", help="put the job back into the queue, to resume later"
    )
    add_request_options(parser)


def run(args: argparse.Namespace) -> int:
    return send_request(args, "stop", requeue=args.requeue)
