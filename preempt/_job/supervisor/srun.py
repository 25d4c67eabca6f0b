"""For `preempt run -- srun ...`: puts a supervisor into each task too, where Slurm's signals arrive.

We turn `srun OPTIONS python train.py` into `srun OPTIONS preempt run -- python train.py`. For that we must
know where srun's options end and the program begins, and so which options take a value. If an option that we
do not know leaves that unclear, the command stays as it is. A wrong guess would break a working job.
"""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Sequence

from preempt._base.log import log

# These are srun's options from Slurm 22.05 to 26.05. An optional value must be attached to its option, so
# such an option never takes the next word, and counts as a flag.
SHORT_FLAGS = "EHhlOQsuVvXZ"
_SHORT_WITH_OPTIONAL_VALUE = "IKk"
_SHORT_WITH_VALUE = "ABbCcDdeFGiJLMmNnopqrSTtWwx"
_LONG_FLAGS = """
    async bcast compress consolidate-segments contiguous debugger-test disable-status exact exclusive
    external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog nice no-allocate
    no-kill oom-kill-step overcommit overlap oversubscribe parsable preserve-env propagate pty quiet
    quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments stepmgr test-only unbuffered
    usage use-min-nodes verbose version wait-for-children whole x11
"""
_LONG_WITH_VALUE = """
    accel-bind account acctg-freq autocomplete bb bbf bcast-exclude begin chdir cluster cluster-constraint
    clusters comment constraint container container-id container-type context core-spec cores-per-socket
    cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution epilog
    error exclude export extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket
    gpus-per-task gres gres-flags het-group hint ignore-signals input job-name jobid licenses mail-type
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus mpi msg-timeout network
    nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket
    ntasks-per-tres open-mode output pack-group partition power prefer priority profile prolog qos relative
    reservation resources segment signal slurmd-debug sockets-per-node switches task-epilog task-prolog
    tasks-per-node thread-spec threads threads-per-core time time-min tmp treewidth tres-bind tres-per-task
    uid wait wckey
"""
_LONG_TAKES_VALUE = dict.fromkeys(_LONG_FLAGS.split(), False) | dict.fromkeys(_LONG_WITH_VALUE.split(), True)

_OUT_OF_REACH = ("container", "multi-prog", "bcast", "environment", "chdir")
"""With an option that begins so, the task may not run the program that we see, or may lack this Python."""


def supervise_tasks(command: Sequence[str], *flags: str) -> list[str]:
    """Return `command` with `preempt run FLAGS --` before the program of each task, where that is safe.

    A command that is not `srun` is returned unchanged.
    """
    if os.path.basename(command[0]) != "srun":
        return list(command)
    result = [command[0]]
    # In a heterogeneous job, ":" separates the components. Each has its own options and its own program.
    for _is_separator, group in itertools.groupby(command[1:], lambda word: word == ":"):
        words = list(group)
        starts = sorted(program_starts(words))
        options = words[: starts[0]]
        program = words[starts[0] :]

        has_a_supervisor = any(_is_preempt(words[start:]) for start in starts)
        if has_a_supervisor or any(is_out_of_reach(option) for option in options):
            result += words
            continue
        if len(starts) > 1:
            log.warning(
                "srun has an option that preempt does not know, so it is not sure where the program "
                "begins, and the tasks get no supervisor. Write: srun ... preempt run -- ..."
            )
            return list(command)
        if program and program[0] != ":" and shutil.which(program[0]):
            program = [sys.executable, "-m", "preempt", "run", *flags, "--", *program]
        result += options + program
    return result


def _is_preempt(program: Sequence[str]) -> bool:
    """Whether a command line begins with `preempt`, `python -m preempt` or the like."""
    return any(os.path.basename(word) == "preempt" for word in program[:3])


def program_starts(words: Sequence[str]) -> set[int]:
    """Return each index in srun's arguments at which the program may begin.

    There can be several, because an option that we do not know is read both with and without a value. If
    there is no program, the result has the index after the last word.
    """
    starts = set()
    not_a_value = {0}  # The indices at which, in some reading, an option or the program begins.
    for index, word in enumerate(words):
        if index not in not_a_value:
            continue
        if word == "--":
            starts.add(index + 1)
        elif not word.startswith("-"):
            starts.add(index)
        else:
            for takes_a_value in takes_next_word(word):
                not_a_value.add(index + 2 if takes_a_value else index + 1)
    return starts or {len(words)}


def takes_next_word(option: str) -> set[bool]:
    """Return whether the next word is this option's value: `{True}`, `{False}`, or both if we cannot tell."""
    if option.startswith("--"):
        if "=" in option:
            return {False}
        names = _long_names(option)
        if not names:
            return {False, True}
        return {_LONG_TAKES_VALUE[name] for name in names}

    # Short flags can be joined, as in "-vN 2". Whatever follows the letter of another option is its value.
    letters = option[1:].lstrip(SHORT_FLAGS)
    if len(letters) != 1 or letters in _SHORT_WITH_OPTIONAL_VALUE:
        return {False}
    if letters in _SHORT_WITH_VALUE:
        return {True}
    return {False, True}


def is_out_of_reach(option: str) -> bool:
    """Whether this word of srun's options means that we cannot put a supervisor into the tasks."""
    if option.startswith("--"):
        names = _long_names(option) or [option[2:]]
        return any(name.startswith(_OUT_OF_REACH) for name in names)
    return option.startswith("-") and option[1:].lstrip(SHORT_FLAGS).startswith("D")  # -D is --chdir.


def _long_names(option: str) -> list[str]:
    """Return the long options that a word may stand for. srun accepts abbreviations."""
    given = option[2:].partition("=")[0]
    if given in _LONG_TAKES_VALUE:
        return [given]
    if not given:
        return []
    return [name for name in _LONG_TAKES_VALUE if name.startswith(given)]
