"""Calls `set_epoch` on a loader's parts, unless the script does that itself.

The attributes of a part do not show whether the script has called it. The script may pass the same value
twice, and a class may keep the value under any name. The script also makes its first call before it shows us
the loader. So while a guard is open, we wrap `set_epoch` in the classes of all samplers, datasets and
loaders, and record the newest call for each object. We do not record our own calls, nor those that a loader
makes on its own parts as a pass begins.

The recorded calls are part of the loader's saved state. A resumed script may pass another value, or it may
not make the call again in the interrupted epoch. So we repeat the saved call for it.

Each call gets a time from a counter, the "clock". With it we can tell which calls the script has made since
it came back from a stop.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from preempt._base.patches import wrapped
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import plain
from preempt._data.loaders import parts

Calls = dict[str, Any]
"""By the path of a part: the encoded `(args, kwargs)` of the script's newest call of its `set_epoch`.

The value is None if those arguments cannot be saved. A part that the script has not called has no entry.
"""

_DATA_CLASS_NAME = re.compile("Sampler|Dataset|Loader")
_REPEATED = -1  # The time of a call that we have repeated from a saved state. The clock starts at 0.


@dataclass
class _EpochRecord:
    """What we know about the epoch of one object."""

    preset: int | None = None
    """An epoch that it had been given before we began to watch it."""
    arguments: Any = None
    """The encoded arguments of the script's newest call."""
    called_at: int | None = None
    """The time of that call, or None if the script has made none."""


_records: dict[int, _EpochRecord] = {}  # By the id of the object.
_clock = itertools.count()
_guards: list[object] = []  # One entry for each open guard.
_patches = contextlib.ExitStack()
_patched_classes: set[type] = set()
_searched_classes: list[type] = []  # The direct subclasses of `object` that we have looked at.
_data_classes: list[type] = []  # Those of them that may be samplers, datasets or loaders.
# For each open `_ignoring` block, the ids of the objects whose calls we do not record. None stands for all.
_ignored: list[Collection[int] | None] = []


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Record the script's calls while the block runs. The patches are undone when the last block ends."""
    _guards.append(object())
    try:
        watch_from_now()
        yield
    finally:
        _guards.pop()
        if not _guards:
            _stop_watching()


def _stop_watching() -> None:
    _patches.close()
    _patched_classes.clear()
    _searched_classes.clear()
    _data_classes.clear()
    for record in _records.values():
        record.called_at = None


def watch_from_now() -> int:
    """Also watch the classes that were defined since the last call, and return the time on the clock."""
    # A sampler need not derive from torch's classes. Python lists subclasses oldest first, so we can skip
    # those that we have seen.
    for kind in object.__subclasses__()[len(_searched_classes) :]:
        _searched_classes.append(kind)
        has_sampler_methods = {"set_epoch", "__iter__"} <= vars(kind).keys()
        if has_sampler_methods or _DATA_CLASS_NAME.search(kind.__name__):
            _data_classes.append(kind)
    pending: list[type] = [data.Sampler, data.Dataset, data.DataLoader, *_data_classes]
    while pending:
        kind = pending.pop()
        _patch_class(kind)
        pending += type.__subclasses__(kind)
    return next(_clock)


def _patch_class(kind: type) -> None:
    """Wrap the `set_epoch` that this class defines itself, if a guard is open."""
    if not _guards or kind in _patched_classes:
        return
    if isinstance(vars(kind).get("set_epoch"), types.FunctionType):
        _patched_classes.add(kind)
        _patches.enter_context(wrapped(kind, "set_epoch", _call_and_record))


