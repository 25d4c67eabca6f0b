"""For `preempt run -- srun ...`: puts a supervisor into each task too, where Slurm's signals arrive."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Sequence

from preempt._base.log import log

# srun's options from Slurm 22.05 to 26.05. An optional value must be attached, so such an option is a flag.
SHORT_FLAGS, _SHORT_OPTIONAL = "EHhlOQsuVvXZ", "IKk"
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
_LONG = dict.fromkeys(_LONG_FLAGS.split(), False) | dict.fromkeys(_LONG_WITH_VALUE.split(), True)
# With these the task's command is not what runs here, or this Python is not there to run it.
_OUT_OF_REACH = ("container", "multi-prog", "bcast", "environment", "chdir")


def supervise_tasks(command: Sequence[str], *flags: str) -> list[str]:
    """`command`, with a supervisor before the program of each srun component where that is safe.

    Those supervisors get `flags`.
    """
    if os.path.basename(command[0]) != "srun":
        return list(command)
    result = [command[0]]
    for _, group in itertools.groupby(command[1:], ":".__eq__):
        words = list(group)
        start, *others = sorted(program_starts(words))
        options, program = words[:start], words[start:]
        supervised = any("preempt" in map(os.path.basename, words[at : at + 3]) for at in (start, *others))
        if not (supervised or any(map(is_out_of_reach, options))):
            if others:
                log.warning(
                    "srun has an option that preempt does not know, so it is not sure where the program "
                    "begins, and the tasks get no supervisor. Write: srun ... preempt run -- ..."
                )
                return list(command)
            if program and program[0] != ":" and shutil.which(program[0]):
                program = [sys.executable, "-m", "preempt", "run", *flags, "--", *program]
        result += options + program
    return result


def program_starts(words: Sequence[str]) -> set[int]:
    """Where the program may begin in srun's arguments. An unknown option is read with and without a value."""
    starts, reached = set(), {0}
    for at, word in enumerate(words):
        if at not in reached:
            continue
        if word == "--" or not word.startswith("-"):
            starts.add(at + (word == "--"))
        else:
            reached |= {at + 1 + takes for takes in takes_next_word(word)}
    return starts or {len(words)}


def takes_next_word(option: str) -> set[bool]:
    """Whether the next word is this option's value. For an option that we do not know, both may be so."""
    if option.startswith("--"):
        return {False} if "=" in option else {_LONG[name] for name in _meanings(option)} or {False, True}
    letters = option[1:].lstrip(SHORT_FLAGS)
    if len(letters) != 1 or letters in _SHORT_OPTIONAL:
        return {False}
    return {True} if letters in _SHORT_WITH_VALUE else {False, True}


def is_out_of_reach(option: str) -> bool:
    """Whether this word of srun's options keeps a supervisor out of the tasks."""
    if option.startswith("--"):
        return any(name.startswith(_OUT_OF_REACH) for name in _meanings(option) or [option[2:]])
    return option.startswith("-") and option[1:].lstrip(SHORT_FLAGS).startswith("D")


def _meanings(option: str) -> list[str]:
    """The long options that a word may stand for, since srun takes abbreviations."""
    given = option[2:].partition("=")[0]
    return [given] if given in _LONG else [name for name in _LONG if given and name.startswith(given)]
