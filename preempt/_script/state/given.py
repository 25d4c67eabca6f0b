"""Sorts the arguments of `resume()`, and saves those that the checkpoint layer cannot save alone.

That layer knows modules, optimizers, dicts of plain values, and anything with a `state_dict`. We call these
*stateful*. Any other argument is *ordinary*, such as a trainer object or a list of models. We take the
stateful parts out of an ordinary object, and track each of them under a name of its own, such as
`trainer.model`. What is left is saved in the same way as the script's variables, with a baseline of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from preempt._checkpoint.encoding import codec
from preempt._checkpoint.markers import Ignored, PerRank, Pickled
from preempt._checkpoint.tracking.handlers import Stateful
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._script.introspection import objects
from preempt._script.introspection.objects import Category, is_a
from preempt._script.introspection.scopes import GIVEN, Scope
from preempt._script.state import variables
from preempt._script.state.baseline import SHORT_CONTAINER
from preempt._script.state.rules import Choice, Rules
from preempt._script.state.snapshot import Snapshot, from_state, to_state
from preempt._script.state.variables import Variables
from preempt.errors import ConfigError

_DEPTH = 4
"""How many levels inside an argument we look for stateful parts."""


class ExtraState(Stateful):
    """A part of the checkpoint that holds a snapshot, and that only this package reads.

    `capture` gives the state for a save, and `on_load` gets a loaded state.
    """

    kind = "variables"
    shows_what_it_loaded = False
    open_levels = 2

    def __init__(self, name: str, capture: Callable[[], Any], on_load: Callable[[Any], None]) -> None:
        super().__init__(name, None)
        self._capture = capture
        self._on_load = on_load
        self.trained: dict[str, torch.Tensor] = {}
        """The trainable tensors in the snapshot that is being saved."""

    def get(self) -> Any:
        return self._capture()

    def peek(self) -> Any:
        return {}

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.trained.items())

    def home(self, keys: Any) -> None:
        """Loaded tensors stay on the host. `decoding` moves each one to its device."""
        return None

    def load(self, saved: Any, notes: dict[str, Any]) -> None:
        self._on_load(saved)


@dataclasses.dataclass
class Given:
    """The arguments of `resume()`, by their names, sorted into four groups."""

    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The checkpoint layer saves these. They keep their `per_rank` wrappers."""
    ordinary: dict[str, Any] = dataclasses.field(default_factory=dict)
    """We save what has changed in these."""
    ignored: dict[str, Any] = dataclasses.field(default_factory=dict)
    pickled: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._variables: Variables | None = None
        self._saved: Snapshot | None = None

    def add(self, name: str, argument: Any) -> None:
        """Put one argument into its group. Raises `ConfigError` if it cannot be saved."""
        obj = argument.obj if isinstance(argument, PerRank | Ignored | Pickled) else argument
        if isinstance(argument, Ignored):
            self.ignored[name] = obj
        elif isinstance(argument, Pickled):
            self.pickled[name] = obj
            # If we cannot load it in place, the search must find the variable that holds it.
            if objects.can_be_refilled(obj):
                self.ordinary[name] = obj
        elif obj is None or _is_stateful(obj) or _is_plain_dict(obj):
            self.stateful[name] = argument
            self.ordinary.update(_metrics_in(name, obj))
        else:
            _check_ordinary(name, obj)
            self.ordinary[name] = obj
            self._take_out_stateful(name, obj, _DEPTH, is_per_rank=isinstance(argument, PerRank))

    def _take_out_stateful(self, name: str, holder: Any, depth: int, *, is_per_rank: bool) -> None:
        """Track each stateful part of an ordinary object under a name of its own."""
        if depth == 0:
            return
        for suffix, part in _parts(holder):
            if self._is_tracked_already(part) or is_a(part, objects.DATA):
                continue
            if _is_stateful(part):
                self.stateful[name + suffix] = PerRank(part) if is_per_rank else part
            else:
                self._take_out_stateful(name + suffix, part, depth - 1, is_per_rank=is_per_rank)

    def _is_tracked_already(self, part: Any) -> bool:
        # A `PerRank` has its object in `obj`.
        return any(getattr(each, "obj", each) is part or each is part for each in self.stateful.values())

    def track(self) -> Tracked:
        """The objects for the checkpoint layer. This takes a baseline, so call it before any load."""
        tracked = Tracked(self.stateful)
        if self.ordinary:
            self._variables = Variables(self._rules(tracked), self._scopes(), follow_modules=False)
            tracked.add_extra(ExtraState("the given objects", self._capture, self._load))
        return tracked

    def _rules(self, tracked: Tracked) -> Rules:
        return Rules(Choice(self.ignored), Choice(self.pickled), list(tracked.items.values()))

    def rules_for_the_rest(self, tracked: Tracked) -> Rules:
        """The rules for the search among the script's variables, which leaves out what is saved here."""
        rules = self._rules(tracked)
        rules.saved_by_name = [obj for name, obj in self.ordinary.items() if name not in self.pickled]
        return rules

    def _scopes(self) -> dict[str, Scope]:
        return {GIVEN: Scope(GIVEN, dict(self.ordinary))}

    def _capture(self) -> Any:
        assert self._variables is not None
        encoding = self._variables.capture(self._scopes())
        if encoding.unsavable:
            raise ConfigError(variables.refusal(encoding.unsavable))
        return to_state(encoding.snapshot, {})

    def _load(self, saved: Any) -> None:
        self._saved, _ = from_state(saved)
        self.put_back()

    def put_back(self) -> None:
        """Make the ordinary objects equal to the loaded checkpoint. This can be repeated until `release`."""
        if self._variables is not None and self._saved is not None:
            self._variables.restore(self._saved, self._scopes(), last=True)

    def release(self) -> None:
        """Free the memory that only `put_back` needs."""
        self._saved = None
        if self._variables is not None:
            self._variables.release()


