"""Looks for a guard or a callback in the training's Python code, and for the options that it is given.

Nothing is imported, since that would run the user's code. We parse the file that the launch line names, and
those of the user's own modules that it imports.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from preempt._tools.doctor.files import NamedFile, ScriptFiles

_GUARD_CLASSES = ("Guard", "PreemptCallback")
_CLASSES_WITH_OPTIONS = (*_GUARD_CLASSES, "Config")
_RELEVANT_OPTIONS = ("mode", "signal", "requeue", "lead_s", "dir", "name", "chain")
_LIGHTNING_MODULE = re.compile(r"lightning|^nemo\b")
_MAX_MODULES = 50
_COMPUTED = "$(computed)"
"""The value of an option that is not one constant. Like any other unknown word, it has a dollar sign."""


@dataclasses.dataclass
class TrainingCode:
    """What we have found in the Python code that a launch line runs."""

    name: str = ""
    """The file or module, as the launch line names it."""
    is_read: bool = False
    """Whether we could find and parse that file."""
    has_guard: bool = False
    uses_lightning: bool = False
    options: dict[str, object] = dataclasses.field(default_factory=dict)
    """The relevant options that the code gives to a guard, a callback or a `Config`."""


class _ModuleSummary(NamedTuple):
    """What we need of one Python file."""

    imports: list[str]
    """Dotted names that may be modules. `from a import b` gives both "a" and "a.b"."""
    calls: list[tuple[str, ast.Call]]
    """Each call of one of our classes, with the name of that class."""


class PythonFiles:
    """Reads the code of trainings. It parses each file once, however many lines name it."""

    def __init__(self, files: ScriptFiles) -> None:
        self.files = files
        self._cached_training = functools.cache(self._read_training)
        self._cached_summary = functools.cache(_summarize)

    def read(self, target: list[str], folder: str) -> TrainingCode:
        """Read the code that Python runs in `folder` for `target`, which is `FILE ...` or `-m MODULE ...`."""
        is_module = target[:1] == ["-m"]
        if is_module:
            target = target[1:]
        name = target[0] if target else ""
        return self._cached_training(name, is_module, folder)

    def _read_training(self, name: str, is_module: bool, folder: str) -> TrainingCode:
        """Read the main file, and then the user's modules that it imports, directly or through others."""
        paths = [name]
        if is_module:
            paths = _paths_of(name, file_in_package="__main__")
        candidates = [self.files.find(path, folder) for path in paths]
        main = next((file for file in candidates if file is not None), None)
        if main is None:
            return TrainingCode(name)

        code = TrainingCode(name, is_read=self._cached_summary(main) is not None)
        modules = [main]
        for file in modules:  # The list grows as we go through it.
            summary = self._cached_summary(file)
            if summary is None:
                continue
            self.files.count_text(len(summary.imports))
            _add_summary(code, summary)
            search_path = {main.path.parent, file.path.parent, Path(folder), Path(folder, "src")}
            for imported in self._own_modules(summary.imports, sorted(search_path)):
                if imported not in modules and len(modules) < _MAX_MODULES:
                    modules.append(imported)
        return code

    def _own_modules(self, imports: list[str], search_path: list[Path]) -> list[NamedFile]:
        """Return the files of the imported modules that lie in these folders. Installed packages do not."""
        paths = []
        for folder in search_path:
            for module in imports:
                paths += [folder / path for path in _paths_of(module)]
        files = [self.files.read(path) for path in paths]
        return [file for file in files if file is not None]


def _paths_of(module: str, file_in_package: str = "__init__") -> list[str]:
    """Return the two relative paths that a module's file may have. Our own package is never read."""
    path = module.strip(".").replace(".", "/")
    if not path or _is_ours(path):
        return []
    return [f"{path}.py", f"{path}/{file_in_package}.py"]


def _is_ours(module: str) -> bool:
    """Return whether a dotted name or a path begins with the name of our own package."""
    return re.match(r"preempt\b", module) is not None


def _summarize(file: NamedFile) -> _ModuleSummary | None:
    """Parse a file, and return None if it is not valid Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python would warn of the user's escape sequences, for example.
            nodes = list(ast.walk(ast.parse(file.text.encode(errors="surrogateescape"))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None

    imports = []
    our_names = {}  # For each name that the file has imported from us, this has the name that we give it.
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        module = getattr(node, "module", None) or ""
        for alias in node.names:
            full_name = f"{module}.{alias.name}".strip(".")
            imports += [module, full_name]
            if _is_ours(full_name):
                local_name = alias.asname or alias.name.partition(".")[0]
                our_names[local_name] = alias.name
    return _ModuleSummary(list(dict.fromkeys(imports)), _calls_of_our_classes(nodes, our_names))


def _calls_of_our_classes(nodes: list[ast.AST], our_names: dict[str, str]) -> list[tuple[str, ast.Call]]:
    """Return the calls of our classes. `our_names` has the file's names for what it imports from us."""
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        if isinstance(node, ast.ClassDef):  # A subclass of one of our classes counts as a call of it.
            calls += [ast.Call(base, [], []) for base in node.bases]

    found = []
    for call in calls:
        # In `preempt.integrations.lightning.PreemptCallback()`, the first name must be ours, and the last
        # name is the class.
        first = call.func
        while isinstance(first, ast.Attribute):
            first = first.value
        if not isinstance(first, ast.Name) or first.id not in our_names:
            continue
        class_name = our_names[first.id]
        if isinstance(call.func, ast.Attribute):
            class_name = call.func.attr
        if class_name in _CLASSES_WITH_OPTIONS:
            found.append((class_name, call))
    return found


def _add_summary(code: TrainingCode, summary: _ModuleSummary) -> None:
    """Add what one module does to what we know of the whole training."""
    if any(_LIGHTNING_MODULE.search(module) for module in summary.imports):
        code.uses_lightning = True
    for class_name, call in summary.calls:
        if class_name in _GUARD_CLASSES:
            code.has_guard = True
        for keyword in call.keywords:
            value = _value_of(keyword.value)
            if keyword.arg not in _RELEVANT_OPTIONS or value is None:
                continue
            # If two calls give different values, we cannot tell which of them this job uses.
            if code.options.get(keyword.arg, value) != value:
                value = _COMPUTED
            code.options[keyword.arg] = value


def _value_of(argument: ast.expr) -> object:
    """Return the value of a constant, the name of a signal such as `signal.SIGUSR1`, or else `_COMPUTED`."""
    if isinstance(argument, ast.Constant):
        return argument.value
    if isinstance(argument, ast.Attribute) and argument.attr.startswith("SIG"):
        return argument.attr
    return _COMPUTED
