"""Reads the plain values around a guard, which tell one training of a script from another.

The values come in two kinds. *Arguments* are what a person has chosen: the arguments of the functions that
lead to the guard, the variables of the loops around it, configs, and constants. All other numbers and texts
are *variables*. A variable is weaker evidence, since it may also hold a result or a counter.

Like the rest of this package, this runs none of the user's code.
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
from typing import Any, NamedTuple

import numpy as np

from preempt._script.introspection import frames, source
from preempt._script.introspection.objects import (
    ATOMS,
    all_atoms,
    attributes,
    is_a,
    is_users_class,
    namespace_of,
)

_MOST_VALUES = 300
"""For each config."""
_MOST_ITEMS = 8
"""A longer list is a history or data, and no setting."""
_MOST_DEPTH = 6
_LONG_KEY = 40
_CONFIG_NAME = re.compile(
    r"(.*[._])?(args|cfg|conf|config|flags|hparams|opts?|options|params|settings)", re.IGNORECASE
)
_OMEGACONF_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)")
_UNREPEATABLE_CALLS = {
    *("randint", "randrange", "getrandbits", "integers", "urandom", "randbits"),
    *("getpid", "time", "now"),
}
"""A seed that comes from one of these differs from start to start."""


@dataclasses.dataclass
class Surroundings:
    """The plain values around a guard. Their names come from `label`."""

    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    texts: set[str] = dataclasses.field(default_factory=set)
    """The string literals in the source. Among them are the environment variables that it reads."""


class ConfigLeaf(NamedTuple):
    """One value inside a config."""

    path: str
    value: Any
    holder: Any
    """The mapping through which the value can be changed, or None if it is in a list."""
    key: Any
    """Its key in that mapping."""


# The frames that lead to the guard.


def around_the_guard() -> Surroundings:
    """Read the plain values in all of the user's frames that lead here."""
    found = Surroundings()
    for frame in reversed(frames.user_frames()):
        _add_frame(frame, found)
    # A config may name an environment variable that no source file does.
    for value in found.arguments.values():
        if type(value) is str:
            found.texts.update(_OMEGACONF_VARIABLE.findall(value))
    return found


def _add_frame(frame: FrameType, found: Surroundings) -> None:
    file = source.of_frame(frame)
    arguments = {*argument_names(frame), *_loop_variables(file, frames.line_of(frame)), *file.constants}
    for name, value in _variables(frame).items():
        if name.startswith("__"):
            continue
        if _CONFIG_NAME.fullmatch(name):
            value = _settings_of(value)
            group = found.arguments
        elif name in arguments:
            group = found.arguments
        elif _is_plain(value) or _is_a_config(value):
            group = found.variables
        else:
            continue

        values = plain_values(name, value)
        for path, plain in values.items():
            is_clock = path.rpartition(".")[2] in file.clocks
            if not is_clock:
                group[label(path, frame)] = plain
        if is_a(value, dict):
            found.variables[label(f"{name}.keys()", frame)] = sorted(values)
    found.texts |= _texts_in(file)


def _settings_of(config: Any) -> Any:
    """A dict of the settings in a config that is a class, a module or another object of the user's.

    Any other config is returned as it is.
    """
    if is_a(config, dict):
        return config
    is_class_or_module = is_a(config, (type, ModuleType))
    definition = config if is_class_or_module else type(config)
    if not frames.is_users(namespace_of(definition)):
        return config
    entries = vars(config) if is_class_or_module else attributes(config)
    return {name: value for name, value in entries.items() if not name.startswith("__")}


def _variables(frame: FrameType) -> dict[str, Any]:
    """The frame's variables. In a method of the user's class, the attributes of `self` count as well."""
    found = frames.variables(frame)
    owner = found.get("self")
    if is_users_class(type(owner)):
        found |= {f"self.{name}": value for name, value in attributes(owner).items()}
    return found


def label(name: str, frame: FrameType) -> str:
    """The stored name of a variable, such as `lr in main()`. It stays the same if lines are added."""
    if frames.is_function(frame):
        return f"{name} in {frame.f_code.co_name}()"
    return name


def lines_that_lead_here() -> list[str]:
    """The current line of each of the user's frames, innermost first.

    Line numbers change when the script is edited. So a line is named by its text, and by how many lines with
    that text there are up to it.
    """
    found = []
    for frame in frames.user_frames():
        lines = source.of_frame(frame).lines[: frame.f_lineno]
        if lines:
            found.append(f"{lines[-1]} ({lines.count(lines[-1])})")
    return found


def argument_names(frame: FrameType) -> list[str]:
    """The names of the parameters of the frame's function, except for `self`."""
    found = inspect.getargs(frame.f_code)
    return [name for name in (*found.args, found.varargs, found.varkw) if name and name != "self"]