def sort_arguments(arguments: Mapping[str, Any]) -> Given:
    """Sort the arguments of `resume()`. Raises `ConfigError` for one that cannot be saved."""
    given = Given()
    # Stateful arguments go first. One that is also a part of another argument then keeps the user's name.
    for name, argument in sorted(arguments.items(), key=lambda item: not _is_stateful(item[1])):
        given.add(name, argument)
    # Bring back the user's order, followed by the parts that we have taken out.
    in_order = {name: given.stateful[name] for name in arguments if name in given.stateful}
    given.stateful = in_order | given.stateful
    return given


def _is_stateful(obj: Any) -> bool:
    """Whether it has `state_dict` and `load_state_dict`, or is the `Accelerator` of Accelerate."""
    if type(obj) in objects.ATOMS or is_a(obj, type):
        return False
    if callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None)):
        return True
    may_be_accelerator = type(obj).__name__ == "Accelerator" or hasattr(obj, "save_state")
    return may_be_accelerator and hasattr(obj, "prepare")


def _is_plain_dict(obj: Any) -> bool:
    """Whether it is a dict that the checkpoint layer can store with all its contents."""
    return is_a(obj, dict) and not _holds_objects(obj, _DEPTH)


def _parts(holder: Any) -> list[tuple[str, Any]]:
    """The objects inside an object or a short container, each with a suffix such as `.x` or `[0]`."""
    category = objects.category_of(holder)
    if is_a(holder, (*objects.CODE, set, frozenset)):  # The items of a set have no names.
        return []
    if category in objects.CONTAINERS and len(holder) > SHORT_CONTAINER:
        return []

    if category is Category.OBJECT:
        found = [(f".{name}", part) for name, part in objects.entries(holder).items()]
    elif category is Category.MAPPING:
        found = [(f"[{key!r}]", part) for key, part in holder.items()]
    elif category in objects.CONTAINERS:
        found = [(f"[{index}]", part) for index, part in enumerate(holder)]
    else:
        return []
    return [(suffix, part) for suffix, part in found if type(part) not in objects.ATOMS]


def _holds_objects(holder: Any, depth: int) -> bool:
    """Whether a container holds anything that the checkpoint layer cannot store as a plain value."""
    if depth == 0:
        return False
    for _, part in _parts(holder):
        is_object = objects.category_of(part) in (Category.OBJECT, Category.STATEFUL)
        if is_object and not is_a(part, objects.CODE):
            if _is_stateful(part) or not codec.can_store(part):
                return True
        elif _holds_objects(part, depth - 1):
            return True
    return False


def _metrics_in(name: str, obj: Any) -> dict[str, Any]:
    """The torchmetrics metrics in a module, by name. Their `state_dict` leaves out their running sums."""
    if not is_a(obj, torch.nn.Module):
        return {}
    found = {}
    for path, module in obj.named_modules():
        if any(str(cls.__module__).startswith("torchmetrics.") for cls in type(module).__mro__):
            found[f"{name}.{path}".rstrip(".")] = module
    return found


def _check_ordinary(name: str, obj: Any) -> None:
    """Raise `ConfigError` if we could not restore this argument in place."""
    category = objects.category_of(obj)
    start = f"resume({name}=...) got"
    if is_a(obj, type):
        raise ConfigError(f"{start} the class {obj.__name__}. Pass an instance.")
    if category is Category.VALUE:
        raise ConfigError(
            f"{start} a {type(obj).__name__}, which cannot be changed in place. Leave it out, since the "
            "guard saves the variables that your loops change. With track='named', keep it in a dict that "
            f"the script goes on using, as in `state[{name!r}] += 1`, and pass state=state."
        )
    if category in objects.UNREADABLE or is_a(obj, objects.CODE):
        raise ConfigError(
            f"{start} a {type(obj).__name__}, which has no state_dict() and load_state_dict(), and whose "
            f"state we cannot read. If pickle can store it, pass {name}=preempt.pickled({name})."
        )
