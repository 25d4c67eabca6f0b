"""Lists the script's state that no tracked object holds, for tools that compare two runs step by step.

The search is the one that the guard makes for its baseline, with other rules. It also runs if the guard saves
only what is named, and it takes in what the script has told the guard to ignore. It is made anew at each step
and does not ask what has changed, because a resumed script's own baseline may be wrong already.

So that this stays cheap, large arrays and long containers are only sampled. Loaders and datasets are left
out, since their batches tell more. So are the variables that each step makes anew, and readings of a clock.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import itertools
import re
from collections import deque
from typing import Any

import torch

from preempt._checkpoint.state import Tracked
from preempt._checkpoint.tree import Keys
from preempt._script import fingerprints, objects, scopes, source
from preempt._script.baseline import NARROW, ObjectNode, spell
from preempt._script.objects import Category, is_a
from preempt._script.rules import Choice, Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.script import Script
from preempt._script.variables import Variables

_MOST_FINDINGS = 2000
_SAMPLES = 16
_SAMPLE_DEPTH = 3
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow)(?![a-z])|MovingAverage|AveragedModel|EMA|Ema(?![a-z])")
_CONTAINERS = (Category.MAPPING, Category.SEQUENCE, Category.TUPLE)
_KEEP_A_TIME = ("int", "round", "float", "str", "divmod", "min", "max", "timedelta")


@dataclasses.dataclass(frozen=True)
class FoundState:
    name: str
    """As the user would write it: `meter.total`."""
    variable: str
    """The beginning of `name`, which the user would give to `resume()`: `meter`."""
    kind: str
    """One of model, copy, average, weights, optimizer, scheduler, scaler, generator and variable."""
    state: Any
    is_ignored: bool
    """The script has marked it with `preempt.ignore`."""


class _ShallowRules(Rules):
    def leaves_out(self, key: Any, obj: Any) -> bool:
        """The search notes such an object's place, but does not look into it."""
        category = objects.category_of(obj)
        if category in _CONTAINERS:
            return len(obj) > NARROW
        is_read_by_us = category is not Category.OBJECT or is_a(obj, torch.optim.Optimizer)
        return is_read_by_us or is_a(obj, objects.DATA) or super().leaves_out(key, obj)


