"""Lists the script's state that no tracked object holds, for tools that compare two runs step by step.

This uses the same search as the guard's baseline, with other rules. It also runs if the guard saves only the
named objects, and it includes what the script has told the guard to ignore. The search is made anew at each
step, and does not ask what has changed, because a resumed script's own baseline may be wrong already.

To keep this cheap, large arrays and long containers are only sampled. Loaders and datasets are left out,
since their batches tell more. The variables that each step makes anew are left out too, and so are readings
of a clock.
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

from preempt._checkpoint.encoding.tree import Keys
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._script.introspection import objects, scopes, source
from preempt._script.introspection.objects import CONTAINERS, Category, is_a
from preempt._script.introspection.scopes import GIVEN, Scope
from preempt._script.script import Script
from preempt._script.state import checksums
from preempt._script.state.baseline import SHORT_CONTAINER, ObjectNode, spell, variable_of
from preempt._script.state.rules import Choice, Rules
from preempt._script.state.variables import Variables

_MOST_FINDINGS = 2000
_SAMPLES = 16
_SAMPLE_DEPTH = 3
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|shadow)(?![a-z])|MovingAverage|AveragedModel|EMA|Ema(?![a-z])")
"""Matches the names of variables and classes that hold a moving average of the weights."""
_CALLS_THAT_KEEP_A_TIME = ("int", "round", "float", "str", "divmod", "min", "max", "timedelta")


@dataclasses.dataclass(frozen=True)
class FoundState:
    """One piece of the script's state."""

    name: str
    """Its name as the user would write it, such as `meter.total`."""
    variable: str
    """The beginning of `name` that the user would give to `resume()`, such as `meter`."""
    kind: str
    """One of model, copy, average, weights, optimizer, scheduler, scaler, generator and variable."""
    state: Any
    """Its value, or a sample of a large value."""
    is_ignored: bool
    """Whether the script has marked it with `preempt.ignore`."""


class _ShallowRules(Rules):
    """Rules for a search that looks only into ordinary objects and short containers."""

    def leaves_out(self, key: Any, obj: Any) -> bool:
        """The search still notes the place of such an object, and `Inspection` reads it by itself."""
        category = objects.category_of(obj)
        if category in CONTAINERS:
            return len(obj) > SHORT_CONTAINER
        if category is not Category.OBJECT or is_a(obj, (torch.optim.Optimizer, *objects.DATA)):
            return True
        return super().leaves_out(key, obj)


