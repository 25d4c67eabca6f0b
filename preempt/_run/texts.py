"""Digests of the user's texts, which may hold a password, and the rules for which values to leave out."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from preempt._run import steady

COMMAND_LINE = " on the command line"
"""Ends the name of each value that `of_command_line` returns."""

_LONGEST_TEXT = 4096
_OF_THE_LAUNCHER = re.compile(
    r"_|(SLURM(?!_ARRAY_TASK_ID)|SRUN|SBATCH|PMI|OMPI|TORCHELASTIC|MASTER_|_?PREEMPT_|CUDA_|TMP).*"
    r"|(LOCAL_)?RANK|(PYTHON)?PATH|PWD"
)
# Values with these words in their names tell where and when a training runs, and not what it is.
_OF_THE_START = re.compile(
    r"(?<![a-z])(port|pid|addr|host(name)?|(local|node|machine)[-_]rank|world[-_]size|devices?|gpus?|workers"
    r"|(n|num[-_])nodes|node[-_]?(name|list|id)|job[-_]?id|restarts?|attempt|retry|resume"
    r"|start[-_](epoch|step)|hours|minutes|deadline|time[-_](left|limit))(?![a-z])|(^|[.$]|--)nodes?$",
    re.IGNORECASE,
)
_SECRET = re.compile(
    r"passw|pwd|secret|credential|(api|access)[-_]?key|(hf|hub|api|access|bot)[-_]?token(?![a-z])"
    r"|(?<![a-z])(pin|auth)(?![a-z])|(^|[.$]|--)(key|token|pass)$",
    re.IGNORECASE,
)
_FRACTION = re.compile(r"-?(\d?\.\d+|\d(\.\d*)?e-\d+)")  # Larger ones may count the hours that are left.
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?|([+~]*[A-Za-z][\w./@-]*)=([^=].*)", re.DOTALL)


def digest(text: str) -> str:
    """It is short on purpose: enough to tell two trainings apart, and too little to confirm a guess."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def steady_digest(text: str) -> str:
    """The same on each start of a job. Of a long text, such as a corpus, it reads only a few parts."""
    if len(text) > _LONGEST_TEXT:
        return digest(f"{len(text)} {text[:: len(text) // _LONGEST_TEXT]}")
    return digest(steady.part_of(text))


def is_telling(name: str) -> bool:
    """Whether the value of this name may tell two trainings apart, and may be noted."""
    own_name = name.partition(" ")[0]  # What follows says where the value was found.
    return not (_OF_THE_START.search(own_name) or is_secret(name))


def is_secret(name: str) -> bool:
    """Such a value gets not even a digest, since it may be short enough to be guessed."""
    return _SECRET.search(name.partition(" ")[0]) is not None


def of_variables(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """A digest for each environment variable among `names`. A script reads those as it reads arguments."""
    chosen = (name for name in environ.keys() & names if not _OF_THE_LAUNCHER.fullmatch(name))
    return {f"${name}": steady_digest(environ[name]) for name in chosen if is_telling(name)}


def of_command_line(arguments: Sequence[str]) -> dict[str, str | float]:
    """The value of each option, by its name. It knows `--lr 0.1`, `--lr=0.1` and Hydra's `lr=0.1`."""
    values: dict[str, list[str]] = {}
    option = ""
    for position, word in enumerate(arguments):
        match = _OPTION.fullmatch(word)
        if match is None:
            values.setdefault(option or f"word {position + 1}", []).append(word)
            continue
        name, value = match[1] or match[3], match[2] or match[4]
        values.setdefault(name, []).extend([value] if value else [])
        option = "" if value else name
    joined = {name: "\0".join(words) for name, words in values.items() if is_telling(name)}
    return {name + COMMAND_LINE: _fraction_or_digest(text) for name, text in joined.items()}


def _fraction_or_digest(text: str) -> str | float:
    is_a_fraction = _FRACTION.fullmatch(text) and not float(text).is_integer()
    return float(text) if is_a_fraction else steady_digest(text)
