"""Ask a running job for a checkpoint, and wait until it is committed. Training
goes on. The checkpoint is never pruned: delete it when you no longer need it.

The request goes through the run's folder, so this works from a login node.

exit codes: 0 saved, 1 not running or the save failed, 2 bad input,
            3 no answer in time
"""

from __future__ import annotations

import argparse

from preempt._tools.cli._waiting import configure_request, request


def configure(parser: argparse.ArgumentParser) -> None:
    configure_request(parser)


def run(args: argparse.Namespace) -> int:
    return request(args, "save")