class Inspection:
    """The script's untracked state at this moment. Creating it does the search.

    Make it on the training thread, after `resume()`. It calls no collective.
    """

    def __init__(self, script: Script, tracked: Tracked) -> None:
        self.findings: list[FoundState] = []
        search = script.search
        self.guard_saves_variables = search is not None
        self._ignored = Choice(script.given.ignored)
        self._tracked_ids = set(map(id, tracked.objects().values()))
        self._rules = _ShallowRules(tracked=list(tracked.items.values()))
        if search is None:
            given = Scope(GIVEN, {**tracked.objects(), **script.given.ordinary})
        else:
            given = search.scopes()[GIVEN]
            self._rules.opened = search.rules.opened
            self._rules.loaders = search.rules.loaders

        # The script's own variables come first, so that an object is known by the name that it has there.
        self._baseline = Variables(self._rules, {**_lasting_variables(script), GIVEN: given}).baseline
        self._baseline.add_files(script.position.stack())
        self._times = {name for file in self._baseline.sources() for name in _times_in(file)}
        self._optimized = self._weights_of_optimizers()
        self._listed_arrays: set[int] = set()
        """The ids of the arrays that we have met, so that none is part of two findings."""
        self._names: set[str] = set()
        self._pending: deque[tuple[Keys, Any, bool]] = deque()
        """The arguments for `_list`."""
        with self._rules.searching():
            self._list_all()

    def weights(self) -> list[torch.Tensor]:
        """All tensors that can be trained, whether they are tracked or not."""
        tracked = [weight for item in self._rules.tracked for _, weight in item.weights()]
        found = [obj for obj in self._baseline.objects.values() if is_a(obj, torch.nn.Parameter)]
        by_id = {id(weight): weight for weight in (*tracked, *found, *self._optimized.values())}
        return [weight for weight in by_id.values() if checksums.size_of(weight) > 0]

    def _weights_of_optimizers(self) -> dict[int, torch.Tensor]:
        """The tensors that any of the script's optimizers trains, by id."""
        found = {}
        for obj in self._baseline.objects.values():
            if is_a(obj, torch.optim.Optimizer):
                found.update({id(weight): weight for group in obj.param_groups for weight in group["params"]})
        return found

    def _list_all(self) -> None:
        """Go through the baseline breadth first, so the limit drops only what lies deep inside objects."""
        for root in self._baseline.roots.values():
            self._queue_entries(root, is_ignored=False)
        while self._pending and len(self.findings) < _MOST_FINDINGS:
            with contextlib.suppress(Exception):  # The user's `state_dict()` may not work at this moment.
                self._list(*self._pending.popleft())

    def _queue_entries(self, node: ObjectNode, *, is_ignored: bool) -> None:
        # torch's layers have many settings, and training hardly ever changes them.
        is_torch_layer = issubclass(node.cls, torch.nn.Module) and node.cls.__module__.startswith("torch.")
        for key, entry in node.entries.items():
            path = (*node.path, key)
            if type(entry) is ObjectNode:
                is_listed_elsewhere = entry.path != path
                if is_listed_elsewhere or entry.is_tracked:
                    continue
                obj = self._baseline.objects[entry]
            elif is_torch_layer or key == "training" or key in self._times:
                continue
            else:
                obj = entry
            self._pending.append((path, entry, is_ignored or self._ignored.has(key, obj)))

    def _list(self, path: Keys, entry: Any, is_ignored: bool) -> None:
        """Add a finding for one entry of the baseline, or queue its parts."""
        if type(entry) is not ObjectNode:
            self._add(path, "variable", _sample(entry), is_ignored)
            return
        obj = self._baseline.objects[entry]
        if is_a(obj, objects.DATA) or self._rules.is_loader(obj):
            return

        kind = _kind_of_training_part(obj)
        if kind is not None:
            if not self._is_tracked(obj):
                self._add(path, kind, _state_of_training_part(obj), is_ignored)
            return
        if is_a(obj, torch.nn.Module):
            self._list_module(path, obj, is_ignored)
            self._queue_entries(entry, is_ignored=is_ignored)
            return

        category = objects.category_of(obj)  # The node says `HANDLE` for all that the search left out.
        if category is Category.ARRAY:
            self._list_array(path, obj, is_ignored)
        elif category is Category.GENERATOR:
            self._add(path, "generator", obj, is_ignored)
        elif category is Category.STATEFUL:
            self._add(path, "variable", obj.state_dict(), is_ignored)
        elif category in CONTAINERS and _is_compared_whole(entry, obj):
            self._add(path, "variable", _sample(obj), is_ignored)
        else:
            self._queue_entries(entry, is_ignored=is_ignored)

    def _is_tracked(self, part: Any) -> bool:
        """Whether this optimizer, scheduler or scaler is saved as a tracked object."""
        if id(part) in self._tracked_ids:
            return True
        if not is_a(part, torch.optim.Optimizer):
            return False
        # An optimizer may also be inside the `state_dict` of a tracked object.
        return any(map(self._rules.is_tracked, (part.state, *part.state.values())))

    def _list_module(self, path: Keys, module: Any, is_ignored: bool) -> None:
        # We do not call `state_dict()`, since that may be a collective.
        tensors = itertools.chain(module.named_parameters(), _persistent_buffers(module))
        state = {key: tensor for key, tensor in tensors if self._claim(tensor)}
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
        if not self._claim(array):
            return
        if id(array) in self._optimized:
            self._add(path, "weights", array, is_ignored)
        else:
            self._add(path, "variable", _sample_of_array(array), is_ignored)

    def _claim(self, array: Any) -> bool:
        """Reserve an array for a finding. False if a tracked object or an earlier finding has it."""
        if id(array) in self._listed_arrays:
            return False
        self._listed_arrays.add(id(array))
        return not self._rules.is_tracked(array)

    def _add(self, path: Keys, kind: str, state: Any, is_ignored: bool) -> None:
        name = spell(path)
        if name in self._names:  # Another function has a variable of this name.
            name = f"{path[0]}.{name}"
        self._names.add(name)
        variable = spell(variable_of(path)) if kind == "variable" else name
        self.findings.append(FoundState(name, variable, kind, state, is_ignored))


def _lasting_variables(script: Script) -> dict[str, Scope]:
    """The scopes of the running functions and of their modules, without what each step makes anew."""
    running = scopes.of_frames(script.position.stack())
    if not script.has_frames:  # The script waits in one call of its trainer, and takes no step itself.
        return running
    return {name: scope.without_temporaries() for name, scope in running.items()}


