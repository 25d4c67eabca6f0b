"""Digests of the user's texts, which may hold a password, and may change on each start of a job."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence

COMMAND_LINE = " on the command line"
"""Ends the name of each value that `of_command_line` returns."""

_YEAR, _EPOCH = time.localtime().tm_year, int(time.time()) // 10**7
_DATE = rf"({_YEAR - 1}|{_YEAR})[-_/.]?[01]\d[-_/.]?[0-3]\d"
_TIME_OF_DAY = r"[0-2]\d([-:_.]?[0-5]\d){1,2}([._]\d{3,6})?"
_TIMES = (
    rf"{_DATE}([-_T /.]?{_TIME_OF_DAY})?",
    r"\d\d:\d\d:\d\d",
    r"[01]\d[0-3]\d[-_][0-2]\d[0-5]\d[0-5]\d",  # The month, the day and the time.
    rf"({_EPOCH - 1}|{_EPOCH}|{_EPOCH + 1})\d{{7}}(\.?\d+)?",  # Seconds since 1970.
)
_OF_ONE_START = re.compile(
    "|".join(
        [
            r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",  # A UUID.
            rf"(?<!\d)(?<!\d\.)({'|'.join(_TIMES)})(?!\d)",
            r"\d+(\.\d+){3}(:\d+)?",  # An IP address.
            r"(?<=/)tmp\.?\w{8,10}(?!\w)",  # A name from mktemp or tempfile.
        ]
    )
)
_NODE_VARIABLES = ("SLURMD_NODENAME", "SLURM_JOB_NODELIST", "MASTER_ADDR")
_OF_THE_LAUNCHER = re.compile(
    r"_|(SLURM(?!_ARRAY_TASK_ID)|SRUN|SBATCH|PMI|OMPI|TORCHELASTIC|MASTER_|_?PREEMPT_|CUDA_|TMP).*"
    r"|(LOCAL_)?RANK|(PYTHON)?PATH|PWD"
)
# Values with these words in their names tell where and when a training runs, and not what it is.
_OF_THE_START = re.compile(
    r"(?<![a-z])(port|pid|addr|host(name)?|nodes?|(local|node|machine)[-_]rank|world[-_]size|devices?|gpus?"
    r"|workers|job[-_]?id|restarts?|attempt|retry|resume|ckpt_path|start[-_](epoch|step))(?![a-z])",
    re.IGNORECASE,
)
_SECRET = re.compile(r"(?<![a-z])(key|token|secret|passw\w*|pin|credentials?|auth)(?![a-z])", re.IGNORECASE)
_FRACTION = re.compile(r"-?(\d?\.\d+|\d(\.\d*)?e-\d+)")  # Larger ones may count the hours that are left.
_OPTION = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?|([+~]*[A-Za-z][\w./@-]*)=([^=].*)", re.DOTALL)


def steady_part(text: str) -> str:
    """The text without dates, node names and other parts that are new on each start."""
    host = os.uname().nodename
    nodes = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in _NODE_VARIABLES)} - {""}
    for node in sorted(nodes, key=len, reverse=True):
        if node in text:
            text = re.sub(rf"(?<![A-Za-z\d]){re.escape(node)}(:\d+)?(?![A-Za-z\d])", "*", text)
    return _OF_ONE_START.sub("*", text)


def steady_part_of_folder(path: str) -> str:
    """It also leaves out what only may be a time, such as 10-20-30. In an argument, that may be a setting."""
    return re.sub(r"(\d\d[-:_]\d\d[-:_]\d\d|\d{8})[\d_:.-]*", "*", steady_part(path))


def digest(text: str) -> str:
    """It is short on purpose: enough to tell two trainings apart, and too little to confirm a guess."""
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def is_telling(name: str) -> bool:
    """Whether the value of this name may tell two trainings apart, and may be noted."""
    name = name.partition(" ")[0]  # What follows says where the value was found.
    return not (_OF_THE_START.search(name) or is_secret(name))


def is_secret(name: str) -> bool:
    """Such a value gets not even a digest, since it may be short enough to be guessed."""
    return _SECRET.search(name) is not None


def of_variables(names: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """A digest for each environment variable among `names`. A script reads those as it reads arguments."""
    chosen = (name for name in environ.keys() & names if not _OF_THE_LAUNCHER.fullmatch(name))
    return {f"${name}": digest(steady_part(environ[name])) for name in chosen if is_telling(name)}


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
    return float(text) if is_a_fraction else digest(steady_part(text))
