"""Reads one command from left to right, through each program that is known to start another one.

srun, `preempt run`, `env` and the like each take their own options off the front of the words, and add what
those mean to the `Launch`. What remains is the innermost program, which `reader` judges.
"""

from __future__ import annotations

import os
import re
from dataclasses import replace

from preempt._job.supervisor import srun
from preempt._tools.doctor import programs
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.slurm_options import SlurmOption, environment_after_export, take_option
from preempt._tools.doctor.variables import ASSIGNMENT, Word

_MAX_WRAPPERS = 20
_UNFOLLOWED_SRUN_OPTIONS = ("multi-prog", "time", "signal", "ignore-signals", "test-only", "async")
_SRUN_CONTAINER_OPTIONS = ("container", "container-image", "container-name")
_OPTION_OR_NUMBERS = re.compile(r"-.*|[\d,-]+")
"""Matches an option, or a value such as the list of cores in `taskset -c 0-3`."""
_OPTION_WITH_VALUE = re.compile(
    r"-[unpe]|--(name|prefix|python|project|with|extra|retry|signal|dir|lead-s|max-requeues)"
)
"""Matches the options of the known wrappers that take the next word as their value."""
_SUPERVISOR_OPTION = re.compile(r"--(restart|auto|chain|(retry|signal|dir|lead-s|max-requeues)(=.*)?)?")
_CHANGES_ENV_OR_FOLDER = re.compile(r"-|-[iSC].*|--(ignore-env|split-string|unset|chdir|cwd|directory).*")
"""Matches the options with which `env` or a package manager changes its command's surroundings."""


class NotFollowed(Exception):
    """The doctor cannot judge a command. The message is a sentence that says why."""


