"""Run COMMAND so that Slurm's signals reach its guards and kill nothing else.

COMMAND may be python, torchrun, accelerate launch, srun or a shell script:

  exec preempt run -- python train.py
  srun preempt run -- torchrun --nproc-per-node 8 train.py
  preempt run --restart -- python train.py
  srun preempt run --retry 3 -- python train.py
  srun preempt run --auto -- trl sft --config sft.yaml

It waits for all descendants, leaves none behind, and requeues for a job that
cannot reach Slurm.

exit codes: the job's own, 2 bad input, 127 COMMAND was not found
"""

from __future__ import annotations

import argparse
import os

from preempt._base.launch_context import RunContext
from preempt._job.supervisor.main import supervise
from preempt.config import Config
from preempt.errors import ConfigError

_OPTIONS = {
    "signal": ("NAME", "the warning signal (default: USR2)"),
    "dir": ("FOLDER", "the run's folder"),
    "lead_s": ("SECONDS", "how long before the time limit to stop (default: 120)"),
    "max_requeues": ("N", "the most requeues or restarts (default: 1000)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "preempt run [options] -- COMMAND ..."
    parser.add_argument(
        "--restart", action="store_true", help="run COMMAND again when it exits 75, in the same run folder"
    )
    parser.add_argument(
        "--retry",
        default="0",
        metavar="N",
        help="after a crash or a hang, run COMMAND again on the same nodes, up to N times",
    )
    parser.add_argument(
        "--auto", action="store_true", help="add the callback to each Lightning or Hugging Face Trainer"
    )
    parser.add_argument(
        "--chain", action="store_true", help="jobs of this name are one run; sets PREEMPT_CHAIN"
    )
    for name, (metavar, meaning) in _OPTIONS.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", metavar=metavar, help=f"{meaning}; sets PREEMPT_{name.upper()}"
        )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError("there is nothing to run. Give a command, as in: preempt run -- python train.py")
    chosen = {name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None}
    if not args.retry.isdecimal():
        raise ConfigError(f"--retry {args.retry} is not valid. Use a whole number, 0 or more.")
    chosen |= {"chain": "true"} if args.chain else {}
    config = Config(chosen)
    if config.dir is not None and "dir" in chosen:
        chosen["dir"] = str(config.dir.absolute())
    context, variables = (
        RunContext.current(),
        {f"PREEMPT_{name.upper()}": text for name, text in chosen.items()},
    )
    os.environ.update({**variables, **context.to_env(exported={**context.exported, **variables})})
    return supervise(command, config, restart=args.restart, retry=int(args.retry), auto=args.auto)