def _call_and_record(original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `set_epoch` in a patched class."""
    result = original(part, *args, **kwargs)
    is_ignored = any(ids is None or id(part) in ids for ids in _ignored)
    if not is_ignored:
        record = _record_of(part)
        record.called_at = next(_clock)
        try:
            record.arguments = plain.encode((args, kwargs))
        except plain.NotPlain:
            record.arguments = None
    return result


def _record_of(part: object) -> _EpochRecord:
    """Return the record of this object, which lasts as long as the object does."""
    if id(part) not in _records:
        try:
            weakref.finalize(part, _records.pop, id(part), None)
        except TypeError:
            # The object allows no weak reference. We would not learn of its end, after which another object
            # may get its id. So we do not keep its record.
            return _EpochRecord()
        _records[id(part)] = _EpochRecord()
    return _records[id(part)]


@contextlib.contextmanager
def _ignoring(ids: Collection[int] | None) -> Iterator[None]:
    """In this block, do not record the calls on the objects with these ids, or on any if it is None."""
    _ignored.append(ids)
    try:
        yield
    finally:
        _ignored.pop()


def _preset_of(part: object) -> int | None:
    """Return the epoch of a part that we see for the first time, if it is too high to be its default."""
    epoch = getattr(part, "epoch", None)
    # We know that these classes count from 0. Others may count from 1.
    starts_at_zero = parts.is_from(part, ("torch.utils.data.distributed", "datasets.iterable_dataset"))
    highest_default = 0 if starts_at_zero else 1
    if type(epoch) is int and epoch > highest_default:
        return epoch
    return None


class EpochSetter:
    """Sets the epoch of one loader's parts, and saves and repeats the script's own calls.

    Args:
        own: By path, the loader's parts that may have a `set_epoch`, outermost first.
        inner: The parts of a `DataLoader` inside it. These get their epochs from a cursor of their own.

    Attributes:
        epoch: Our epoch for the newest pass.
    """

    def __init__(self, own: dict[str, Any], inner: dict[str, Any]) -> None:
        self.epoch = 0
        inner_ids = {id(part) for part in inner.values()}
        self._own_parts = {
            path: part for path, part in own.items() if id(part) not in inner_ids and _has_set_epoch(part)
        }
        inner_parts = {f"inner.{path}": part for path, part in inner.items() if _has_set_epoch(part)}
        self._parts = self._own_parts | inner_parts
        for part in self._parts.values():
            for kind in type(part).__mro__:
                _patch_class(kind)  # `watch_from_now` may have missed this class.
            if id(part) not in _records:
                _record_of(part).preset = _preset_of(part)
        self._records = {path: _record_of(part) for path, part in self._parts.items()}

    def while_loading(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which calls on our parts are the loader's own, and not the script's."""
        return _ignoring({id(part) for part in self._own_parts.values()})

    @property
    def is_left_to_script(self) -> bool:
        """Whether the script has chosen another epoch than ours for some part."""
        return any(self._has_other_epoch(record) for record in self._records.values())

    def _has_other_epoch(self, record: _EpochRecord) -> bool:
        if record.called_at is None:
            return record.preset not in (None, self.epoch)
        if record.arguments is None:
            return True  # Arguments that we cannot save are not our plain number.
        args, kwargs = plain.decode(record.arguments)
        return [*args, *kwargs.values()] != [self.epoch]

    def begin_pass(self, epoch: int) -> None:
        """Call `set_epoch(epoch)` on the parts that the script leaves to us."""
        self.epoch = epoch
        # If the script has set one part, we call none. An outer part might pass our epoch on to that one.
        is_left_to_script = self.is_left_to_script
        with _ignoring(None):
            for path, part in self._own_parts.items():
                if self._records[path].called_at is not None:
                    continue
                # Accelerate's loaders set their parts' epoch in any case, from a count that a stop loses.
                is_accelerates_loader = path == "loader" and parts.is_from(part, "accelerate.")
                if is_accelerates_loader or not is_left_to_script:
                    part.set_epoch(epoch)

    def repeat(self) -> None:
        """Set this pass's epoch again, after a loaded state has brought back that of the last pass."""
        self.begin_pass(self.epoch)
        self.repeat_new_calls()

    def repeat_new_calls(self) -> None:
        """Make those calls again that the script itself has made in this attempt."""
        self._make_calls(self.capture(since=0))

    def capture(self, since: int = _REPEATED) -> Calls:
        """Return the script's newest calls. With `since`, return only those from that time on."""
        return {
            path: record.arguments
            for path, record in self._records.items()
            if record.called_at is not None and record.called_at >= since
        }

    def restore(self, calls: Calls, epoch: int | None = None) -> None:
        """Go back to a time when the script's newest calls were `calls`, and our epoch was `epoch`."""
        if epoch is None:
            epoch = self.epoch
        has_same_calls = stable_digest(calls) == stable_digest(self.capture())
        if has_same_calls and epoch == self.epoch:
            return
        self._replace_records(calls)
        self.begin_pass(epoch)
        self._make_calls(calls)

    def load(self, saved: Calls, new_since: int | None) -> None:
        """Take over a checkpoint's calls, unless the script has made a new one since the time `new_since`."""
        if new_since is not None and self.capture(new_since):
            return
        made = {path: stable_digest(arguments) for path, arguments in self.capture().items()}
        self._replace_records(saved)
        # We do not repeat what the script has already done, since a call may draw random numbers.
        if any(made.get(path) != stable_digest(arguments) for path, arguments in saved.items()):
            self._make_calls(saved)

    def forget_presets(self) -> None:
        """Ignore the epochs that the parts had before we began to watch them."""
        for record in self._records.values():
            record.preset = None

    def _replace_records(self, calls: Calls) -> None:
        for path, record in self._records.items():
            record.arguments = calls.get(path)
            record.called_at = _REPEATED if path in calls else None

    def _make_calls(self, calls: Calls) -> None:
        with _ignoring(None):
            for path, part in self._parts.items():
                if calls.get(path) is not None:
                    args, kwargs = plain.decode(calls[path])
                    part.set_epoch(*args, **kwargs)


def _has_set_epoch(part: object) -> bool:
    return callable(getattr(part, "set_epoch", None))
