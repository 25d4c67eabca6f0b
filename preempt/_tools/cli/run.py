"""Run COMMAND so that Slurm's signals reach its guards and kill nothing else.

COMMAND may be python, torchrun, accelerate launch, srun or a shell script:

  exec preempt run -- python train.py
  srun preempt run -- torchrun --nproc-per-node 8 train.py
  preempt run --restart -- python train.py
  srun preempt run --retry 3 -- python train.py
  srun preempt run --auto -- trl sft --config sft.yaml

`preempt run` waits for every process that COMMAND starts, and leaves none
behind. It also requeues the job if the training itself cannot reach Slurm, as
in a container.

exit codes: the job's own, 2 bad input, 127 COMMAND was not found
"""

from __future__ import annotations

import argparse
import os

from preempt._base.launch_context import RunContext
from preempt._job.supervisor.main import supervise
from preempt._tools.cli._arguments import without_leading_dashes
from preempt.config import Config
from preempt.errors import ConfigError

_GUARD_OPTIONS = {
    "signal": ("NAME", "the warning signal (default: USR2)"),
    "dir": ("FOLDER", "the run's folder"),
    "lead_s": ("SECONDS", "how long before the time limit to stop (default: 120)"),
    "max_requeues": ("N", "the most requeues or restarts (default: 1000)"),
}
"""The options of the guard that this command line can set, each with its placeholder and its help."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt run [options] -- COMMAND ..."
    parser.add_argument(
        "--restart",
        action="store_true",
        help="run COMMAND again, in the same run folder, when it exits with 75",
    )
    parser.add_argument(
        "--retry",
        default="0",
        metavar="N",
        help="after a crash or a hang, run COMMAND again on the same nodes, up to N times",
    )
    parser.add_argument(
        "--auto", action="store_true", help="add PreemptCallback to each Lightning or Hugging Face Trainer"
    )
    parser.add_argument(
        "--chain", action="store_true", help="treat all jobs of this name as one run; sets PREEMPT_CHAIN"
    )
    for name, (metavar, meaning) in _GUARD_OPTIONS.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", metavar=metavar, help=f"{meaning}; sets PREEMPT_{name.upper()}"
        )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = without_leading_dashes(args.command)
    if not command:
        raise ConfigError("there is nothing to run. Give a command, as in: preempt run -- python train.py")
    if not args.retry.isdecimal():
        raise ConfigError(f"--retry {args.retry} is not valid. Use a whole number, 0 or more.")

    options = {name: getattr(args, name) for name in _GUARD_OPTIONS if getattr(args, name) is not None}
    if args.chain:
        options["chain"] = "true"
    config = Config(options)
    if config.dir is not None and "dir" in options:
        options["dir"] = str(config.dir.absolute())  # The command may change its working folder.
    _export_options(options)
    return supervise(command, config, restart=args.restart, retry=int(args.retry), auto=args.auto)


def _export_options(options: dict[str, str]) -> None:
    """Pass the options on to the guards in the command, as `PREEMPT_` variables.

    The launch context lists these variables, so that a job which this one submits can drop them again.
    """
    context = RunContext.current()
    variables = {f"PREEMPT_{name.upper()}": value for name, value in options.items()}
    context_variables = context.to_env(exported={**context.exported, **variables})
    os.environ.update({**variables, **context_variables})
