"""The plain values around a guard, which tell one training of a script from another.

They come in two kinds. *Arguments* are what a person has chosen: the arguments of the functions that lead to
the guard, the variables of the loops around it, configs, and constants.
All other numbers and texts are *variables*, which may also hold a result or a counter.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from preempt._script import frames, source
from preempt._script.objects import ATOMS, attributes, is_a, namespace_of

_MOST_VALUES, _MOST_ITEMS, _MOST_DEPTH = 300, 8, 6
_CONFIG = re.compile(
    r"(.*[._])?(args|cfg|conf|config|flags|hparams|opts?|options|params|settings)", re.IGNORECASE
)
_OMEGACONF_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)")
_DRAWING = {"randint", "randrange", "getrandbits", "integers", "urandom", "randbits", "getpid", "time", "now"}


@dataclasses.dataclass
class Surroundings:
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    texts: set[str] = dataclasses.field(default_factory=set)
    """Those in the source, among which are the names of the environment variables that it reads."""


def around_the_guard() -> Surroundings:
    """Reads all of the user's frames that lead here."""
    found = Surroundings()
    for frame in reversed(frames.user_frames()):
        file = source.read(source.filename_of(frame))
        chosen = {*argument_names(frame), *_loop_variables(file, frame.f_lineno or 0), *file.constants}
        for name, value in _variables(frame).items():
            if name.startswith("__"):
                continue
            if _CONFIG.fullmatch(name):
                chosen.add(name)
                value = _settings_of(value)
            if name in chosen or _is_plain(value) or _is_a_config(value):
                values = plain_values(name, value)
                steady = (path for path in values if path.rpartition(".")[2] not in file.clocks)
                kind = found.arguments if name in chosen else found.variables
                kind.update({label(path, frame): values[path] for path in steady})
                if is_a(value, dict):
                    found.variables[label(f"{name}.keys()", frame)] = sorted(values)
        found.texts |= _texts_in(file)
    for value in found.arguments.values():
        if type(value) is str:
            found.texts.update(_OMEGACONF_VARIABLE.findall(value))
    return found


def _settings_of(config: Any) -> Any:
    """A config may also be a class, a module or another object of the user's."""
    is_a_namespace = is_a(config, (type, ModuleType))
    if is_a(config, dict) or not frames.is_users(namespace_of(config if is_a_namespace else type(config))):
        return config
    entries = vars(config) if is_a_namespace else attributes(config)
    return {name: value for name, value in entries.items() if not name.startswith("__")}


def _variables(frame: FrameType) -> dict[str, Any]:
    """In a method, the attributes of the user's object count as well."""
    found = frames.variables(frame)
    owner = found.get("self")
    if frames.is_users(namespace_of(type(owner))):
        found |= {f"self.{name}": value for name, value in attributes(owner).items()}
    return found


def label(name: str, frame: FrameType) -> str:
    """Names a variable, in a way that holds if the script is edited."""
    return f"{name} in {frame.f_code.co_name}()" if frames.is_function(frame) else name


def lines_that_lead_here() -> list[str]:
    """Innermost first. We take their text, since their numbers change when the script is edited."""
    found = []
    for frame in frames.user_frames():
        above = source.read(source.filename_of(frame)).lines[: frame.f_lineno]
        found += [f"{line} ({above.count(line)})" for line in above[-1:]]
    return found


def argument_names(frame: FrameType) -> list[str]:
    found = inspect.getargs(frame.f_code)
    return [name for name in (*found.args, found.varargs, found.varkw) if name and name != "self"]


def read_by_methods(owner: object) -> dict[str, Any]:
    """The global and enclosing variables that the user's methods of an object read."""
    found: dict[str, Any] = {}
    for cls in type(owner).__mro__:
        for method in vars(cls).values() if frames.is_users(namespace_of(cls)) else ():
            with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable has no value.
                variables = inspect.getclosurevars(method)
                found |= {**variables.globals, **variables.nonlocals}
    return found


