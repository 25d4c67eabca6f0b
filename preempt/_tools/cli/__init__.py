"""The `preempt` command.

Each subcommand is a module of the same name, with two functions: `configure(parser)` adds its options, and
`run(args)` does its work and returns the exit code. The module's docstring is the text of its `--help`, so
its lines must fit in 80 columns. Only the chosen subcommand is imported, which keeps `preempt run` quick to
start.

The subcommands share these modules:

- `_arguments` parses numbers and the command after `--`.
- `_output` prints text, progress bars and JSON, and `_formatting` formats tables and durations.
- `_signals` lets a command clean up when it is terminated.
- `_requests` has the common part of `preempt save` and `preempt stop`.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from preempt.errors import PreemptError

__all__: list[str] = []

_COMMANDS = {
    "demo": "stop and resume a small two-rank job, and compare the weights",
    "drill": "test that your own script resumes exactly, with no Slurm",
    "doctor": "say what would happen to an sbatch script when it is stopped",
    "selftest": "test stops, requeues and exact resumes on your own cluster",
    "run": "run a training command so that Slurm's signals reach it safely",
    "status": "show what happened to a run",
    "save": "ask a running job for a checkpoint",
    "stop": "ask a running job to save and stop",
    "export": "write a checkpoint's weights to a safetensors file",
}

_EXIT_BAD_INPUT = 2  # argparse uses the same code.
# A shell reports death by a signal as 128 plus the signal's number. These two are SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit code. The arguments default to those of this process."""
    if argv is None:
        argv = sys.argv[1:]
    parser = _make_parser(first_argument=argv[0] if argv else None)
    args = parser.parse_args(list(argv))
    if args.version:
        from importlib.metadata import version

        print(f"preempt {version('preempt-slurm')}")
        return 0
    if args.subcommand is None:
        parser.print_help(sys.stderr)
        return _EXIT_BAD_INPUT
    try:
        return int(_import_subcommand(args.subcommand).run(args))
    except PreemptError as error:
        print(f"preempt: {error}", file=sys.stderr)
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader of our output, such as `head`, has exited. Python flushes standard output at exit, and
        # would raise this error again, so we point it at /dev/null.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE


def _make_parser(first_argument: str | None) -> argparse.ArgumentParser:
    """Return a parser that lists all subcommands, but knows the options of only the chosen one."""
    parser = argparse.ArgumentParser(
        prog="preempt", description="PyTorch jobs that survive Slurm preemption and resume to the same bits."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        if name == first_argument:
            module = _import_subcommand(name)
            subparser.description = module.__doc__
            module.configure(subparser)
    return parser


def _import_subcommand(name: str) -> ModuleType:
    return importlib.import_module(f"preempt._tools.cli.{name}")
