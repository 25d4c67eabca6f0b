"""Turns the user's texts, such as the command line, into values for a fingerprint.

A text may hold a password, and other people may be able to read `run.json`. So we store only a short digest
of each text. Two kinds of values are left out altogether, and we know them by their names: secrets, and
values that say where and when a job runs, such as a port.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from preempt._run import steady

COMMAND_LINE = " on the command line"
"""The name of each value that `of_command_line` returns ends in this."""

_LONGEST_TEXT = 4096
_LAUNCHER_VARIABLE = re.compile(
    r"_|(SLURM(?!_ARRAY_TASK_ID)|SRUN|SBATCH|PMI|OMPI|TORCHELASTIC|MASTER_|_?PREEMPT_|CUDA_|TMP).*"
    r"|(LOCAL_)?RANK|(PYTHON)?PATH|PWD"
)
"""The environment variables that Slurm, a launcher or the shell sets, and not the user."""
_WHERE_OR_WHEN = re.compile(
    r"(?<![a-z])(port|pid|addr|host(name)?|(local|node|machine)[-_]rank|world[-_]size|devices?|gpus?|workers"
    r"|(n|num[-_])nodes|node[-_]?(name|list|id)|job[-_]?id|restarts?|attempt|retry|resume"
    r"|start[-_](epoch|step)|hours|minutes|deadline|time[-_](left|limit))(?![a-z])|(^|[.$]|--)nodes?$",
    re.IGNORECASE,
)
"""A value with such a word in its name tells where and when a training runs, and not what it is."""
_SECRET = re.compile(
    r"passw|pwd|secret|credential|(api|access)[-_]?key|(hf|hub|api|access|bot)[-_]?token(?![a-z])"
    r"|(?<![a-z])(pin|auth)(?![a-z])|(^|[.$]|--)(key|token|pass)$",
    re.IGNORECASE,
)
_FRACTION = re.compile(r"-?(\d?\.\d+|\d(\.\d*)?e-\d+)")
"""A number below 10, such as 0.1 or 3e-4. A larger one may count the hours that a job has left."""
_OPTION = re.compile(
    r"(?P<flag>--?[A-Za-z][\w.-]*)(?:=(?P<flag_value>.*))?"  # `--lr` or `--lr=0.1`.
    r"|(?P<key>[+~]*[A-Za-z][\w./@-]*)=(?P<key_value>[^=].*)",  # Hydra's `lr=0.1`.
    re.DOTALL,
)


def digest(text: str) -> str:
    """Return a short hash of `text`. It is enough to tell trainings apart, but not to confirm a password."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def steady_digest(text: str) -> str:
    """Return a digest that is the same on each start of a job, even if the text has the date in it."""
    if len(text) > _LONGEST_TEXT:
        # A long text may be a whole corpus, so we read only a sample of its characters.
        sample = text[:: len(text) // _LONGEST_TEXT]
        return digest(f"{len(text)} {sample}")
    return digest(steady.part_of(text))


def is_telling(name: str) -> bool:
    """Whether the value with this name belongs in a fingerprint."""
    if _WHERE_OR_WHEN.search(_bare_name(name)):
        return False
    return not is_secret(name)


def is_secret(name: str) -> bool:
    """Whether the value with this name gets not even a digest, since it may be short enough to be guessed."""
    return _SECRET.search(_bare_name(name)) is not None


def _bare_name(name: str) -> str:
    """Return the first word of a name. The other words say where the value was found."""
    return name.partition(" ")[0]


def of_variables(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return a digest for each environment variable among `names`. A script uses those like arguments."""
    digests = {}
    for name in environ.keys() & names:
        if not _LAUNCHER_VARIABLE.fullmatch(name) and is_telling(name):
            digests[f"${name}"] = steady_digest(environ[name])
    return digests


def of_command_line(arguments: Sequence[str]) -> dict[str, str | float]:
    """Return the value of each option by its name. A fraction stays a number, and the rest become digests."""
    values = {}
    for name, words in _group_by_option(arguments).items():
        if is_telling(name):
            values[name + COMMAND_LINE] = _fraction_or_digest("\0".join(words))
    return values


def _group_by_option(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the words that belong to each option. This knows `--lr 0.1`, `--lr=0.1` and Hydra's `lr=0.1`.

    A word that belongs to no option is named after its position, as in "word 2".
    """
    words_of: dict[str, list[str]] = {}
    open_option = ""  # The option that takes the words that follow, if there is one.
    for position, word in enumerate(arguments, 1):
        match = _OPTION.fullmatch(word)
        if match is None:
            name = open_option or f"word {position}"
            words_of.setdefault(name, []).append(word)
            continue
        name = match["flag"] or match["key"]
        value = match["flag_value"] or match["key_value"]
        words_of.setdefault(name, [])
        if value:
            words_of[name].append(value)
            open_option = ""
        else:
            open_option = name
    return words_of


def _fraction_or_digest(text: str) -> str | float:
    if _FRACTION.fullmatch(text) and not float(text).is_integer():
        return float(text)
    return steady_digest(text)