class Inspection:
    """Making one does the search. Make it on the training thread, after `resume()`. It is no collective."""

    def __init__(self, script: Script, tracked: Tracked) -> None:
        self.findings: list[FoundState] = []
        search, given = script.search, script.given
        self.guard_saves_variables = search is not None
        self._ignored = Choice(given.ignored)
        self._tracked = set(map(id, tracked.objects().values()))
        self._rules = _ShallowRules(tracked=list(tracked.items.values()))
        roots = Scope(GIVEN, {**tracked.objects(), **given.ordinary})
        if search is not None:
            roots = search.scopes()[GIVEN]
            self._rules.opened, self._rules.loaders = search.rules.opened, search.rules.loaders
        # The script's own variables come first, so that an object is known by the name that it has there.
        self._baseline = Variables(self._rules, {**_lasting_variables(script), GIVEN: roots}).baseline
        self._baseline.add_files(script.position.stack())
        self._times = set[str]().union(*map(_times_in, self._baseline.sources()))
        self._optimized = {id(weight): weight for weight in self._weights_of_optimizers()}
        self._listed: set[int] = set()
        """The ids of the tensors that are part of a finding."""
        self._names: set[str] = set()
        self._pending: deque[tuple[Keys, Any, bool]] = deque()
        with self._rules.looking():
            self._list_all()

    def weights(self) -> list[torch.Tensor]:
        """All that can be trained, whether it is tracked or not."""
        tracked = (weight for item in self._rules.tracked for _, weight in item.weights())
        found = (obj for obj in self._baseline.objects.values() if is_a(obj, torch.nn.Parameter))
        weights = {id(each): each for each in itertools.chain(tracked, found, self._optimized.values())}
        return [each for each in weights.values() if fingerprints.size_of(each)]

    def _weights_of_optimizers(self) -> list[torch.Tensor]:
        found = self._baseline.objects.values()
        optimizers = (obj for obj in found if is_a(obj, torch.optim.Optimizer))
        return [weight for each in optimizers for group in each.param_groups for weight in group["params"]]

    def _list_all(self) -> None:
        """Nearer things come first, so the limit drops only what lies deep inside other objects."""
        for root in self._baseline.roots.values():
            self._queue_entries(root, is_ignored=False)
        while self._pending and len(self.findings) < _MOST_FINDINGS:
            with contextlib.suppress(Exception):  # The user's state_dict() may not work at this moment.
                self._list(*self._pending.popleft())

    def _queue_entries(self, node: ObjectNode, *, is_ignored: bool) -> None:
        # The settings of a library's layers are many, and training hardly ever changes them.
        is_library_layer = issubclass(node.cls, torch.nn.Module) and node.cls.__module__.startswith("torch.")
        for key, entry in node.entries.items():
            path = (*node.path, key)
            if type(entry) is ObjectNode:
                is_wanted = entry.path == path and not entry.is_held  # Else it has a shorter name.
                obj = self._baseline.objects[entry]
            else:
                is_wanted = not is_library_layer and key != "training" and key not in self._times
                obj = entry
            if is_wanted:
                self._pending.append((path, entry, is_ignored or self._ignored.has(key, obj)))

    def _list(self, path: Keys, entry: Any, is_ignored: bool) -> None:
        if type(entry) is not ObjectNode:
            return self._add(path, "variable", _sample(entry), is_ignored)
        obj = self._baseline.objects[entry]
        if is_a(obj, objects.DATA) or self._rules.is_loader(obj):
            return
        part = _training_part(obj)
        if part is not None:
            if not self._is_tracked(obj):
                self._add(path, part, _state_of_part(obj), is_ignored)
        elif is_a(obj, torch.nn.Module):
            self._list_module(path, obj, is_ignored)
            self._queue_entries(entry, is_ignored=is_ignored)
        elif objects.category_of(obj) is Category.ARRAY:
            self._list_array(path, obj, is_ignored)
        elif objects.category_of(obj) is Category.GENERATOR:
            self._add(path, "generator", obj, is_ignored)
        elif objects.category_of(obj) is Category.STATEFUL:
            self._add(path, "variable", obj.state_dict(), is_ignored)
        elif objects.category_of(obj) in _CONTAINERS and _is_compared_whole(entry, obj):
            self._add(path, "variable", _sample(obj), is_ignored)
        else:
            self._queue_entries(entry, is_ignored=is_ignored)

    def _is_tracked(self, part: Any) -> bool:
        """An optimizer is also tracked if it is inside the `state_dict` of a tracked object."""
        if id(part) in self._tracked or not is_a(part, torch.optim.Optimizer):
            return id(part) in self._tracked
        return any(map(self._rules.holds, (part.state, *part.state.values())))

    def _list_module(self, path: Keys, module: Any, is_ignored: bool) -> None:
        # We do not call state_dict(), since that may be a collective.
        tensors = itertools.chain(module.named_parameters(), _persistent_buffers(module))
        state = {key: tensor for key, tensor in tensors if self._is_new(tensor)}
        if not state:
            return
        if _AVERAGE.search(f"{spell(path)} {type(module).__name__}"):
            kind = "average"
        elif not self._optimized or any(id(tensor) in self._optimized for tensor in state.values()):
            kind = "model"
        else:
            kind = "copy"
        self._add(path, kind, state, is_ignored)

    def _list_array(self, path: Keys, array: Any, is_ignored: bool) -> None:
        if not self._is_new(array):
            return
        if id(array) in self._optimized:
            self._add(path, "weights", array, is_ignored)
        else:
            self._add(path, "variable", _sample_of_array(array), is_ignored)

    def _is_new(self, array: Any) -> bool:
        """Whether neither a tracked object nor a finding has this array. From now on, a finding has it."""
        is_known = id(array) in self._listed or self._rules.holds(array)
        self._listed.add(id(array))
        return not is_known

    def _add(self, path: Keys, kind: str, state: Any, is_ignored: bool) -> None:
        name = spell(path)
        variable = spell(path[:3] if path[1] == "self" else path[:2])
        if name in self._names:  # Another function has a variable of this name.
            name = f"{path[0]}.{name}"
        self._names.add(name)
        self.findings.append(
            FoundState(name, variable if kind == "variable" else name, kind, state, is_ignored)
        )