def unwrap(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """Return the words of the innermost command, and the launch with a layer for each program around it."""
    for _ in range(_MAX_WRAPPERS):
        if not words:
            return words, launch
        name = programs.name_of(words[0].text)
        following = [word.text for word in words[1:3]]
        second = following[0] if following else ""
        if name == "exec":
            words, launch = _unwrap_exec(words, launch)
        elif name == "srun":
            words, launch = _unwrap_srun(words, launch)
        elif programs.PYTHON.fullmatch(name) and following == ["-m", "preempt"]:
            words = words[2:]  # `python -m preempt` is the same as `preempt`.
        elif name == "preempt" and second == "run":
            words, launch = _unwrap_supervisor(words, launch)
        elif name in programs.CONTAINERS:
            words, launch = _unwrap_container(words, launch)
        elif name in programs.WRAPPERS:
            words, launch = _unwrap_other(words, launch, options_start=1)
        elif name in programs.PACKAGE_MANAGERS and second == "run":
            words, launch = _unwrap_other(words, launch, options_start=2)
        elif _is_wrapper_in_a_variable(name, second, launch):
            launch = launch.with_layer("wrapper", words[0])
            words = words[1:]
        else:
            return words, launch
    raise NotFollowed("This command has too many wrappers.")


def _is_wrapper_in_a_variable(name: str, next_word: str, launch: Launch) -> bool:
    """Return whether we take an unknown variable, as in `$CONTAINER python train.py`, for a wrapper.

    We do so only below `srun preempt run`. The supervisor signals the guards directly, so there it matters
    little what stands in between.
    """
    if "$" not in name or not programs.is_program(next_word):
        return False
    return launch.has("supervisor") and launch.has("srun")


def _unwrap_exec(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """Take `exec` off the front. Like all `_unwrap_` functions, return the rest and the new launch."""
    # `exec` matters only if it replaces the batch shell. In a pipe or in the background it replaces a
    # subshell.
    place = launch.command.place
    is_in_subshell = place.is_piped or place.in_background
    if not launch.layers and not is_in_subshell:
        launch = launch.with_layer("exec", words[0])
    return words[1:], launch


def _unwrap_supervisor(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """Take off `preempt run` and its options."""
    texts = [word.text for word in words]
    end = _end_of_options(texts, start=2)
    options = texts[2:end]
    for option in options:
        if option.startswith("-") and not _SUPERVISOR_OPTION.fullmatch(option):
            raise NotFollowed(f"`preempt run` has no option {option}.")
    launch = launch.with_layer("supervisor", replace(words[0], text="preempt run"))
    return words[end:], replace(launch, run_options=(*launch.run_options, *options))


def _unwrap_container(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """Take off a program such as `apptainer exec`, with its options and its image."""
    # We do not know the options of these programs, so we skip to the first word that is surely a program.
    texts = [word.text for word in words]
    start = 1
    while start < len(texts) and not programs.is_program(texts[start]):
        start += 1
    end = _end_of_options(texts, start)
    launch = launch.with_layer("container", words[0])
    return words[end:], _with_variables_from(texts[:end], launch)


def _unwrap_other(words: list[Word], launch: Launch, *, options_start: int) -> tuple[list[Word], Launch]:
    """Take off a wrapper such as `env` or `nice`, or a package manager's `run`."""
    texts = [word.text for word in words]
    name = programs.name_of(texts[0])
    end = _end_of_options(texts, options_start)
    if name in ("env", *programs.PACKAGE_MANAGERS) and any(
        map(_CHANGES_ENV_OR_FOLDER.fullmatch, texts[:end])
    ):
        raise NotFollowed(f"{name} changes the environment or the folder of its command.")
    if name not in programs.TRANSPARENT:
        launch = launch.with_layer("wrapper", words[0])
    return words[end:], _with_variables_from(texts[:end], launch)


def _with_variables_from(wrapper: list[str], launch: Launch) -> Launch:
    """Return the launch with the variables that a wrapper's words set.

    One that `-u` removes becomes unknown.
    """
    env = dict(launch.env)
    for word in wrapper:
        assignment = ASSIGNMENT.match(word)
        if assignment:
            env[assignment[1]] = assignment[2]
    for name in re.findall(r" -u ?(\w+)", " ".join(wrapper)):
        env[name] = f"${name}"
    return replace(launch, env=env)


def _end_of_options(texts: list[str], start: int) -> int:
    """Return the index of the word at which a wrapper's command begins. Its options begin at `start`."""
    index = start
    while index < len(texts):
        word = texts[index]
        if not _OPTION_OR_NUMBERS.fullmatch(word) and not ASSIGNMENT.match(word):
            return index
        if word == "--" and index + 1 < len(texts):
            return index + 1
        index += 1
        if _OPTION_WITH_VALUE.fullmatch(word):
            index += 1  # The next word is the option's value, whatever it looks like.
    raise NotFollowed(f"The doctor cannot tell what {texts[0]} starts here.")


def _unwrap_srun(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """Take off srun and its options, and apply those that change the task's variables or folder."""
    for layer in launch.layers:
        if layer.program.text not in ("exec", "preempt run"):
            raise NotFollowed("srun is started by another program, and not by the batch script itself.")
    arguments = [word.text for word in words[1:]]
    options, command = _split_srun_options(words[1:])
    if not command or ":" in arguments:  # A colon separates the commands of a heterogeneous step.
        raise NotFollowed("This srun has no command, or several.")

    if launch.has("supervisor"):
        # A `preempt run` before srun must put a supervisor into each task. It cannot do that with some
        # options, or if it cannot tell at which word the task's command begins.
        is_out_of_reach = any(map(srun.is_out_of_reach, arguments[: -len(command)]))
        if is_out_of_reach or len(srun.program_starts(arguments)) > 1:
            raise NotFollowed(
                "With these options of srun, `preempt run` must come after srun and not before it."
            )

    env = launch.env
    for option in options:
        if option.name == "export":
            env = environment_after_export(option.value, env)
        elif option.name == "chdir":
            env = env | {"PWD": os.path.join(env.get("PWD", ""), option.value)}
    launch = launch.with_layer("srun", words[0])
    if any(option.name in _SRUN_CONTAINER_OPTIONS for option in options):
        launch = launch.with_layer("container", Word("srun's container", 0, 0))
    return command, replace(launch, srun_options=tuple(options), env=env)


def _split_srun_options(arguments: list[Word]) -> tuple[list[SlurmOption], list[Word]]:
    """Return srun's options, and the words of the command after them."""
    rest = list(arguments)
    options: list[SlurmOption] = []
    while rest and rest[0].text.startswith("-"):
        if rest[0].text == "--":
            return options, rest[1:]
        option = take_option(rest, can_be_value=lambda word: not programs.is_program(word))
        if option.name in _UNFOLLOWED_SRUN_OPTIONS:
            raise NotFollowed(f"srun's option --{option.name} changes how the step starts or ends.")
        options.append(option)
    return options, rest
