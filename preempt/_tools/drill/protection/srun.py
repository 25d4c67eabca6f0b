"""A program that stands in for `srun`, whose tasks are started by Slurm and so inherit no protection.

python -m preempt._tools.drill.protection.srun REAL_SRUN RUN_FOLDER [ARGUMENT OF SRUN ...]
"""

from __future__ import annotations

import shutil
import sys

from preempt._tools.drill.protection import entry

_ALWAYS_WITH_A_VALUE = ("-p", "--partition", "-J", "--job-name", "-q", "--qos", "-A", "--account")
"""Their values may be the names of programs, as in `-p test`."""


def with_prefix(arguments: list[str], prefix: list[str]) -> list[str]:
    """The same arguments of srun, with `prefix` before each task's command.

    We do not know which of srun's options take a value. A word after an option counts as its value unless it
    is a program, and is joined to the option. So if we guess wrongly, srun fails, and starts nothing.
    """
    if ":" in arguments:  # It separates the parts of a heterogeneous step.
        split = arguments.index(":")
        return [*with_prefix(arguments[:split], prefix), ":", *with_prefix(arguments[split + 1 :], prefix)]
    options: list[str] = []
    may_take_a_value = False
    for index, word in enumerate(arguments):
        if word == "--":
            return [*options, "--", *prefix, *arguments[index + 1 :]]
        if word.startswith("-"):
            options.append(word)
            may_take_a_value = "=" not in word if word.startswith("--") else len(word) == 2
        elif may_take_a_value and (options[-1] in _ALWAYS_WITH_A_VALUE or shutil.which(word) is None):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
            may_take_a_value = False
        else:
            return [*options, "--", *prefix, *arguments[index:]]
    return options


if __name__ == "__main__":
    real_srun, run_folder, *given = sys.argv[1:]
    entry.become([real_srun, *with_prefix(given, entry.command_prefix(run_folder))])
