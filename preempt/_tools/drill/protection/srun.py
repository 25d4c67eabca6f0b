"""A program that takes the place of `srun` in a drilled command.

    python -m preempt._tools.drill.protection.srun REAL_SRUN RUN_FOLDER [ARGUMENT OF SRUN ...]

The tasks of an srun are started by Slurm's daemon, so they inherit no protection. This program calls the real
srun with a changed command, in which each task first enters the protection through `entry`.
"""

from __future__ import annotations

import shutil
import sys

from preempt._tools.drill.protection import entry

_ALWAYS_WITH_A_VALUE = ("-p", "--partition", "-J", "--job-name", "-q", "--qos", "-A", "--account")
"""The values of these options may also be the names of programs, as in `-p test`."""


def with_prefix(arguments: list[str], prefix: list[str]) -> list[str]:
    """Return the same arguments of srun, with `prefix` before the command of each task.

    To find the command, we must know which of srun's options take a value, and we can only guess that. A word
    after an option counts as its value unless it is the name of a program. We then join it to the option, as
    in `--mem=1G`. So if we guess wrongly, srun fails, and never starts a task without the protection.
    """
    if ":" in arguments:  # A colon separates the parts of a heterogeneous step, and each has its own command.
        colon = arguments.index(":")
        return [*with_prefix(arguments[:colon], prefix), ":", *with_prefix(arguments[colon + 1 :], prefix)]
    options: list[str] = []
    may_be_a_value = False
    for index, word in enumerate(arguments):
        if word == "--":
            return [*options, "--", *prefix, *arguments[index + 1 :]]
        if word.startswith("-"):
            options.append(word)
            may_be_a_value = _has_no_value_yet(word)
        elif may_be_a_value and _is_value_of(options[-1], word):
            separator = "=" if options[-1].startswith("--") else ""
            options[-1] += separator + word
            may_be_a_value = False
        else:
            return [*options, "--", *prefix, *arguments[index:]]
    return options  # There is no command, as in `srun --version`.


def _has_no_value_yet(option: str) -> bool:
    """Return whether an option is written like `--mem` or `-n`, and not like `--mem=1G` or `-n2`."""
    if option.startswith("--"):
        return "=" not in option
    return len(option) == 2


def _is_value_of(option: str, word: str) -> bool:
    return option in _ALWAYS_WITH_A_VALUE or shutil.which(word) is None


if __name__ == "__main__":
    real_srun, run_folder, *given = sys.argv[1:]
    entry.exec_command([real_srun, *with_prefix(given, entry.command_prefix(run_folder))])
