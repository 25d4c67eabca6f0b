"""For `preempt run -- srun ...`: puts a supervisor into each task too, where Slurm's signals arrive."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Sequence

# All other options of srun take a value. An optional value must be attached, so those count as flags.
_SHORT_FLAGS = "EHhIKklOQsuVvXZ"
_LONG_FLAGS = (
    "bell compress contiguous disable-status exact exclusive external-launcher help hold immediate "
    "kill-on-bad-exit label nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe "
    "preserve-env propagate pty quiet quit-on-interrupt reboot send-libs spread-job test-only unbuffered "
    "usage use-min-nodes verbose version wait-for-children x11 bcast"
)
# With these the task's command is not what runs here, or this Python is not there to run it.
_OUT_OF_REACH = ("--container", "--multi-prog", "--bcast", "--environment", "--chdir", "-D")


def supervise_tasks(command: Sequence[str], *flags: str) -> list[str]:
    """`command`, with a supervisor before the program of each srun component where that is safe.

    Those supervisors get `flags`.
    """
    if os.path.basename(command[0]) != "srun":
        return list(command)
    result = [command[0]]
    for is_separator, group in itertools.groupby(command[1:], ":".__eq__):
        words = list(group)
        start = len(words) if is_separator else _program_index(words)
        options, program = words[:start], words[start:]
        reachable = not any(option.startswith(_OUT_OF_REACH) for option in options)
        supervised = "preempt" in map(os.path.basename, program[:3])
        if program and reachable and not supervised and shutil.which(program[0]):
            program = [sys.executable, "-m", "preempt", "run", *flags, "--", *program]
        result += options + program
    return result


def _program_index(words: Sequence[str]) -> int:
    index = 0
    while index < len(words) and (word := words[index]).startswith("-"):
        if word == "--":
            return index + 1
        if word.startswith("--"):
            takes_next = "=" not in word and word[2:] not in _LONG_FLAGS.split()
        else:
            takes_next = len(word[1:].lstrip(_SHORT_FLAGS)) == 1 and word[1] not in "IKk"
        index += 2 if takes_next else 1
    return min(index, len(words))