def source_has(*names: str) -> bool:
    """Whether a file of the frames that lead here uses one of these names."""
    return any(not file.all_names.isdisjoint(names) for file in _files())


def draws_its_seed() -> bool:
    """Whether the script seeds with a random number or the time, so that each start has another seed."""
    return any(map(_draws_its_seed, _files()))


def plain_values(name: str, container: Any) -> dict[str, Any]:
    """The numbers and texts in a config, by their paths."""
    found = {path: _as_plain(value) for path, value, _holder, _key in leaves(name, container)}
    return {path: value for path, value in found.items() if _is_plain(value)}


def leaves(name: str, container: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """For each value in a config: its path, the value, the mapping that holds it, and its key there."""

    def walk(path: str, node: Any, holder: Any, key: Any, depth: int) -> Iterator[tuple[str, Any, Any, Any]]:
        mapping, items = _entries(node)
        if items is None or depth > _MOST_DEPTH:
            yield path, node, holder, key
            return
        for inner_key, value in items:
            if type(inner_key) is int or (type(inner_key) is str and len(inner_key) < 40):
                inner_path = f"{path}.{inner_key}" if path else str(inner_key)
                yield from walk(inner_path, value, mapping, inner_key, depth + 1)

    return itertools.islice(walk(name, container, None, None, 0), _MOST_VALUES)


def _entries(node: Any) -> tuple[Any, list[tuple[Any, Any]] | None]:
    """The mapping through which a config is changed, and its items. None for anything else."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and is_a(node, omegaconf.DictConfig):
        return node, list(node.items_ex(resolve=False))  # A resolver may draw random numbers.
    if _is_a_config(node):
        node = getattr(node, "__dict__", {})
    if is_a(node, dict):  # Other mappings may read their values from the disk.
        return node, list(itertools.islice(dict.items(node), _MOST_VALUES))
    if type(node) in (list, tuple) and len(node) <= _MOST_ITEMS and not _is_plain(node):
        return None, list(enumerate(node))
    return None, None


def _is_a_config(value: Any) -> bool:
    return is_a(value, (argparse.Namespace, SimpleNamespace)) or dataclasses.is_dataclass(type(value))


def _as_plain(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and is_a(value, omegaconf.ListConfig):
        return str(value)
    if is_a(value, np.generic):
        return value.item()
    if is_a(value, enum.Enum):
        return value.name
    return str(value) if is_a(value, PurePath) else value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):  # A longer one is a history, and no setting.
        return len(value) <= _MOST_ITEMS and all(type(item) in ATOMS for item in value)
    return type(value) in ATOMS or is_a(value, (np.generic, PurePath, enum.Enum))


def _files() -> set[source.SourceFile]:
    return {source.read(source.filename_of(frame)) for frame in frames.user_frames()}


@functools.lru_cache(maxsize=256)
def _loop_variables(file: source.SourceFile, line: int) -> set[str]:
    """Those of the loops and comprehensions around a line."""
    targets = []
    for node in file.nodes:
        if isinstance(node, ast.For) and source.spans(node, line):
            targets.append(node.target)
        elif isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp) and source.spans(node, line):
            targets += [each.target for each in node.generators]
    return {name for target in targets for name in source.assigned_names(target)}


@functools.lru_cache(maxsize=256)
def _texts_in(file: source.SourceFile) -> frozenset[str]:
    return frozenset(
        node.value for node in file.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )


@functools.lru_cache(maxsize=256)
def _draws_its_seed(file: source.SourceFile) -> bool:
    values = [each for call in file.calls if "seed" in source.last_name(call) for each in call.args]
    values += [each for name, origins in file.origins.items() if "seed" in name.lower() for each in origins]
    followed: set[str] = set()
    for value in values:
        if not _DRAWING.isdisjoint(map(source.last_name, source.calls([value]))):
            return True
        for name in source.names(value) - followed:
            followed.add(name)
            values += file.origins.get(name, ())
    return False
