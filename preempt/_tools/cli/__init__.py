"""The `preempt` command.

Each subcommand is a module with `configure(parser)` and `run(args) -> int`; its docstring is its help.
Only the chosen one is imported, which keeps `preempt run` quick to start.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from preempt.errors import PreemptError

__all__: list[str] = []

_COMMANDS = {
    "demo": "stop and resume a small two-rank job, and compare the weights",
    "drill": "rehearse preemption on your own script, with no Slurm",
    "doctor": "say what would happen to an sbatch script when it is stopped",
    "selftest": "prove stops, requeues and exact resumes on your own cluster",
    "run": "make a launch line safe for signals",
    "status": "show what happened to a run",
    "save": "ask a running job for a checkpoint",
    "stop": "ask a running job to save and stop",
    "export": "write a checkpoint's weights to a safetensors file",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code. Bad input is 2, as with argparse."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="preempt", description="PyTorch jobs that survive Slurm preemption and resume to the same bits."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        if words[:1] == [name]:
            module = importlib.import_module(f"preempt._tools.cli.{name}")
            command.description = module.__doc__
            module.configure(command)
    args = parser.parse_args(words)
    if args.version:
        from importlib.metadata import version

        print(f"preempt {version('preempt-slurm')}")
        return 0
    if args.subcommand is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        return int(module.run(args))
    except PreemptError as error:
        print(f"preempt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
