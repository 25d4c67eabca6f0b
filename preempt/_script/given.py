"""The objects that the script gives to `resume()`, as far as the checkpoint layer cannot save them alone.

That layer knows modules, optimizers, dicts of plain values, and anything with a `state_dict`. For an ordinary
object, or a list or dict that holds such things, we take out the parts that it knows, and track each of them
under a name of its own. What is left is saved in the same way as the script's variables.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint import codec
from preempt._checkpoint.kinds import Stateful
from preempt._checkpoint.marks import Ignored, PerRank, Pickled
from preempt._checkpoint.state import Tracked
from preempt._script import objects, variables
from preempt._script.baseline import NARROW
from preempt._script.encoding import Snapshot
from preempt._script.objects import Category, is_a
from preempt._script.rules import Choice, Rules
from preempt._script.scopes import GIVEN, Scope
from preempt._script.variables import Variables
from preempt.errors import ConfigError

_DEPTH = 4
_CONTAINERS = (Category.MAPPING, Category.SEQUENCE, Category.TUPLE)


class Extra(Stateful):
    """A part of the checkpoint that only this package reads. Its tensors stay on the host until then."""

    kind = "variables"
    shows_what_it_loaded = False
    open_levels = 2

    def __init__(self, name: str, capture: Callable[[], Any], on_load: Callable[[Any], None]) -> None:
        super().__init__(name, None)
        self._capture, self._on_load = capture, on_load
        self.trained: dict[str, torch.Tensor] = {}

    def get(self) -> Any:
        return self._capture()

    def peek(self) -> Any:
        return {}

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.trained.items())

    def home(self, keys: Any) -> None:
        return None

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self._on_load(saved)


@dataclasses.dataclass
class Given:
    """The arguments of `resume()`, sorted."""

    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)
    ordinary: dict[str, Any] = dataclasses.field(default_factory=dict)
    ignored: dict[str, Any] = dataclasses.field(default_factory=dict)
    pickled: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._variables: Variables | None = None
        self._saved: Snapshot | None = None

    def add(self, name: str, marked: Any) -> None:
        obj = marked.obj if isinstance(marked, PerRank | Ignored | Pickled) else marked
        if isinstance(marked, Ignored):
            self.ignored[name] = obj
        elif isinstance(marked, Pickled):
            self.pickled[name] = obj
            if objects.can_be_refilled(obj):
                self.ordinary[name] = obj
        elif obj is None or _is_stateful(obj) or (is_a(obj, dict) and not _has_objects(obj, _DEPTH)):
            self.stateful[name] = marked
            self.ordinary.update(_metrics(name, obj))
        else:
            _check(name, obj)
            self.ordinary[name] = obj
            self._take_out(name, obj, _DEPTH, PerRank if isinstance(marked, PerRank) else lambda part: part)

    def _take_out(self, name: str, holder: Any, depth: int, mark: Callable[[Any], Any]) -> None:
        for suffix, part in _parts(holder) if depth else ():
            is_known = any(
                getattr(each, "obj", each) is part or each is part for each in self.stateful.values()
            )
            if is_known or is_a(part, objects.DATA):
                continue
            if _is_stateful(part):
                self.stateful[name + suffix] = mark(part)
            else:
                self._take_out(name + suffix, part, depth - 1, mark)

    def track(self) -> Tracked:
        """It takes the baseline of the ordinary objects, so call it before anything is loaded."""
        tracked = Tracked(self.stateful)
        if self.ordinary:
            rules = Rules(Choice(self.ignored), Choice(self.pickled), list(tracked.items.values()))
            self._variables = Variables(rules, self._scopes(), follow_modules=False)
            tracked.add_extra(Extra("the given objects", self._capture, self._load))
        return tracked

    def rules_for_the_rest(self, tracked: Tracked) -> Rules:
        """For the search among the script's variables, which leaves out what is given here."""
        saved = [obj for name, obj in self.ordinary.items() if name not in self.pickled]
        return Rules(Choice(self.ignored), Choice(self.pickled), list(tracked.items.values()), saved)

    def _scopes(self) -> dict[str, Scope]:
        return {GIVEN: Scope(GIVEN, dict(self.ordinary))}

    def _capture(self) -> Any:
        assert self._variables is not None
        encoding = self._variables.capture(self._scopes())
        if encoding.unsavable:
            raise ConfigError(variables.refusal(encoding.unsavable))
        return variables.to_state(encoding.snapshot, {})

    def _load(self, saved: Any) -> None:
        self._saved = variables.from_state(saved)[0]
        self.put_back()

    def put_back(self) -> None:
        """Make the ordinary objects equal to the checkpoint, also once more."""
        if self._variables is not None and self._saved is not None:
            self._variables.restore(self._saved, self._scopes(), last=True)

    def let_go(self) -> None:
        self._saved = None
        if self._variables is not None:
            self._variables.let_go()


