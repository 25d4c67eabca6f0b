"""Looks for a guard or a callback in the training's Python, and for the options that it is given.

Nothing is imported. We parse the file that the launch line names, and the user's own modules that it imports.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import warnings
from pathlib import Path

from preempt._tools.doctor.source import Files, NamedFile

_GUARDS = ("Guard", "PreemptCallback")
_OF_INTEREST = ("mode", "signal", "requeue", "lead_s", "dir", "name", "chain")
_MAX_MODULES = 50
COMPUTED = "$(computed)"
"""The value of an option that is not one constant. Like any unknown word, it has a dollar sign."""


@dataclasses.dataclass
class TrainingCode:
    name: str = ""
    """The file or module, as the launch line names it."""
    is_read: bool = False
    has_guard: bool = False
    uses_lightning: bool = False
    options: dict[str, object] = dataclasses.field(default_factory=dict)


class PythonFiles:
    """Parses each training once, however many lines name it."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._training = functools.cache(self._gather)
        self._module = functools.cache(_parse)

    def read(self, target: list[str], folder: str) -> TrainingCode:
        """`target` is `FILE ...` or `-m MODULE ...`, and `folder` is where the command runs."""
        is_module = target[:1] == ["-m"]
        return self._training("".join(target[1:2] if is_module else target[:1]), is_module, folder)

    def _gather(self, name: str, is_module: bool, folder: str) -> TrainingCode:
        paths = _paths_of(name, "__main__") if is_module else [name]
        found = [file for file in (self.files.find(path, folder) for path in paths) if file][:1]
        code = TrainingCode(name, is_read=bool(found and self._module(found[0])))
        for file in found:
            imports, calls = self._module(file) or ([], [])
            self.files.count(len(imports))
            code.uses_lightning |= any(re.search(r"lightning|^nemo\b", module) for module in imports)
            for callee, call in calls:
                code.has_guard |= callee in _GUARDS
                _add_options(call, code.options)
            roots = {found[0].path.parent, file.path.parent, Path(folder), Path(folder, "src")}
            modules = [
                root / path for root in sorted(roots) for module in imports for path in _paths_of(module)
            ]
            for imported in map(self.files.read, modules):
                if imported and imported not in found and len(found) < _MAX_MODULES:
                    found.append(imported)
        return code


def _paths_of(module: str, in_package: str = "__init__") -> list[str]:
    path = module.strip(".").replace(".", "/")
    return [] if re.match(r"preempt\b|$", path) else [f"{path}.py", f"{path}/{in_package}.py"]


def _parse(file: NamedFile) -> tuple[list[str], list[tuple[str, ast.Call]]] | None:
    """The dotted names that a module imports, and its calls of our classes. None if it is not Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the user's own escape sequences, for example.
            nodes = list(ast.walk(ast.parse(file.text.encode(errors="surrogateescape"))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    imports, ours = [], {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for alias in node.names:
                imports += [module, f"{module}.{alias.name}".strip(".")]
                if re.match(r"preempt\b", imports[-1]):
                    ours[alias.asname or alias.name.partition(".")[0]] = alias.name
    # A subclass of one of our classes counts as a call of it.
    bases = [base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases]
    calls = []
    for call in [
        *(node for node in nodes if isinstance(node, ast.Call)),
        *(ast.Call(base, [], []) for base in bases),
    ]:
        first = call.func
        while isinstance(first, ast.Attribute):
            first = first.value
        if isinstance(first, ast.Name) and first.id in ours:
            calls.append((getattr(call.func, "attr", ours[first.id]), call))
    return list(dict.fromkeys(imports)), [call for call in calls if call[0] in (*_GUARDS, "Config")]


def _add_options(call: ast.Call, options: dict[str, object]) -> None:
    for keyword in call.keywords:
        value: object = COMPUTED
        if isinstance(keyword.value, ast.Constant):
            value = keyword.value.value
        elif isinstance(keyword.value, ast.Attribute) and keyword.value.attr.startswith("SIG"):
            value = keyword.value.attr
        if keyword.arg in _OF_INTEREST and value is not None:
            agrees = options.get(keyword.arg, value) == value
            options[keyword.arg] = value if agrees else COMPUTED