def _lasting_variables(script: Script) -> dict[str, Scope]:
    """Those of the running functions and of their modules, without the ones that each step makes anew."""
    running = scopes.of_frames(script.position.stack())
    if not script.has_frames:  # The script waits in one call of its trainer, and takes no step itself.
        return running
    return {name: scope.left() for name, scope in running.items()}


def _training_part(obj: Any) -> str | None:
    if is_a(obj, torch.optim.Optimizer):
        return "optimizer"
    if is_a(obj, torch.optim.lr_scheduler.LRScheduler):
        return "scheduler"
    return "scaler" if is_a(obj, torch.amp.GradScaler) else None


def _state_of_part(part: Any) -> dict[str, Any]:
    if is_a(part, torch.optim.Optimizer):
        return torch.optim.Optimizer.state_dict(part)  # That of a subclass may be a collective.
    # A scheduler that the script builds again from `last_epoch` is right, though its `_step_count` differs.
    return {key: value for key, value in part.state_dict().items() if key != "_step_count"}


def _persistent_buffers(module: Any) -> list[tuple[str, torch.Tensor]]:
    found = []
    for key, buffer in module.named_buffers():
        owner, _, name = key.rpartition(".")
        if name not in vars(module.get_submodule(owner))["_non_persistent_buffers_set"]:
            found.append((key, buffer))
    return found


def _is_compared_whole(node: ObjectNode, container: Any) -> bool:
    """False for a short dict with plain keys, and for a short list of objects. Their items have names."""
    if node.category is Category.MAPPING and node.length is None:
        return False
    if node.category is Category.HANDLE or is_a(container, (dict, set, frozenset)):
        return True
    return not any(objects.category_of(item) is Category.OBJECT for item in container)


def _sample(obj: Any, depth: int = _SAMPLE_DEPTH) -> Any:
    """A small value that stands for `obj`, which may be the whole dataset. None if we cannot read it."""
    category = objects.category_of(obj)
    if is_a(obj, (str, bytes, bytearray)) and len(obj) > fingerprints.SMALL_BYTES:
        return deque([len(obj), repr(obj[:: len(obj) // _SAMPLES])])
    if category is Category.ARRAY:
        return _sample_of_array(obj)
    if category in _CONTAINERS or type(obj) is tuple:
        return _sample_of_container(obj, depth) if depth else None
    if category is Category.OBJECT and not is_a(obj, (*objects.DATA, *objects.CODE)):
        return _sample_of_container(objects.entries(obj), depth) if depth else None
    return obj if category in (Category.VALUE, Category.GENERATOR) else None


def _sample_of_container(container: Any, depth: int) -> deque[Any]:
    """The result is a deque, so that a tool takes it for one value and does not name each item."""
    if is_a(container, (set, frozenset)):  # The order of its items differs between processes.
        is_readable = len(container) <= NARROW and objects.all_atoms(container)
        return deque([len(container), frozenset(container) if is_readable else None])
    items = objects.items(container)
    if len(container) > NARROW:
        items = [*items[:: len(items) // _SAMPLES], items[-1]]
    return deque([len(container), *(_sample(item, depth - 1) for item in items)])


def _sample_of_array(array: Any) -> Any:
    if fingerprints.size_of(array) <= fingerprints.SMALL_BYTES:
        return array
    fingerprint = fingerprints.of_array(array, whole=False)
    # A tensor's fingerprint begins with the count of its writes, which a resumed script does not share.
    return deque(fingerprint[-2:]) if isinstance(fingerprint, tuple) else None


@functools.lru_cache(maxsize=256)
def _times_in(file: source.SourceFile) -> frozenset[str]:
    """The names that hold a reading of a clock, or a number that is worked out from one."""
    assignments = [(name, value) for name, values in file.origins.items() for value in values]
    for node in file.nodes:
        if isinstance(node, ast.AugAssign):
            assignments.append((source.last_name(node.target), node.value))
    found = set(file.clocks)
    while True:
        more = {name for name, value in assignments if name and _is_a_time(value, found)}
        if more <= found:
            return frozenset(found)
        found |= more


def _is_a_time(node: ast.expr, known: set[str]) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_a_time(node.left, known) or _is_a_time(node.right, known)
    if isinstance(node, ast.Call) and source.last_name(node) in _KEEP_A_TIME:
        return any(_is_a_time(argument, known) for argument in node.args)
    return source.reads_a_clock(node, known)