def sort(arguments: Mapping[str, Any]) -> Given:
    given = Given()
    # Those with a name of the user's come first, so that none is tracked again as the part of another.
    for name, marked in sorted(arguments.items(), key=lambda item: not _is_stateful(item[1])):
        given.add(name, marked)
    order = {name: number for number, name in enumerate(arguments)}
    given.stateful = dict(sorted(given.stateful.items(), key=lambda item: order.get(item[0], len(order))))
    return given


def _is_stateful(obj: Any) -> bool:
    if type(obj) in objects.ATOMS or is_a(obj, type):
        return False
    is_accelerator = type(obj).__name__ == "Accelerator" or hasattr(obj, "save_state")
    methods = [getattr(obj, name, None) for name in ("state_dict", "load_state_dict")]
    return all(map(callable, methods)) or (is_accelerator and hasattr(obj, "prepare"))


def _parts(holder: Any) -> list[tuple[str, Any]]:
    category = objects.category_of(holder)
    if category is Category.OBJECT and not is_a(holder, objects.CODE):
        found = [(f".{name}", part) for name, part in objects.entries(holder).items()]
    elif category in _CONTAINERS and len(holder) <= NARROW and not is_a(holder, (set, frozenset)):
        pairs = holder.items() if category is Category.MAPPING else enumerate(holder)
        found = [(f"[{key!r}]", part) for key, part in pairs]
    else:
        found = []
    return [(suffix, part) for suffix, part in found if type(part) not in objects.ATOMS]


def _has_objects(holder: Any, depth: int) -> bool:
    """Whether a dict holds anything that the checkpoint layer cannot store as a value."""
    for _, part in _parts(holder) if depth else ():
        if objects.category_of(part) in (Category.OBJECT, Category.STATEFUL) and not is_a(part, objects.CODE):
            if _is_stateful(part) or not codec.can_store(part):
                return True
        elif _has_objects(part, depth - 1):
            return True
    return False


def _metrics(name: str, obj: Any) -> dict[str, Any]:
    """Those of torchmetrics keep their state in attributes that `state_dict` leaves out."""
    modules = obj.named_modules() if is_a(obj, torch.nn.Module) else ()
    return {
        f"{name}.{path}".rstrip("."): module
        for path, module in modules
        if any(str(cls.__module__).startswith("torchmetrics.") for cls in type(module).__mro__)
    }


def _check(name: str, obj: Any) -> None:
    category, start = objects.category_of(obj), f"resume({name}=...) got"
    if is_a(obj, type):
        raise ConfigError(f"{start} the class {obj.__name__}. Pass an instance.")
    if category is Category.VALUE:
        raise ConfigError(
            f"{start} a {type(obj).__name__}, which cannot be changed in place. Leave it out, since the "
            "guard saves the variables that your loops change. With track='named', keep it in a dict that "
            f"the script goes on using, as in `state[{name!r}] += 1`, and pass state=state."
        )
    if category in (Category.HANDLE, Category.ITERATOR, Category.OPAQUE) or is_a(obj, objects.CODE):
        raise ConfigError(
            f"{start} a {type(obj).__name__}, which has no state_dict() and load_state_dict(), and whose "
            f"state we cannot read. If pickle can store it, pass {name}=preempt.pickled({name})."
        )