def _kind_of_training_part(obj: Any) -> str | None:
    if is_a(obj, torch.optim.Optimizer):
        return "optimizer"
    if is_a(obj, torch.optim.lr_scheduler.LRScheduler):
        return "scheduler"
    if is_a(obj, torch.amp.GradScaler):
        return "scaler"
    return None


def _state_of_training_part(part: Any) -> dict[str, Any]:
    if is_a(part, torch.optim.Optimizer):
        return torch.optim.Optimizer.state_dict(part)  # The method of a subclass may be a collective.
    # A scheduler that the script builds again from `last_epoch` is right, though its `_step_count` differs.
    return {key: value for key, value in part.state_dict().items() if key != "_step_count"}


def _persistent_buffers(module: Any) -> list[tuple[str, torch.Tensor]]:
    """The buffers that the module's `state_dict` would have."""
    found = []
    for key, buffer in module.named_buffers():
        owner, _, name = key.rpartition(".")
        if name not in vars(module.get_submodule(owner))["_non_persistent_buffers_set"]:
            found.append((key, buffer))
    return found


def _is_compared_whole(node: ObjectNode, container: Any) -> bool:
    """Whether a container is one finding.

    A short dict with plain keys is not, and neither is a short list of objects. Their items have useful
    names.
    """
    if node.category is Category.MAPPING and node.length is None:
        return False
    is_long = node.category is Category.HANDLE
    if is_long or is_a(container, (dict, set, frozenset)):
        return True
    return not any(objects.category_of(item) is Category.OBJECT for item in container)


# Samples. Each is a deque, so that a tool takes it for one value and does not name each of its items.


def _sample(obj: Any, depth: int = _SAMPLE_DEPTH) -> Any:
    """A small value that stands for `obj`, which may be the whole dataset. None if we cannot read it."""
    category = objects.category_of(obj)
    if is_a(obj, (str, bytes, bytearray)) and len(obj) > checksums.SMALL_BYTES:
        return deque([len(obj), repr(obj[:: len(obj) // _SAMPLES])])
    if category is Category.ARRAY:
        return _sample_of_array(obj)
    is_container = category in CONTAINERS or type(obj) is tuple
    if not is_container and category in (Category.VALUE, Category.GENERATOR):
        return obj
    if depth == 0:
        return None
    if is_container:
        return _sample_of_container(obj, depth)
    if category is Category.OBJECT and not is_a(obj, (*objects.DATA, *objects.CODE)):
        return _sample_of_container(objects.entries(obj), depth)
    return None


def _sample_of_container(container: Any, depth: int) -> deque[Any]:
    if is_a(container, (set, frozenset)):  # The order of its items differs between processes.
        is_readable = len(container) <= SHORT_CONTAINER and objects.all_atoms(container)
        return deque([len(container), frozenset(container) if is_readable else None])
    items = objects.items(container)
    if len(container) > SHORT_CONTAINER:
        items = [*items[:: len(items) // _SAMPLES], items[-1]]
    return deque([len(container), *(_sample(item, depth - 1) for item in items)])


def _sample_of_array(array: Any) -> Any:
    if checksums.size_of(array) <= checksums.SMALL_BYTES:
        return array
    checksum = checksums.of_array(array, whole=False)
    if not isinstance(checksum, tuple):
        return None
    # We keep the shape and the digest. A tensor's count of writes would differ in a resumed script.
    return deque(checksum[-2:])


@functools.lru_cache(maxsize=256)
def _times_in(file: source.SourceFile) -> frozenset[str]:
    """The names that hold a reading of a clock, or a number that is worked out from one."""
    assignments = [(name, value) for name, values in file.origins.items() for value in values]
    for node in file.nodes:
        if isinstance(node, ast.AugAssign):
            assignments.append((source.last_name(node.target), node.value))
    found = set(file.clocks)
    while True:  # One time may be worked out from another, so repeat until nothing is added.
        more = {name for name, value in assignments if name and _is_a_time(value, found)}
        if more <= found:
            return frozenset(found)
        found |= more


def _is_a_time(node: ast.expr, known: set[str]) -> bool:
    """Whether the expression is a point in time, a duration or a rate."""
    if isinstance(node, ast.BinOp):
        return _is_a_time(node.left, known) or _is_a_time(node.right, known)
    if isinstance(node, ast.Call) and source.last_name(node) in _CALLS_THAT_KEEP_A_TIME:
        return any(_is_a_time(argument, known) for argument in node.args)
    return source.reads_a_clock(node, known)
