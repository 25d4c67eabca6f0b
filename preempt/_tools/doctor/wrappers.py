"""Reads one command from left to right, through each program that is known to start another one.

srun, `preempt run`, `env` and the like each take their own options off the words, and add what they mean to
the `Launch`. What remains is the innermost program, which `reader` judges.
"""

from __future__ import annotations

import os
import re
from dataclasses import replace

from preempt._job.supervisor import srun
from preempt._tools.doctor import programs
from preempt._tools.doctor.directives import exported, take_option
from preempt._tools.doctor.launch import Launch
from preempt._tools.doctor.variables import ASSIGNMENT, Word

_MAX_WRAPPERS = 20
_UNFOLLOWED_SRUN_OPTIONS = ("multi-prog", "time", "signal", "ignore-signals", "test-only", "async")
_WITH_VALUE = re.compile(
    r"-[unpe]|--(name|prefix|python|project|with|extra|retry|signal|dir|lead-s|max-requeues)"
)
_RUN_OPTION = re.compile(r"--(restart|auto|chain|(retry|signal|dir|lead-s|max-requeues)(=.*)?)?")
_CHANGES_THE_SETTING = re.compile(r"-|-[iSC].*|--(ignore-env|split-string|unset|chdir|cwd|directory).*")


class NotFollowed(Exception):
    """A command that the doctor cannot judge. The message is a sentence that says why."""


def unwrap(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    """The innermost command, and the launch with a layer for each wrapper."""
    for _ in range(_MAX_WRAPPERS):
        texts = [word.text for word in words]
        name, second, third, *_ = programs.name_of("".join(texts[:1])), *texts[1:3], "", ""
        if name == "exec":
            place = launch.command.place
            is_the_batch_shell = not (launch.layers or place.is_piped or place.in_background)
            words, launch = words[1:], launch.under("exec", words[0]) if is_the_batch_shell else launch
        elif name == "srun":
            words, launch = _srun(words, launch)
        elif programs.PYTHON.fullmatch(name) and (second, third) == ("-m", "preempt"):
            words = words[2:]
        elif (name, second) == ("preempt", "run"):
            words, launch = _supervisor(words, launch)
        elif name in programs.WRAPPERS or (name in programs.RUNNERS and second == "run"):
            words, launch = _wrapper(words, launch)
        elif "$" in name and launch.has("supervisor") and launch.has("srun") and programs.is_program(second):
            # The supervisor signals the guards directly, so it matters little what stands in between.
            words, launch = words[1:], launch.under("wrapper", words[0])
        else:
            return words, launch
    raise NotFollowed("This command has too many wrappers.")


def _end_of_options(texts: list[str], at: int) -> int:
    while at < len(texts) and (re.fullmatch(r"-.*|[\d,-]+", texts[at]) or ASSIGNMENT.match(texts[at])):
        if texts[at] == "--" and at + 1 < len(texts):
            return at + 1
        at += 2 if _WITH_VALUE.fullmatch(texts[at]) else 1
    if at >= len(texts):
        raise NotFollowed(f"The doctor cannot tell what {texts[0]} starts here.")
    return at


def _supervisor(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    texts = [word.text for word in words]
    end = _end_of_options(texts, 2)
    for option in texts[2:end]:
        if option.startswith("-") and not _RUN_OPTION.fullmatch(option):
            raise NotFollowed(f"`preempt run` has no option {option}.")
    launch = launch.under("supervisor", replace(words[0], text="preempt run"))
    return words[end:], replace(launch, run_options=(*launch.run_options, *texts[2:end]))


def _wrapper(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    texts = [word.text for word in words]
    name = programs.name_of(texts[0])
    if name in programs.CONTAINERS:
        known = (at for at, text in enumerate(texts) if at and programs.is_program(text))
        end, launch = _end_of_options(texts, next(known, len(texts))), launch.under("container", words[0])
    else:
        end = _end_of_options(texts, 2 if name in programs.RUNNERS else 1)
        if name in ("env", *programs.RUNNERS) and any(map(_CHANGES_THE_SETTING.fullmatch, texts[:end])):
            raise NotFollowed(f"{name} changes the environment or the folder of its command.")
        if name not in programs.TRANSPARENT:
            launch = launch.under("wrapper", words[0])
    env = launch.env | {found[1]: found[2] for found in map(ASSIGNMENT.match, texts[:end]) if found}
    env |= {variable: f"${variable}" for variable in re.findall(r" -u ?(\w+)", " ".join(texts[:end]))}
    return words[end:], replace(launch, env=env)


def _srun(words: list[Word], launch: Launch) -> tuple[list[Word], Launch]:
    texts, rest = [word.text for word in words[1:]], words[1:]
    above = {layer.program.text for layer in launch.layers}
    if above - {"exec", "preempt run"}:
        raise NotFollowed("srun is started by another program, and not by the batch script itself.")
    options, env = [], launch.env
    while rest and rest[0].text.startswith("-") and rest[0].text != "--":
        option = take_option(rest, lambda word: not programs.is_program(word))
        options.append(option)
        if option.name in _UNFOLLOWED_SRUN_OPTIONS:
            raise NotFollowed(f"srun's option --{option.name} changes how the step starts or ends.")
        if option.name == "export":
            env = exported(option.value, env)
        elif option.name == "chdir":
            env = env | {"PWD": os.path.join(env.get("PWD", ""), option.value)}
    if rest and rest[0].text == "--":
        del rest[0]
    if not rest or ":" in texts:
        raise NotFollowed("This srun has no command, or several.")
    is_out_of_reach = any(map(srun.is_out_of_reach, texts[: -len(rest)]))
    if launch.has("supervisor") and (is_out_of_reach or len(srun.program_starts(texts)) > 1):
        raise NotFollowed("With these options of srun, `preempt run` must come after srun and not before it.")
    launch = launch.under("srun", words[0])
    if any(option.name in ("container", "container-image", "container-name") for option in options):
        launch = launch.under("container", Word("srun's container", 0, 0))
    return rest, replace(launch, srun_options=tuple(options), env=env)