def read_by_methods(owner: object) -> dict[str, Any]:
    """The global and enclosing variables that an object's methods read, as far as they are the user's."""
    found: dict[str, Any] = {}
    for cls in type(owner).__mro__:
        if not is_users_class(cls):
            continue
        for method in vars(cls).values():
            with contextlib.suppress(TypeError, ValueError):  # It is no function, or a variable has no value.
                variables = inspect.getclosurevars(method)
                found |= {**variables.globals, **variables.nonlocals}
    return found


# Configs.


def plain_values(name: str, container: Any) -> dict[str, Any]:
    """The numbers and texts in a config, by their paths. `name` is the beginning of each path."""
    found = {leaf.path: _as_plain(leaf.value) for leaf in leaves(name, container)}
    return {path: value for path, value in found.items() if _is_plain(value)}


def leaves(name: str, container: Any) -> Iterator[ConfigLeaf]:
    """The values inside a config, up to a limit. If it is no config, it is the only leaf itself."""
    return itertools.islice(_leaves_below(ConfigLeaf(name, container, None, None), 0), _MOST_VALUES)


def _leaves_below(node: ConfigLeaf, depth: int) -> Iterator[ConfigLeaf]:
    mapping, items = _entries(node.value)
    if items is None or depth > _MOST_DEPTH:
        yield node
        return
    for key, value in items:
        is_name = type(key) is str and len(key) < _LONG_KEY
        if is_name or type(key) is int:
            path = f"{node.path}.{key}" if node.path else str(key)
            yield from _leaves_below(ConfigLeaf(path, value, mapping, key), depth + 1)


def _entries(node: Any) -> tuple[Any, list[tuple[Any, Any]] | None]:
    """The mapping through which a config can be changed, and the config's items.

    A list has no such mapping. Anything that is no config has no items either.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and is_a(node, omegaconf.DictConfig):
        return node, list(node.items_ex(resolve=False))  # A resolver may draw random numbers.
    if _is_a_config(node):
        node = getattr(node, "__dict__", {})
    if is_a(node, dict):  # Other mappings may read their values from the disk.
        return node, list(itertools.islice(dict.items(node), _MOST_VALUES))
    is_short_list = type(node) in (list, tuple) and len(node) <= _MOST_ITEMS
    if is_short_list and not all_atoms(node):  # A list of atoms, such as `[64, 64]`, is one value.
        return None, list(enumerate(node))
    return None, None


def _is_a_config(value: Any) -> bool:
    """Whether it is a namespace or a dataclass instance."""
    return is_a(value, (argparse.Namespace, SimpleNamespace)) or dataclasses.is_dataclass(type(value))


def _as_plain(value: Any) -> Any:
    """Turn a value into a number or a text that JSON can hold, if there is a simple way."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and is_a(value, omegaconf.ListConfig):
        return str(value)
    if is_a(value, np.generic):
        return value.item()
    if is_a(value, enum.Enum):
        return value.name
    if is_a(value, PurePath):
        return str(value)
    return value


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a text or the like, or a short list of atoms."""
    if type(value) in (list, tuple):
        return len(value) <= _MOST_ITEMS and all_atoms(value)
    return type(value) in ATOMS or is_a(value, (np.generic, PurePath, enum.Enum))


# The source of the frames that lead to the guard.


def source_has(*names: str) -> bool:
    """Whether the file of one of the user's frames uses any of these names."""
    return any(not file.all_names.isdisjoint(names) for file in _files())


def draws_its_seed() -> bool:
    """Whether the script seeds with a random number or the time, so that each start has another seed."""
    return any(map(_draws_its_seed, _files()))


def _files() -> set[source.SourceFile]:
    return {source.of_frame(frame) for frame in frames.user_frames()}


@functools.lru_cache(maxsize=256)
def _loop_variables(file: source.SourceFile, line: int) -> set[str]:
    """The variables of the loops and comprehensions around a line."""
    targets = []
    for node in file.nodes:
        if isinstance(node, ast.For) and source.spans(node, line):
            targets.append(node.target)
        elif isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp) and source.spans(node, line):
            targets += [generator.target for generator in node.generators]
    return {name for target in targets for name in source.assigned_names(target)}


@functools.lru_cache(maxsize=256)
def _texts_in(file: source.SourceFile) -> frozenset[str]:
    constants = [node.value for node in file.nodes if isinstance(node, ast.Constant)]
    return frozenset(value for value in constants if isinstance(value, str))


@functools.lru_cache(maxsize=256)
def _draws_its_seed(file: source.SourceFile) -> bool:
    """Follow each seed in the file back through its assignments, and look for an unrepeatable call."""
    values: list[ast.expr] = []
    for call in file.calls:
        if "seed" in source.last_name(call):
            values += call.args
    for name, origins in file.origins.items():
        if "seed" in name.lower():
            values += origins

    followed: set[str] = set()
    for value in values:  # The list grows as we go.
        if any(source.last_name(call) in _UNREPEATABLE_CALLS for call in source.calls([value])):
            return True
        for name in source.names(value) - followed:
            followed.add(name)
            values += file.origins.get(name, ())
    return False
