"""Reads the options that the training's own Python file gives its guard or callback. Nothing is imported."""

from __future__ import annotations

import ast
import dataclasses
import re
import warnings

from preempt._doctor.launch import Launch
from preempt._doctor.source import Files

_TAKE_OPTIONS = re.compile(r"(\w+\.)*(Guard|PreemptCallback)|preempt\.Config")
_OF_INTEREST = ("mode", "signal", "requeue", "lead_s", "dir", "name", "chain")


@dataclasses.dataclass(frozen=True)
class TrainingCode:
    file: str | None = None
    """None if it was not found."""
    options: dict[str, object] = dataclasses.field(default_factory=dict)
    computed: frozenset[str] = frozenset()
    """The options that it sets to something other than one constant."""
    leaves_signals_to_lightning: bool = False
    reads_task_id: bool = False


def read(launch: Launch, files: Files) -> TrainingCode:
    names = [word for word in launch.arguments if word.endswith(".py")][:1]
    for module in launch.arguments[:1]:
        names += [f"{module.replace('.', '/')}{end}" for end in (".py", "/__main__.py")]
    name, text = next(((name, text) for name in names if (text := files.read(name))), (None, ""))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the user's own escape sequences, for example.
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return TrainingCode()
    calls = [(ast.unparse(node.func), node) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    options: dict[str, object] = {}
    computed = set()
    for keyword in (
        word for callee, call in calls if _TAKE_OPTIONS.fullmatch(callee) for word in call.keywords
    ):
        if keyword.arg not in _OF_INTEREST:
            continue
        if isinstance(keyword.value, ast.Constant):
            value = keyword.value.value
        else:
            value = re.sub(r"^signal\.(?=SIG\w+$)", "", ast.unparse(keyword.value))
            if not value.startswith("SIG"):
                computed.add(keyword.arg)
        if value is not None and options.setdefault(keyword.arg, value) != value:
            computed.add(keyword.arg)
    uses_lightning = re.search(
        r"(?m)^\s*(import|from) (pytorch_lightning|lightning|[\w.]+\.lightning)\b", text
    )
    return TrainingCode(
        name,
        {option: value for option, value in options.items() if option not in computed},
        frozenset(computed),
        bool(uses_lightning) and all(callee not in ("signal.signal", "signal") for callee, _ in calls),
        "SLURM_ARRAY_TASK_ID" in text,
    )
