"""The markers that a script can put on the arguments of `guard.resume()`, and `Deferred` for adapters.

A marker only wraps an object. `resume()` unwraps it, and saves the object in the way that the marker asks
for. This module does not import torch, so the markers can be imported quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PerRank:
    """The result of `per_rank`."""

    obj: object


@dataclass(frozen=True)
class Ignored:
    """The result of `ignore`."""

    obj: object


@dataclass(frozen=True)
class Pickled:
    """The result of `pickled`."""

    obj: object


def per_rank(obj: object) -> PerRank:
    """Mark an argument of `guard.resume()` as having a different state on each rank.

    Each rank saves its own state of the object, and gets it back at a resume. Without the marker, the ranks
    find their differences by comparing hashes at every save, and the marker spares them that work. If the
    job comes back with another world size, rank `r` gets the state of rank `r % old_size`.

    Every rank must mark the same names, or else `resume()` raises `CheckpointError`. A rank that has nothing
    to save under such a name passes `per_rank({})`.

    Args:
        obj: The object whose state differs between the ranks.

    Returns:
        A marker that is only meant for `resume()`. Go on using `obj` itself in your script.

    Example:
        ::

            guard.resume(model=model, replay=preempt.per_rank(replay))
    """
    if isinstance(obj, PerRank):
        return obj
    return PerRank(obj)


def ignore(obj: object) -> Ignored:
    """Mark an argument of `guard.resume()` as something that the checkpoints must leave out.

    By default the guard saves whatever your loops change. Use this marker for something that the results do
    not depend on, such as a large cache. It leaves out the object, and also every variable and attribute
    that has the name of the keyword. A resumed script keeps the value that it has built by itself.

    Pass the marker on every rank.

    Args:
        obj: The object to leave out. For a variable that has no value yet, write `name=ignore(None)`.

    Returns:
        A marker that is only meant for `resume()`. Go on using `obj` itself in your script.

    Example:
        ::

            guard.resume(model=model, cache=preempt.ignore(cache))
    """
    return Ignored(obj)


def pickled(obj: object) -> Pickled:
    """Mark an argument of `guard.resume()` as something to save with pickle.

    Use this marker for an object whose state the guard cannot read, such as a simulator that is written in
    C. It applies to the object, and also to every variable and attribute that has the name of the keyword.
    Pass the marker on every rank.

    Loading a pickle can run code. So `resume()` raises `CheckpointError` if the checkpoint belongs to
    another user, or if other users can write to it.

    Args:
        obj: The object to save. Python's `pickle` must be able to store it.

    Returns:
        A marker that is only meant for `resume()`. Go on using `obj` itself in your script.

    Example:
        ::

            guard.resume(model=model, env=preempt.pickled(env))
    """
    return Pickled(obj)


class Deferred:
    """A tracked object that carries an adapter's state into a checkpoint and out of it.

    An adapter resumes before its framework has built the objects that the state belongs to. So a resume only
    leaves the state in `saved`, and the adapter applies it later. At a save, the adapter's checkpoint hook
    passes the state to `provide`.
    """

    def __init__(
        self, model: Callable[[], Any] = lambda: None, saved_parts: Callable[[], Iterable[Any]] = tuple
    ) -> None:
        self.saved_parts = saved_parts
        """Returns the modules and optimizers that the framework saves in its own files."""
        self.model = model
        """Returns the module that has the trained weights, if the framework saves one in its own files."""
        self.loads_pickles = False
        """Whether the framework unpickles its files without restrictions."""
        self._provided: dict[Any, Any] = {}
        self.saved: dict[Any, Any] = {}
        """The state that a resume has loaded. It is empty if there was no checkpoint."""

    def provide(self, value: dict[Any, Any]) -> None:
        """Set the state for the save that is under way."""
        self._provided = value

    def clear(self) -> None:
        """Drop the loaded state, once the adapter has applied it."""
        self.saved = {}

    def state_dict(self) -> dict[Any, Any]:
        """Return the provided state, and forget it.

        Outside a save the result is empty. We cannot ask the framework then, since it may not be set up yet.
        """
        provided = self._provided
        self._provided = {}
        return provided

    def load_state_dict(self, saved: dict[Any, Any]) -> None:
        self.saved = saved
