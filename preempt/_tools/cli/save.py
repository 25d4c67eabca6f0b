"""Ask a running job for a checkpoint, and wait until it is on disk.

Training goes on afterwards. This checkpoint is never deleted to make room for
newer ones, so delete it yourself when you no longer need it.

The request goes through the run's folder, so this works from a login node.

exit codes: 0 saved, 1 not running or the save failed, 2 bad input,
            3 no answer in time
"""

from __future__ import annotations

import argparse

from preempt._tools.cli._requests import add_request_options, send_request


def configure(parser: argparse.ArgumentParser) -> None:
    add_request_options(parser)


def run(args: argparse.Namespace) -> int:
    return send_request(args, "save")
