"""Marks that users put on tracked objects, and the stand-in that adapters track."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PerRank:
    obj: object


def per_rank(obj: object) -> PerRank:
    """Mark a tracked object whose state differs between ranks: `guard.resume(head=per_rank(head))`.

    Each rank saves its own state and gets it back. When the job returns with another world size, rank `r`
    gets the state of rank `r % old_size`. Go on using the object itself; the mark is only for `resume`.
    """
    return obj if isinstance(obj, PerRank) else PerRank(obj)


@dataclass(frozen=True)
class Ignored:
    obj: object


@dataclass(frozen=True)
class Pickled:
    obj: object


def ignore(obj: object) -> Ignored:
    """Keep something that the loops change out of the checkpoints: `guard.resume(cache=ignore(cache))`.

    This leaves out the object, and every variable and attribute that has the keyword's name. A resumed script
    then has its own value there. For a variable that has no value yet, write `name=ignore(None)`.
    """
    return Ignored(obj)


def pickled(obj: object) -> Pickled:
    """Save an object with pickle, since we cannot read its state: `guard.resume(env=pickled(env))`.

    This holds for the object, and for every variable and attribute that has the keyword's name. Loading a
    pickle can run code, so a checkpoint that other users can write to is refused.
    """
    return Pickled(obj)


class Deferred:
    """Something for the guard to track, whose state can be loaded only once a framework has set things up.

    A checkpoint hook gives the state to `provide`. A resume leaves it in `saved`, for the adapter to apply.
    """

    def __init__(
        self, model: Callable[[], Any] = lambda: None, saved_parts: Callable[[], Iterable[Any]] = tuple
    ) -> None:
        self.saved_parts = saved_parts
        """Gives the modules and optimizers that the framework saves in its own files."""
        self.model = model
        """Gives the module that the framework saves in its own files, if that has the weights that train."""
        self.loads_pickles = False
        """Whether the framework unpickles its files without restrictions."""
        self._provided: dict[Any, Any] = {}
        self.saved: dict[Any, Any] = {}

    def provide(self, value: dict[Any, Any]) -> None:
        """Give the state for the save that is under way."""
        self._provided = value

    def clear(self) -> None:
        """Drop what was loaded, once it has been applied."""
        self.saved = {}

    def state_dict(self) -> dict[Any, Any]:
        """What was provided, once. Outside a save it is empty, since the framework may not be set up yet."""
        provided, self._provided = self._provided, {}
        return provided

    def load_state_dict(self, saved: dict[Any, Any]) -> None:
        self.saved = saved
